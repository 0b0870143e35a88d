"""The parts of Gluon whose names differ between Triton releases."""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma


def _first(owner: Any, new: str, old: str) -> Any:
    return getattr(owner, new, None) or getattr(owner, old)


tma_load = _first(tma, "async_load", "async_copy_global_to_shared")
tma_store = _first(tma, "async_store", "async_copy_shared_to_global")
copy_async = _first(async_copy, "async_load", "async_copy_global_to_shared")
barrier = _first(gl, "barrier", "thread_barrier")
reinterpret = _first(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")

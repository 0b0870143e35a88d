"""The parts of Gluon that differ between Triton releases."""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin, ir
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma


def _first(owner: Any, new: str, old: str) -> Any:
    return getattr(owner, new, None) or getattr(owner, old)


@builtin
def _tma_add(target: Any, at: Any, buffer: Any, _semantic: Any = None) -> None:
    """TMA's reducing store. Before Triton 3.8 the compiler has it, but Gluon has no name for it."""
    at = _semantic._convert_to_ir_values(at, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, target.handle, at, buffer.handle)


tma_load = _first(tma, "async_load", "async_copy_global_to_shared")
tma_store = _first(tma, "async_store", "async_copy_shared_to_global")
tma_add = getattr(tma, "async_atomic_add", _tma_add)
copy_async = _first(async_copy, "async_load", "async_copy_global_to_shared")
barrier = _first(gl, "barrier", "thread_barrier")
reinterpret = _first(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")

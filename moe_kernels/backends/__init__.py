"""The choice of back end. Each is imported at its first use, so the package imports without Triton."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch

from moe_kernels.backends.protocol import Backend

NAMES = ("reference", "triton", "hopper", "ascend")
AUTOMATIC = "auto"

_requested = AUTOMATIC


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run the calls made inside the block, and later their backward passes, on the named back end.

    The setting holds for the whole process, so that it reaches recomputation on autograd's threads.

    Args:
        name: "reference", "triton", "hopper" or "ascend".
    """
    global _requested
    if name not in NAMES:
        raise ValueError(f"name must be one of {', '.join(NAMES)}, got {name!r}")
    before, _requested = _requested, name
    try:
        yield
    finally:
        _requested = before


def requested_backend() -> str:
    """The name in force, or `AUTOMATIC`. It is an argument of each op, so backward follows forward."""
    return _requested


@cache
def warn_once(message: str) -> None:
    """Say why a slower back end runs."""
    warnings.warn(f"moe_kernels: {message}", stacklevel=2)


def unsupported_reason(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the named back end cannot compute in `dtype` on `device`, or None if it can."""
    if name == "reference":
        return None
    if name in ("triton", "hopper") and find_spec("triton") is None:
        return "Triton is not installed"
    return import_module(f"{__name__}.{name}").unsupported_reason(device, dtype)


def default_backend(device: torch.device, dtype: torch.dtype) -> tuple[str, str | None]:
    """The fastest back end that works, and why it is not the one made for the device, if it is not."""
    candidates = {"cuda": ["triton"], "npu": ["ascend"]}.get(device.type, [])
    nvidia = device.type == "cuda" and torch.version.hip is None
    if nvidia and torch.cuda.get_device_capability(device)[0] == 9:
        candidates.insert(0, "hopper")
    reason = None
    for name in candidates:
        if (found := unsupported_reason(name, device, dtype)) is None:
            return name, reason
        reason = found
    return "reference", reason


@cache
def get_backend(name: str, device: torch.device, dtype: torch.dtype = torch.float32) -> Backend:
    """The back end for arithmetic in `dtype` on `device`. Kernels that only move data leave `dtype` out."""
    if name == AUTOMATIC:
        name, reason = default_backend(device, dtype)
        if reason:
            warn_once(f"using the slower {name} back end on {device}: {reason}")
    elif reason := unsupported_reason(name, device, dtype):
        raise ValueError(f"the {name} back end cannot run on {device}: {reason}")
    return getattr(import_module(f"{__name__}.{name}"), f"{name.title()}Backend")()

"""The tuned H100 and H200 matmuls, in Gluon. The other kernels are the `triton` back end's."""

from importlib import import_module

import torch

from moe_kernels.backends import triton as portable
from moe_kernels.backends.hopper.fallback import compile_failure
from moe_kernels.backends.triton.fp8 import TritonFp8
from moe_kernels.backends.triton.launch import INTERPRETED, card


def unsupported_reason(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why this back end cannot compute in `dtype` on `device`, or None if it can."""
    if reason := portable.unsupported_reason(device, dtype):
        return reason
    if INTERPRETED or card(device).capability != 90:
        return "the hopper kernels need an sm_90 GPU"
    try:
        import_module(f"{__name__}.fp8.matmuls")  # and with it the 16-bit ones
    except (ImportError, AttributeError, TypeError):  # Gluon's interface moves between releases
        return compile_failure()
    return None


class HopperBackend(portable.TritonBackend):
    """See `Backend` for what each method computes."""

    def __init__(self) -> None:
        self.matmuls = import_module(f"{__name__}.matmuls")
        self.fp8 = TritonFp8(import_module(f"{__name__}.fp8.matmuls"))

"""Portable Triton: Ampere and newer, and Triton's interpreter on a CPU."""

import torch

from moe_kernels.backends.reference import ReferenceBackend
from moe_kernels.backends.triton.launch import INTERPRETED, card
from moe_kernels.backends.triton.ordering import OrderingKernels
from moe_kernels.backends.triton.top_k import top_k


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why this back end cannot compute in `dtype` on `device`, or None if it can."""
    if dtype == torch.float64:
        return "the Triton kernels do not compute in float64"
    if INTERPRETED:
        return None
    if device.type != "cuda" or torch.version.hip is not None:
        return "the Triton kernels need an NVIDIA GPU, or TRITON_INTERPRET=1 in the environment"
    return "the Triton kernels need an Ampere or newer GPU" if card(device).capability < 80 else None


class TritonBackend(OrderingKernels, ReferenceBackend):
    """See `Backend` for what each method computes."""

    top_k = staticmethod(top_k)

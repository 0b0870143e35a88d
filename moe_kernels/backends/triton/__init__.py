"""Portable Triton: Ampere and newer, and Triton's interpreter on a CPU."""

from types import ModuleType

import torch
from torch import Tensor

from moe_kernels.backends.activation import Activation
from moe_kernels.backends.triton import rows
from moe_kernels.backends.triton.gemm import matmuls as portable_matmuls
from moe_kernels.backends.triton.gemm.scheduler import make_table
from moe_kernels.backends.triton.launch import INTERPRETED, card
from moe_kernels.backends.triton.ordering import OrderingKernels
from moe_kernels.backends.triton.routing.top_k import top_k


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why this back end cannot compute in `dtype` on `device`, or None if it can."""
    if dtype == torch.float64:
        return "the Triton kernels do not compute in float64"
    if INTERPRETED:
        return None
    if device.type != "cuda" or torch.version.hip is not None:
        return "the Triton kernels need an NVIDIA GPU, or TRITON_INTERPRET=1 in the environment"
    return "the Triton kernels need an Ampere or newer GPU" if card(device).capability < 80 else None


def _contiguous(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.contiguous()


class TritonBackend(OrderingKernels):
    """See `Backend` for what each method computes.

    The matmul methods allocate their results and leave the filling to `matmuls`, which `hopper` replaces.
    """

    matmuls: ModuleType = portable_matmuls

    top_k = staticmethod(top_k)
    gather = staticmethod(rows.gather)
    combine = staticmethod(rows.combine)
    groups = staticmethod(make_table)

    def slice_k(
        self,
        a: Tensor,
        b: Tensor,
        groups: Tensor,
        out: Tensor,
        *,
        tokens: Tensor | None = None,
        add: Tensor | None = None,
    ) -> None:
        self.matmuls.slice_k(a, b, groups, tokens, add, out)

    def slice_m(
        self,
        a: Tensor,
        b: Tensor,
        groups: Tensor,
        *,
        tokens: Tensor | None = None,
        bias: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        out = a.new_empty(((a if tokens is None else tokens).shape[0], b.shape[2]), dtype=out_dtype)
        self.matmuls.slice_m(a, b, groups, tokens, _contiguous(bias), out)
        return out

    def up(
        self,
        x: Tensor,
        weight: Tensor,
        groups: Tensor,
        activation: Activation,
        *,
        tokens: Tensor,
        bias: Tensor | None,
        keep_pre: bool,
    ) -> tuple[Tensor | None, Tensor]:
        pre = x.new_empty(tokens.shape[0], weight.shape[2]) if keep_pre else None
        act = x.new_empty(tokens.shape[0], weight.shape[2] // activation.parts)
        self.matmuls.up(x, weight, groups, tokens, _contiguous(bias), activation, act, pre)
        return pre, act

    def d_act(
        self,
        d_out: Tensor,
        weight: Tensor,
        groups: Tensor,
        activation: Activation,
        *,
        tokens: Tensor,
        pre: Tensor,
        scale: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        d_pre, scaled_act = pre.new_empty(pre.shape), pre.new_empty(tokens.shape[0], weight.shape[2])
        tensors = scaled_act, d_pre, pre.contiguous(), scale.contiguous()
        partial_sums = self.matmuls.d_act(d_out, weight, groups, tokens, activation, *tensors)
        return d_pre, scaled_act, partial_sums[:, 0] if partial_sums.shape[1] == 1 else partial_sums.sum(1)

"""A dense projection for the shared expert. cuBLAS picks its kernel, and so a token's bits, by the batch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_kernels.backends import requested_backend
from moe_kernels.ops.checks import matmul_operands
from moe_kernels.ops.grouped_matmul import grouped_matmul_slice_m
from moe_kernels.ops.permutation import as_matrix, restore_shape
from moe_kernels.ops.routing.logits import project


def batch_invariant_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, where on a GPU a token's result has the same bits whatever else is in the batch."""
    on_gpu = x.is_cuda or requested_backend() == "triton"  # which the interpreter stands in for
    if not on_gpu or x.dtype == torch.float64 or type(weight) not in (Tensor, nn.Parameter):
        return F.linear(x, weight, bias)
    out = _Linear.apply(*matmul_operands(x=as_matrix(x), weight=weight, bias=bias))
    return restore_shape(out, (*x.shape[:-1], weight.shape[0]))


class _Linear(torch.autograd.Function):
    """Our matmuls forward, and torch's backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        if weight.shape[0] == 1 and bias is None:  # a gate, for which the grouped matmul's tiles are too wide
            return project(x, weight).to(x.dtype)
        ends = x.new_full((1,), x.shape[0], dtype=torch.int32)
        return grouped_matmul_slice_m(x, weight.T[None], ends, bias=None if bias is None else bias[None])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            grad @ weight if needs[0] else None,
            grad.T @ x if needs[1] else None,
            grad.sum(0) if needs[2] else None,
        )

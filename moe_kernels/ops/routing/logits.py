"""A router's projection: float32 results from 16-bit tokens, whatever autocast does."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from moe_kernels.backends.protocol import sum_dtype


def _without_autocast(device: torch.device) -> AbstractContextManager:
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """`x [T, H]` times `weight [E, H]` transposed, in float32 (float64 for float64 tokens)."""
    return _Logits.apply(x, weight)


def _wide_matmul(a: Tensor, b: Tensor) -> Tensor:
    wide = sum_dtype(a.dtype)
    if a.dtype == wide or not a.is_cuda:
        return a.to(wide) @ b.to(wide)
    if b.dtype == a.dtype:
        return torch.mm(a, b, out_dtype=wide)
    # Two 16-bit halves of the small operand spare a float32 copy of the large one. The upper half is
    # cut off by its bits, because the compiler would cancel a cast down and up again.
    upper = (b.float().view(torch.int32) & -(1 << 16)).view(wide)
    product = torch.mm(a, upper.to(a.dtype), out_dtype=wide)
    return product + torch.mm(a, (b - upper).to(a.dtype), out_dtype=wide)


def project(x: Tensor, weight: Tensor) -> Tensor:
    """`router_logits` without its gradient."""
    with _without_autocast(x.device):
        return _wide_matmul(x, weight.T)


def project_backward(
    grad: Tensor, x: Tensor, weight: Tensor, needs: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of `x` and of `weight`, where needed."""
    grad, matmul = grad.to(x.dtype), torch.mm if weight.dtype == x.dtype else _wide_matmul
    with _without_autocast(x.device):
        return grad.mm(weight.to(x.dtype)) if needs[0] else None, matmul(grad.T, x) if needs[1] else None


class _Logits(torch.autograd.Function):
    """Keeps the tokens for backward as they came, so that they are the tensor that the experts keep."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return project(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        return project_backward(grad, x, weight, ctx.needs_input_grad)

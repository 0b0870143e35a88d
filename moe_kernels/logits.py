"""A router's projection: float32 results from 16-bit tokens, whatever autocast does."""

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
    return torch.mm(a, upper.to(a.dtype), out_dtype=wide) + torch.mm(
        a, (b - upper).to(a.dtype), out_dtype=wide
    )


class _Logits(torch.autograd.Function):
    """Keeps the tokens for backward as they came, so that they are the tensor that the experts keep."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        with _without_autocast(x.device):
            return _wide_matmul(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad = grad.to(x.dtype)
        with _without_autocast(x.device):
            d_x = grad @ weight.to(x.dtype) if ctx.needs_input_grad[0] else None
            matmul = torch.mm if weight.dtype == x.dtype else _wide_matmul
            d_weight = matmul(grad.T, x) if ctx.needs_input_grad[1] else None
        return d_x, d_weight

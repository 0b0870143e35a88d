"""A router's projection: float32 results from 16-bit tokens, whatever autocast does."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from moe_kernels.backends import get_backend, requested_backend
from moe_kernels.backends.protocol import sum_dtype
from moe_kernels.ops.library import light_op, observed


def _without_autocast(device: torch.device) -> AbstractContextManager:
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """`x [T, H]` times `weight [E, H]` transposed, in float32 (float64 for float64 tokens)."""
    return _Logits.apply(x, weight)


def routing_kernels(backend: str, device: torch.device) -> Any:
    """The back end's `FusedRouting`, or None if it has none."""
    return get_backend(backend, device).routing


def _wide_matmul(a: Tensor, b: Tensor) -> Tensor:
    """torch refuses `out_dtype` before sm_80, and for float16 under `allow_fp16_accumulation`."""
    nvidia = a.is_cuda and torch.version.hip is None
    if nvidia and a.dtype == b.dtype == torch.bfloat16 and torch.cuda.get_device_capability(a.device)[0] >= 8:
        return torch.mm(a, b, out_dtype=torch.float32)
    return a.to(sum_dtype(a.dtype)) @ b.to(sum_dtype(a.dtype))


def _project(x: Tensor, weight: Tensor, backend: str) -> Tensor:
    if torch.float64 not in (x.dtype, weight.dtype) and (kernels := routing_kernels(backend, x.device)):
        return kernels.logits(x, weight)
    with _without_autocast(x.device):
        return _wide_matmul(x, weight.T)


_project_op = light_op("router_logits")(_project)


@torch.library.register_fake(_project_op)
def _(x: Tensor, weight: Tensor, backend: str) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=sum_dtype(x.dtype))


def project(x: Tensor, weight: Tensor) -> Tensor:
    """`router_logits` without its gradient."""
    return (_project_op if observed(x, weight) else _project)(x, weight, requested_backend())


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

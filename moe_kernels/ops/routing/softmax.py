"""The commonest routing as one autograd node: as separate ops, it can cost the host more than the experts.

Only the Triton kernels have it. `TopKRouter`'s general path is its statement in plain PyTorch.
"""

from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_kernels.backends import AUTOMATIC, default_backend, obstacle, requested_backend
from moe_kernels.ops.library import light_op, needs_dispatcher
from moe_kernels.ops.routing.logits import project, project_backward

_MAX_EXPERTS, _MAX_TOP_K = 1024, 32  # whole rows stay in registers


class Settings(NamedTuple):
    """As in `TopKRouter`."""

    top_k: int
    normalize: bool
    scale: float
    balance_loss: float
    z_loss: float


@cache
def _on_triton(name: str, device: torch.device) -> bool:
    name = default_backend(device, torch.float32)[0] if name == AUTOMATIC else name
    return name in ("triton", "hopper") and obstacle("triton", device, torch.float32) is None


@cache
def _kernels() -> Any:
    return import_module("moe_kernels.backends.triton.routing.softmax")


def can_fuse(x: Tensor, num_experts: int, top_k: int) -> bool:
    """Whether `softmax_routing` takes these tokens. The compiler is left to fuse the general path itself."""
    if torch.compiler.is_compiling() or x.dtype == torch.float64 or x.is_meta:
        return False
    return num_experts <= _MAX_EXPERTS and top_k <= _MAX_TOP_K and _on_triton(requested_backend(), x.device)


def softmax_routing(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    selection_bias: Tensor,
    real: Tensor | None,
    loss_grad: Tensor,
    settings: Settings,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Choose each token's experts by `softmax(x @ weight.T + bias) + selection_bias`.

    Args:
        x: `[T, H]`.
        real: `[T, 1]` bool, False for padding.
        loss_grad: read in backward as the loss's gradient, if autograd brings none.

    Returns:
        The `[T, K]` ids and weights, the `[E]` counts, the loss, and the `[T, E]` logits.
    """
    real = None if real is None else real.contiguous()
    return _Route.apply(x, weight, bias, (selection_bias.float().contiguous(), real, loss_grad, settings))


@light_op("softmax_routing")
def route_op(
    logits: Tensor,
    bias: Tensor,
    real: Tensor | None,
    k: int,
    normalize: bool,
    scale: float,
    balance: float,
    z: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _kernels().route(logits, bias, real, k, normalize, scale, balance, z)


@torch.library.register_fake(route_op)
def _(logits: Tensor, bias: Tensor, real: Tensor | None, k: int, *settings: Any) -> tuple[Tensor, ...]:
    ids = logits.new_empty(logits.shape[0], k, dtype=torch.int64)
    return ids, logits.new_empty(ids.shape), ids.new_empty(logits.shape[1]), logits.new_empty(())


@light_op("softmax_routing_backward")
def gradient_op(
    tensors: list[Tensor], dtype: torch.dtype, k: int, normalize: bool, scale: float, balance: float, z: float
) -> Tensor:
    return _kernels().gradient(tensors, dtype, k, normalize, scale, balance, z)


@torch.library.register_fake(gradient_op)
def _(tensors: list[Tensor], dtype: torch.dtype, *settings: Any) -> Tensor:
    return torch.empty_like(tensors[0], dtype=dtype)


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, rest: tuple) -> tuple:
        selection_bias, real, ctx.loss_grad, ctx.settings = rest
        logits = project(x, weight)
        if bias is not None:
            logits = (logits + bias).float()
        route = route_op if needs_dispatcher(logits) else _kernels().route
        ids, weights, counts, loss = route(logits, selection_bias, real, *ctx.settings)
        ctx.save_for_backward(x, weight, logits, ids, weights, counts)
        ctx.set_materialize_grads(False)
        return ids, weights, counts, loss, logits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple:
        (_, d_weights, _, d_loss, d_logits), needs = grads, ctx.needs_input_grad
        x, weight, logits, ids, weights, counts = ctx.saved_tensors
        d_weights = torch.zeros_like(weights) if d_weights is None else d_weights.contiguous()
        tensors = [logits, ids, weights, counts, d_weights, ctx.loss_grad if d_loss is None else d_loss]
        gradient = gradient_op if needs_dispatcher(logits) else _kernels().gradient
        grad = gradient(tensors, logits.dtype if needs[2] else x.dtype, *ctx.settings)
        grad = grad if d_logits is None else grad + d_logits
        return *project_backward(grad, x, weight, needs), grad.sum(0) if needs[2] else None, None

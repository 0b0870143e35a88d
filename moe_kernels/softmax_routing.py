"""The commonest routing in three launches: as separate ops, it can cost the host more than the experts.

Only the Triton kernels have it. `TopKRouter`'s general path is its statement in plain PyTorch.
"""

from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from moe_kernels.backends import AUTOMATIC, default_backend, obstacle, requested_backend

_MAX_EXPERTS, _MAX_TOP_K = 1024, 32  # whole rows stay in registers


@cache
def _on_triton(name: str, device: torch.device) -> bool:
    name = default_backend(device, torch.float32)[0] if name == AUTOMATIC else name
    return name in ("triton", "hopper") and obstacle("triton", device, torch.float32) is None


@cache
def _kernels() -> Any:
    return import_module("moe_kernels.backends.triton.softmax_routing")


def can_fuse(logits: Tensor, k: int) -> bool:
    """Whether `softmax_routing` takes these logits. The compiler is left to fuse the general path itself."""
    if torch.compiler.is_compiling() or logits.dtype != torch.float32 or logits.is_meta:
        return False
    return (
        logits.shape[1] <= _MAX_EXPERTS and k <= _MAX_TOP_K and _on_triton(requested_backend(), logits.device)
    )


def softmax_routing(
    logits: Tensor,
    bias: Tensor,
    real: Tensor | None,
    k: int,
    normalize: bool,
    scale: float,
    balance: float,
    z: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Choose each token's `k` experts by `softmax(logits) + bias`.

    Args:
        logits: `[T, E]`.
        bias: `[E]`.
        real: `[T, 1]` bool, False for padding.
        normalize, scale: as in `TopKRouter`.
        balance, z: the coefficients of the balance loss and the z-loss.

    Returns:
        The `[T, k]` ids and weights, the `[E]` counts, and the loss.
    """
    real = None if real is None else real.contiguous()
    settings = bool(normalize), float(scale), float(balance), float(z)
    return _SoftmaxRouting.apply(logits.contiguous(), bias.float().contiguous(), real, int(k), settings)


@torch.library.custom_op("moe_kernels::softmax_routing", mutates_args=())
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


@route_op.register_fake
def _(logits: Tensor, bias: Tensor, real: Tensor | None, k: int, *settings: Any) -> tuple[Tensor, ...]:
    ids = logits.new_empty(logits.shape[0], k, dtype=torch.int64)
    return ids, logits.new_empty(ids.shape), ids.new_empty(logits.shape[1]), logits.new_empty(())


@torch.library.custom_op("moe_kernels::softmax_routing_backward", mutates_args=())
def gradient_op(tensors: list[Tensor], normalize: bool, scale: float, balance: float, z: float) -> Tensor:
    return _kernels().gradient(*tensors, normalize, scale, balance, z)


gradient_op.register_fake(lambda tensors, *settings: torch.empty_like(tensors[0]))


def _watched(tensor: Tensor) -> bool:
    """A mode or a subclass has to see the op. Otherwise the dispatcher would only cost time."""
    return type(tensor) is not Tensor or torch._C._len_torch_dispatch_stack() > 0


class _SoftmaxRouting(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, bias: Tensor, real: Tensor | None, k: int, settings: tuple
    ) -> tuple:
        route = route_op if _watched(logits) else _kernels().route
        ids, weights, counts, loss = route(logits, bias, real, k, *settings)
        ctx.save_for_backward(logits, ids, weights, counts)
        ctx.set_materialize_grads(False)
        ctx.settings = settings
        return ids, weights, counts, loss

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(
        ctx: Any, _ids: None, d_weights: Tensor | None, _counts: None, d_loss: Tensor | None
    ) -> tuple:
        logits, ids, weights, counts = ctx.saved_tensors
        d_weights = torch.zeros_like(weights) if d_weights is None else d_weights.contiguous()
        tensors = [
            logits,
            ids,
            weights,
            counts,
            d_weights,
            logits.new_zeros(()) if d_loss is None else d_loss,
        ]
        if _watched(logits):
            return gradient_op(tensors, *ctx.settings), None, None, None, None
        return _kernels().gradient(*tensors, *ctx.settings), None, None, None, None

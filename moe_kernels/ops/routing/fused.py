"""Top-k routing as one autograd node: as separate ops, it can cost the host more than the experts."""

from typing import Any

import torch
from torch import Tensor

from moe_kernels.backends import requested_backend
from moe_kernels.backends.routing import MAX_EXPERTS, MAX_SLOTS, Routed, RouterConfig
from moe_kernels.ops.library import light_op, observed
from moe_kernels.ops.routing.logits import project, project_backward, routing_kernels


def can_fuse(x: Tensor, weight: Tensor, slots: int) -> bool:
    """Whether `fused_routing` takes these. The compiler is left to fuse the general path itself."""
    if torch.compiler.is_compiling() or x.is_meta or torch.float64 in (x.dtype, weight.dtype):
        return False
    fits = weight.shape[0] <= MAX_EXPERTS and slots <= MAX_SLOTS and x.shape[0] < 2**24  # float32 counts
    return fits and routing_kernels(requested_backend(), x.device) is not None


def fused_routing(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    selection_bias: Tensor,
    real: Tensor | None,
    config: RouterConfig,
) -> tuple[Routed, Tensor]:
    """The routing of `x [T, H]` and its logits `x @ weight.T + bias`. `real [T, 1]` is False for padding."""
    real = None if real is None else real.contiguous()
    *routed, logits = _Route.apply(x, weight, bias, (selection_bias.contiguous(), real, config))
    return Routed(*routed), logits


def _config(numbers: list[float]) -> RouterConfig:
    """An op's schema has no place for a named tuple."""
    return RouterConfig(
        *(kind(n) for kind, n in zip(RouterConfig.__annotations__.values(), numbers, strict=True))
    )


@light_op("route")
def route_op(
    logits: Tensor, bias: Tensor, real: Tensor | None, config: list[float], backend: str
) -> list[Tensor]:
    return list(routing_kernels(backend, logits.device).route(logits, bias, real, _config(config)))


@torch.library.register_fake(route_op)
def _(logits: Tensor, bias: Tensor, real: Tensor | None, config: list[float], backend: str) -> list[Tensor]:
    (tokens, experts), known = logits.shape, _config(config)
    ids, sums = (
        logits.new_empty(tokens, known.slots, dtype=torch.int64),
        (known.sequences + 1, 3, experts + 2),
    )
    return [
        ids,
        logits.new_empty(ids.shape),
        ids.new_empty(2, experts),
        logits.new_empty(()),
        logits.new_empty(sums),
    ]


@light_op("route_backward")
def gradient_op(
    logits: Tensor,
    real: Tensor | None,
    routed: list[Tensor],
    d_weights: Tensor,
    d_loss: Tensor,
    dtype: torch.dtype,
    config: list[float],
    backend: str,
) -> Tensor:
    kernels = routing_kernels(backend, logits.device)
    return kernels.route_gradient(logits, real, Routed(*routed), d_weights, d_loss, dtype, _config(config))


torch.library.register_fake(gradient_op, lambda logits, *rest: torch.empty_like(logits, dtype=rest[4]))


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, rest: tuple) -> tuple:
        (selection_bias, real, ctx.config), ctx.backend = rest, requested_backend()
        logits = project(x, weight)
        if bias is not None:
            logits = (logits + bias).float()
        if observed(logits):
            routed = route_op(logits, selection_bias, real, list(map(float, ctx.config)), ctx.backend)
        else:
            routed = routing_kernels(ctx.backend, x.device).route(logits, selection_bias, real, ctx.config)
        ctx.save_for_backward(x, weight, logits, real, *routed)
        ctx.set_materialize_grads(False)
        return *routed, logits

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple:
        if torch.is_grad_enabled():
            raise RuntimeError(
                'the fused router has no second derivative: call it under use_backend("reference") for that'
            )
        (_, d_weights, _, d_loss, _, d_logits), needs = grads, ctx.needs_input_grad
        x, weight, logits, real, *saved = ctx.saved_tensors
        routed = Routed(*saved)
        d_weights = torch.zeros_like(routed.topk_weights) if d_weights is None else d_weights.contiguous()
        d_loss = torch.zeros_like(routed.loss) if d_loss is None else d_loss
        arguments: tuple = logits, real, routed, d_weights, d_loss, logits.dtype if needs[2] else x.dtype
        if observed(logits):
            grad = gradient_op(*arguments, list(map(float, ctx.config)), ctx.backend)
        else:
            grad = routing_kernels(ctx.backend, x.device).route_gradient(*arguments, ctx.config)
        grad = grad if d_logits is None else grad + d_logits
        return *project_backward(grad, x, weight, needs), grad.sum(0) if needs[2] else None, None

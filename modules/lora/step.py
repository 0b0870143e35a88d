"""The step of frozen experts with adapters, as one op each way. Like the fused step, it keeps no H-wide rows.

Each projection is a sum of two: the frozen weight's, and `b @ a` through rows that are `rank` wide. Backward
is linear in the incoming gradient, so the fused step's backward runs once for each term, and the results add.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from moe_kernels.backends import get_backend
from moe_kernels.backends.protocol import Plan
from moe_kernels.experts.activations import from_op_arguments
from moe_kernels.experts.step import Gradients, Inputs, Step, new_gradient, row_major, to_rows, to_slots
from moe_kernels.ops.permutation import fake_plan


@torch.library.custom_op("moe_kernels::lora_ffn", mutates_args=())
def forward_op(
    x: Tensor,
    weights: Tensor,
    up_a: Tensor,
    up_b: Tensor,
    down_a: Tensor,
    down_b: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    expert_ids: Tensor,
    function: str,
    settings: Sequence[float],
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The result, the pre-activations, each adapter's narrow rows, and the plan."""
    kernels = get_backend(backend, x.device, x.dtype)
    plan = kernels.plan(expert_ids, len(down))
    groups = kernels.groups(plan.group_ends, len(plan.tokens))
    pre = kernels.slice_m(x, gate_up.mT, groups, tokens=plan.tokens, bias=gate_up_bias)
    up_low = kernels.slice_m(x, up_a.mT, groups, tokens=plan.tokens)
    pre += kernels.slice_m(up_low, up_b.mT, groups)
    act = from_op_arguments(function, settings)(pre).to(x.dtype)  # autocast may have widened it
    down_low = kernels.slice_m(act, down_a.mT, groups)
    out = kernels.combine(kernels.slice_m(act, down.mT, groups, bias=down_bias), plan.inverse, weights)
    del act
    out += kernels.combine(kernels.slice_m(down_low, down_b.mT, groups), plan.inverse, weights)
    return out, pre, up_low, down_low, *plan


@forward_op.register_fake
def _(x: Tensor, weights: Tensor, up_a: Tensor, up_b: Tensor, down_a: Tensor, *_: Any) -> tuple[Tensor, ...]:
    kept = (x.new_empty(weights.numel(), factor.shape[1]) for factor in (up_b, up_a, down_a))
    return x.new_empty(x.shape), *kept, *fake_plan(weights, up_a.shape[0])


@torch.library.custom_op("moe_kernels::lora_ffn_backward", mutates_args=())
def backward_op(
    d_out: Tensor,
    inputs: Sequence[Tensor | None],
    kept: Sequence[Tensor],
    needs_x: bool,
    function: str,
    settings: Sequence[float],
    backend: str,
) -> list[Tensor]:
    """The gradients of `weights`, of the four factors and, if needed, of `x`."""
    d_out, given = row_major(d_out), cast(list, inputs)
    x, weights, up_a, up_b, down_a, down_b, *frozen = given
    (pre, up_low, down_low), plan = kept[:3], Plan(*kept[3:])
    kernels, activation = get_backend(backend, x.device, x.dtype), from_op_arguments(function, settings)
    narrow = Inputs(x, weights, up_a, down_a, None, None)
    base = Step(kernels, Inputs(x, weights, *frozen), activation, plan)
    of_base: Gradients = {}
    of_adapters: Gradients = {}
    d_up_b, d_down_b, groups = new_gradient(up_b), new_gradient(down_b), base.groups

    scale = to_rows(kernels, weights, plan)
    d_pre, d_scale = base.backward_rows(d_out, pre, scale, ["weights"], of_base)
    kernels.slice_k(d_out, (down_low * scale[:, None]).to(x.dtype), groups, d_down_b, tokens=plan.tokens)
    d_low = kernels.slice_m(d_out, down_b, groups, tokens=plan.tokens)
    # `d_low` is in expert order already, so each row stands as its own token.
    row_numbers = torch.arange(len(pre), dtype=torch.int32, device=x.device)
    rows_as_tokens = plan._replace(tokens=row_numbers.where(plan.tokens >= 0, -1))
    in_order = Step(kernels, narrow, activation, rows_as_tokens, groups=groups)
    more_d_pre, more_d_scale = in_order.backward_rows(d_low, pre, scale, ["weights", "down"], of_adapters)
    d_pre += more_d_pre
    del more_d_pre
    d_weights = to_slots(kernels, d_scale + more_d_scale, plan)

    kernels.slice_k(d_pre, up_low, groups, d_up_b)
    d_low, of_x = kernels.slice_m(d_pre, up_b, groups), ["x"] if needs_x else []
    base.backward_up(d_pre, of_x, of_base)
    del d_pre
    Step(kernels, narrow, activation, plan, groups=groups).backward_up(d_low, [*of_x, "gate_up"], of_adapters)
    d_x = [of_base["x"].add_(of_adapters["x"])] if needs_x else []
    return [d_weights.to(weights.dtype), of_adapters["gate_up"], d_up_b, of_adapters["down"], d_down_b, *d_x]


@backward_op.register_fake
def _(d_out: Tensor, inputs: list, kept: list, needs_x: bool, *_: Any) -> list[Tensor]:
    return [new_gradient(tensor) for tensor in inputs[1:6] + inputs[:needs_x]]


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.rest = inputs[11:]
    ctx.save_for_backward(*inputs[:10], *output[1:])
    ctx.mark_non_differentiable(*output[1:4])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_out: Tensor | None, *_: None) -> tuple:
    if d_out is None:
        return (None,) * 14
    saved, needs_x = ctx.saved_tensors, ctx.needs_input_grad[0]
    grads = backward_op(d_out, saved[:10], saved[10:], needs_x, *ctx.rest)
    return grads[5] if needs_x else None, *grads[:5], *[None] * 8


forward_op.register_autograd(_backward, setup_context=_save)


def _flops(weights: Sequence[int], *matrices: Sequence[int]) -> int:
    return 2 * weights[0] * weights[1] * sum(matrix[1] * matrix[2] for matrix in matrices)


@register_flop_formula(torch.ops.moe_kernels.lora_ffn)
def _forward_flops(x: Sequence[int], weights: Sequence[int], *rest: Any, **_: Any) -> int:
    return _flops(weights, *rest[:6])


@register_flop_formula(torch.ops.moe_kernels.lora_ffn_backward)
def _backward_flops(d_out: Sequence[int], inputs: list, kept: list, needs_x: bool, *_: Any, **__: Any) -> int:
    weights, up_a, up_b, down_a, down_b, gate_up, down = inputs[1:8]
    to_x = [gate_up, up_a] if needs_x else []
    return _flops(weights, up_a, up_b, down_a, down_b) + _flops(weights, down, down_b, down_a, up_b, *to_x)

"""The step as `torch.library` ops, and its autograd formula.

Backward is two ops, so that the pre-activations can be freed between them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moe_kernels.backends import get_backend
from moe_kernels.backends.protocol import Plan
from moe_kernels.experts import sliced
from moe_kernels.experts.activations import from_op_arguments
from moe_kernels.experts.step import Gradients, Inputs, Step, make_plan, new_gradient, row_major
from moe_kernels.ops.permutation import fake_plan

# The inputs whose gradients each backward op can give.
_STAGES = {
    "down": ("weights", "down", "down_bias"),
    "up": ("x", "gate_up", "gate_up_bias"),
    "sliced": Inputs._fields,
}


@torch.library.custom_op("moe_kernels::expert_ffn", mutates_args=())
def forward_op(
    x: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    expert_ids: Tensor,
    rows: int,
    function: str,
    settings: Sequence[float],
    keep_pre: bool,
    low_memory: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The result, the pre-activations (no rows unless kept) and the plan."""
    kernels, activation = get_backend(backend, x.device, x.dtype), from_op_arguments(function, settings)
    inputs = Inputs(x, weights, gate_up, down, gate_up_bias, down_bias)
    plan = make_plan(kernels, expert_ids, len(down), rows)
    if low_memory:
        out, pre = sliced.forward(kernels, inputs, activation, plan), None
    else:
        out, pre = Step(kernels, inputs, activation, plan).forward(keep_pre)
    return out, x.new_empty(0, gate_up.shape[1]) if pre is None else pre, *plan


@forward_op.register_fake
def _(x: Tensor, weights: Tensor, gate_up: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *_, expert_ids, rows, _, _, keep_pre, _, _ = rest
    pre = x.new_empty(rows if keep_pre else 0, gate_up.shape[1])
    order, tokens, inverse, group_ends = fake_plan(expert_ids, gate_up.shape[0])
    return x.new_empty(x.shape), pre, order.new_empty(rows), tokens.new_empty(rows), inverse, group_ends


def wanted_of(stage: str, needs: Sequence[bool]) -> list[str]:
    """The names of the gradients that are needed, and that this stage of backward gives."""
    return [name for name, need in zip(Inputs._fields, needs, strict=True) if need and name in _STAGES[stage]]


@torch.library.custom_op("moe_kernels::expert_ffn_backward", mutates_args=())
def backward_op(
    stage: str,
    grad: Tensor,
    pre: Tensor | None,
    inputs: Sequence[Tensor | None],
    plan: Sequence[Tensor],
    needs: Sequence[bool],
    function: str,
    settings: Sequence[float],
    backend: str,
) -> list[Tensor]:
    """The gradients that `needs` asks of this stage, in the order of `Inputs`.

    The "down" stage adds that of the pre-activations, which is the "up" stage's `grad`.
    """
    given, wanted = Inputs._make(inputs), wanted_of(stage, needs)
    kernels, activation = get_backend(backend, grad.device, grad.dtype), from_op_arguments(function, settings)
    work = kernels, given, activation, Plan(*plan)
    grads: Gradients = {}
    onward = []
    if stage == "sliced":
        grads = sliced.backward(*work, grad, wanted)
    elif stage == "up":
        Step(*work).backward_up(grad, wanted, grads)
    else:
        assert pre is not None
        onward = [Step(*work).backward_down(grad, pre, wanted, grads)]
    return [grads[name].to(getattr(given, name).dtype) for name in wanted] + onward


@backward_op.register_fake
def _(
    stage: str, grad: Tensor, pre: Tensor | None, inputs: list, plan: list, needs: list[bool], *rest: Any
) -> list[Tensor]:
    grads = [new_gradient(getattr(Inputs(*inputs), name)) for name in wanted_of(stage, needs)]
    return grads if pre is None else [*grads, pre.new_empty(pre.shape)]


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    function, settings, ctx.kept_pre, _, backend = inputs[8:]
    ctx.rest = function, settings, backend
    ctx.save_for_backward(*inputs[:6], *output[1:])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_out: Tensor | None, *_: None) -> tuple:
    if d_out is None:
        return (None,) * 13
    d_out, saved, needs = row_major(d_out), ctx.saved_tensors, ctx.needs_input_grad[:6]
    pre, rest = saved[6], (saved[:6], saved[7:], needs, *ctx.rest)
    del saved
    if not ctx.kept_pre:  # low memory, or a graph that was traced without gradients
        grads = dict(zip(wanted_of("sliced", needs), backward_op("sliced", d_out, None, *rest), strict=True))
    else:
        ctx.maybe_clear_saved_tensors()  # unless the graph is retained, `pre` now lives in this frame alone
        *found, d_pre = backward_op("down", d_out, pre, *rest)
        del pre
        grads = dict(zip(wanted_of("down", needs), found, strict=True))
        if wanted := wanted_of("up", needs):
            grads.update(zip(wanted, backward_op("up", d_pre, None, *rest), strict=True))
    return *(grads.get(name) for name in Inputs._fields), *[None] * 7


forward_op.register_autograd(_backward, setup_context=_save)

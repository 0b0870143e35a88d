"""The step without the dispatcher, whose Python would otherwise set the pace of a short batch."""

from typing import Any

import torch
from torch import Tensor

from moe_kernels.backends.activation import Activation
from moe_kernels.backends.protocol import Backend, Plan
from moe_kernels.experts.step import Gradients, Inputs, Step, make_plan, row_major
from moe_kernels.ops.library import observed


class EagerStep(torch.autograd.Function):
    """Takes the fields of `Inputs`, then `(kernels, activation, expert_ids, rows, keep_pre)`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        kernels: Backend
        activation: Activation
        inputs, (kernels, activation, expert_ids, rows, keep_pre) = Inputs(*arguments[:6]), arguments[6]
        plan = make_plan(kernels, expert_ids, inputs.down.shape[0], rows)
        step = Step(kernels, inputs, activation, plan)
        out, pre = step.forward(keep_pre)
        ctx.save_for_backward(*inputs, *plan, step.groups if isinstance(step.groups, Tensor) else None, pre)
        ctx.kernels, ctx.activation = kernels, activation
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple:  # type: ignore[override]
        if torch.is_grad_enabled():
            raise RuntimeError(
                "expert_ffn has no second derivative: use permute and the grouped matmuls for that"
            )
        if observed(d_out):  # such as a collective's result, which has no memory of its own
            d_out = d_out.clone()
        *saved, groups, pre = ctx.saved_tensors
        ctx.maybe_clear_saved_tensors()  # unless the graph is retained, `pre` now lives in this frame alone
        step = Step(ctx.kernels, Inputs(*saved[:6]), ctx.activation, Plan(*saved[6:]), groups=groups)
        wanted = [name for name, needed in zip(Inputs._fields, ctx.needs_input_grad, strict=False) if needed]
        grads: Gradients = {}
        d_pre = step.backward_down(row_major(d_out), pre, wanted, grads)
        del pre
        step.backward_up(d_pre, wanted, grads)
        return *map(grads.get, Inputs._fields), None

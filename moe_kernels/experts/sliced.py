"""The low-memory step: the sorted rows in slices, with the pre-activations recomputed in backward."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from moe_kernels.backends.activation import Activation
from moe_kernels.backends.protocol import Backend, Plan, sum_dtype
from moe_kernels.experts.step import Gradients, Inputs, Step

# Backward holds twice as much a row as forward, and the parameters' gradients besides.
FORWARD_SLICES, BACKWARD_SLICES = 4, 12


def _steps(
    kernels: Backend, inputs: Inputs, activation: Activation, plan: Plan, totals: Gradients, slices: int
) -> Iterator[Step]:
    """A step for each slice. Its plan counts rows from the slice's first, so the others fall out of range."""
    rows = len(plan.order)
    size = max(-(-rows // slices), 1)
    firsts = range(0, max(rows, 1), size)
    number = torch.arange(len(firsts), dtype=torch.int32, device=plan.order.device)[:, None]
    group_ends = plan.group_ends - number * size
    group_starts = torch.nn.functional.pad(plan.group_ends[:-1], (1, 0))
    # The slice in which an expert's rows start writes its gradients; later ones add to them.
    add = number != (group_starts // size).clamp(max=len(firsts) - 1)
    for i, first in enumerate(firsts):
        window = slice(first, first + size)
        part = Plan(plan.order[window], plan.tokens[window], plan.inverse - first, group_ends[i])
        yield Step(kernels, inputs, activation, part, totals, add[i])


def _zeros(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.new_zeros(shape, dtype=sum_dtype(x.dtype))


def forward(kernels: Backend, inputs: Inputs, activation: Activation, plan: Plan) -> Tensor:
    """The result of the step."""
    totals = {"out": _zeros(inputs.x, inputs.x.shape)}
    for step in _steps(kernels, inputs, activation, plan, totals, FORWARD_SLICES):
        step.forward(keep_pre=False)
    return totals["out"].to(inputs.x.dtype)


def backward(
    kernels: Backend, inputs: Inputs, activation: Activation, plan: Plan, d_out: Tensor, wanted: Sequence[str]
) -> Gradients:
    """The wanted gradients. Those of `x` and `weights` are still in the sum's type."""
    shapes = {"x": inputs.x.shape, "weights": (inputs.weights.numel(), 1)}
    totals = {name: _zeros(inputs.x, shape) for name, shape in shapes.items() if name in wanted}
    grads: Gradients = {}
    for step in _steps(kernels, inputs, activation, plan, totals, BACKWARD_SLICES):
        pre = step.up(keep_pre=True)[0]
        assert pre is not None
        d_pre = step.backward_down(d_out, pre, wanted, grads)
        del pre
        step.backward_up(d_pre, wanted, grads)
        del d_pre
    return grads

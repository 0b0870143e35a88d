"""The low-memory step: the sorted rows in slices, with the pre-activations recomputed in backward."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from moe_kernels.backends.activation import Activation
from moe_kernels.backends.protocol import Backend, Plan, sum_dtype
from moe_kernels.experts.step import Gradients, Inputs, Step, to_rows, to_slots

# Backward holds twice as much a row as forward, and the parameters' gradients besides.
FORWARD_SLICES, BACKWARD_SLICES = 3, 13


def _size(plan: Plan, slices: int) -> int:
    """Rows in a slice. A multiple of 8 keeps every slice aligned, where others would compile anew."""
    return 8 * max(-(-len(plan.order) // (8 * slices)), 1)


def _steps(
    kernels: Backend, inputs: Inputs, activation: Activation, plan: Plan, total: Tensor | None, size: int
) -> Iterator[Step]:
    """A step for each slice. Its plan counts rows from the slice's first, so the others fall out of range."""
    orders, tokens = plan.order.split(size), plan.tokens.split(size)
    number = torch.arange(len(orders), dtype=torch.int32, device=plan.order.device)[:, None]
    first = number * size
    experts = len(plan.group_ends)
    group_starts = torch.nn.functional.pad(plan.group_ends[:-1], (1, -experts % 16))  # aligns `add`'s rows
    # The slice in which an expert's rows start writes its gradients; later ones add to them.
    add = number != (group_starts // size).clamp(max=len(orders) - 1)
    plans = map(Plan, orders, tokens, plan.inverse - first[:, :, None], plan.group_ends - first)
    for part, adding in zip(plans, add[:, :experts], strict=True):
        yield Step(kernels, inputs, activation, part, total, adding)


def _zeros_like(x: Tensor) -> Tensor:
    return x.new_zeros(x.shape, dtype=sum_dtype(x.dtype))


def forward(kernels: Backend, inputs: Inputs, activation: Activation, plan: Plan) -> Tensor:
    """The result of the step."""
    total = _zeros_like(inputs.x)
    for step in _steps(kernels, inputs, activation, plan, total, _size(plan, FORWARD_SLICES)):
        step.forward(keep_pre=False)
    return total.to(inputs.x.dtype)


def backward(
    kernels: Backend, inputs: Inputs, activation: Activation, plan: Plan, d_out: Tensor, wanted: Sequence[str]
) -> Gradients:
    """The wanted gradients. Those of `x` and `weights` are still in the sum's type."""
    total, size = _zeros_like(inputs.x) if "x" in wanted else None, _size(plan, BACKWARD_SLICES)
    steps = _steps(kernels, inputs, activation, plan, total, size)
    grads: Gradients = {}
    d_scales = []
    for scale, step in zip(to_rows(kernels, inputs.weights, plan).split(size), steps, strict=True):
        d_pre, d_scale = step.backward_rows(d_out, step.recompute(), scale, wanted, grads)
        step.backward_up(d_pre, wanted, grads)
        d_scales.append(d_scale)
        del d_pre
    if "weights" in wanted:
        grads["weights"] = to_slots(kernels, torch.cat(d_scales), plan)
    return grads

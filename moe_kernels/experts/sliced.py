"""The low-memory step: the sorted rows in slices, with the pre-activations recomputed in backward."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from moe_kernels.backends.protocol import sum_dtype
from moe_kernels.experts.step import Step
from moe_kernels.ops.permutation import with_shape

# Backward holds twice as much a row as forward, and the parameters' gradients besides.
FORWARD_SLICES, BACKWARD_SLICES = 3, 13


def _slices(whole: Step, count: int, total: Tensor | None) -> Iterator[tuple[slice, Step]]:
    """Each slice's rows and step. Its plan counts from its first row, so the other rows fall out of range."""
    size = 8 * max(-(-whole.rows // (8 * count)), 1)  # aligned slices share their compiled kernels
    starts, ends = range(0, max(whole.rows, 1), size), whole.tensors["group_ends"]
    if whole.tokens is None:  # a caller's totals may fall, or pass the rows
        ends = ends.clamp(0, whole.rows).cummax(0).values
    number = torch.arange(len(starts), dtype=torch.int32, device=ends.device)[:, None]
    group_starts = torch.nn.functional.pad(ends[:-1], (1, -len(ends) % 16))  # aligns the rows of `add`
    # The slice in which an expert's rows start writes its gradients; later ones add to them.
    add = (number != (group_starts // size).clamp(max=len(starts) - 1))[:, : len(ends)]
    shifted = {"group_ends": ends - number * size}
    if whole.tokens is not None:
        shifted["inverse"] = whole.tensors["inverse"] - number[:, :, None] * size
    by_row = {"order", "tokens"} if whole.tokens is not None else {"x", "topk_weights"} & whole.tensors.keys()
    if whole.tokens is None:
        by_row |= {"x_data", "x_scales"} & whole.tensors.keys()
    elif whole.options.fp8:
        whole.scaled_x()  # once, for all slices
    casts: dict = {}
    for i, start in enumerate(starts):
        rows = slice(start, start + size)
        tensors = whole.tensors | {"x": whole.x} | {name: table[i] for name, table in shifted.items()}
        tensors |= {name: tensors[name][rows] for name in by_row}
        step = Step(tensors, whole.options, whole.wanted, whole.sinks, owners=whole.owners)
        step.total = total if total is None or whole.tokens is not None else total[rows]
        step.add, step.grads, step.casts = add[i], whole.grads, casts
        yield rows, step


def _new_total(whole: Step) -> Tensor:
    """Slices add to a token's sum, but each sorted row is written once."""
    x = whole.x
    return x.new_empty(x.shape) if whole.tokens is None else x.new_zeros(x.shape, dtype=sum_dtype(x.dtype))


def _like_x(whole: Step, total: Tensor) -> Tensor:
    return with_shape(total.to(whole.x.dtype), whole.tensors["x"].shape)


@torch.no_grad()
def _hand_over(gradient: Tensor, buffer: Tensor, add: bool) -> None:
    (buffer.add_ if add else buffer.copy_)(gradient)


def forward(whole: Step) -> Tensor:
    """The result of the step."""
    total = _new_total(whole)
    for _, step in _slices(whole, FORWARD_SLICES, total):
        step.forward()
    return _like_x(whole, total)


def backward(whole: Step, d_out: Tensor) -> None:
    """Fill `whole.grads`."""
    total = _new_total(whole) if "x" in whole.wanted else None
    row_weights, d_row_weights = whole.row_weights(), []
    d_tokens = None if whole.tokens is None else whole.output_gradient(d_out)
    for rows, step in _slices(whole, BACKWARD_SLICES, total):
        step.recompute()
        d_rows = (
            step.output_gradient(d_out[rows]) if d_tokens is None else d_tokens._replace(tokens=step.tokens)
        )
        d_pre, d_weights = step.backward_rows(d_rows, row_weights[rows])
        step.backward_up(d_pre)
        d_row_weights.append(d_weights)
        del d_pre
    whole.set_topk_gradient(torch.cat(d_row_weights))
    for name, sink in reversed(whole.sinks.items()):  # down first, as without slices
        if sink.defer is not None and name in whole.grads:
            sink.defer(partial(_hand_over, whole.grads.pop(name)))
    if total is not None:
        whole.grads["x"] = _like_x(whole, total)

"""The low-memory step: the sorted rows in slices, with the pre-activations recomputed in backward."""

from collections.abc import Iterator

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
        tensors.pop("table", None)
        step = Step(tensors, whole.options, whole.wanted, whole.deliveries)
        step.total = total if total is None or whole.tokens is not None else total[rows]
        step.add, step.grads, step.casts = add[i], whole.grads, casts
        yield rows, step


def _new_total(whole: Step) -> Tensor:
    """Slices add to a token's sum, but each sorted row is written once."""
    x = whole.x
    return x.new_empty(x.shape) if whole.tokens is None else x.new_zeros(x.shape, dtype=sum_dtype(x.dtype))


def _like_x(whole: Step, total: Tensor) -> Tensor:
    return with_shape(total.to(whole.x.dtype), whole.tensors["x"].shape)


def _order_slots(whole: Step) -> None:
    """Put each token's slots in the order of their rows: its sum is then the same wherever the slices end."""
    tensors, weights = whole.tensors, whole.tensors["topk_weights"]
    tensors["inverse"], slots = whole.kernels.sort(tensors["inverse"], False, None)
    slots.add_(torch.arange(len(slots), device=slots.device)[:, None], alpha=slots.shape[1])
    tensors["topk_weights"] = whole.kernels.gather(weights.reshape(-1, 1), slots.flatten()).view(slots.shape)


def forward(whole: Step) -> Tensor:
    """The result of the step."""
    if whole.tokens is not None:
        _order_slots(whole)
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
    if total is not None:
        whole.grads["x"] = _like_x(whole, total)

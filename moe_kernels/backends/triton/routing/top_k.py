"""Each row's highest scores: a program holds a few whole rows, and takes their maximum k times."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.triton.launch import cdiv, launch, power_of_two

_TILE = 1024  # scores for each warp: one warp to a row keeps the reductions out of shared memory
_TAKEN = tl.constexpr(-0x7FFFFFFF)  # below the key of any float


@triton.jit
def ranked(values: tl.tensor, free: tl.tensor) -> tl.tensor:
    """The keys for `take_best`. A free value of -inf or NaN can still be taken."""
    # Integers in the same order: a warp finds the largest of those in one instruction, of floats in ten.
    bits = tl.where(values == values, values, float("-inf")).to(tl.int32, bitcast=True)
    return tl.where(free, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _TAKEN)


@triton.jit
def is_free(keys: tl.tensor) -> tl.tensor:
    """The columns that can still be taken."""
    return keys != _TAKEN


@triton.jit
def take_best(keys: tl.tensor, column: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's best free column, or the number of columns if it has none, and the keys without that."""
    best = tl.max(keys, 1)[:, None]
    winner = tl.min(tl.where(keys == best, column, column.shape[1]), 1)[:, None]
    return tl.where(is_free(best), winner, column.shape[1]), tl.where(column == winner, _TAKEN, keys)


@triton.jit(do_not_specialize=["rows", "k"])
def _top_k_kernel(
    scores: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    k: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row[:, None] < rows) & (column < columns)
    values = tl.load(scores + row[:, None] * row_stride + column.to(tl.int64) * column_stride, inside)
    keys = ranked(values.to(tl.float32), inside)
    for place in range(k):
        winner, keys = take_best(keys, column)
        tl.store(out + row[:, None] * k + place, winner, row[:, None] < rows)


def top_k(scores: Tensor, k: int) -> Tensor:
    """See `Backend.top_k`."""
    rows, columns = scores.shape
    out = scores.new_empty(rows, k, dtype=torch.int64)
    width = power_of_two(columns)
    height, warps = max(_TILE // width, 1), min(cdiv(width, _TILE), 16)
    arguments = scores, out, rows, columns, k, *scores.stride()
    launch(_top_k_kernel, scores.device, cdiv(rows, height), arguments, (height, width), num_warps=warps)
    return out

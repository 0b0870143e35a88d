"""Each row's highest scores: a program holds a few whole rows, and takes their maximum k times."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.triton.launch import cdiv, launch, power_of_two

_TILE = 1024  # scores for each warp: one warp to a row keeps the reductions out of shared memory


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
    values = values.to(tl.float32)
    values = tl.where(values == values, values, float("-inf"))
    free = inside  # kept apart from the values, since a score of -inf can still be chosen
    for place in range(k):
        best = tl.max(tl.where(free, values, float("-inf")), 1)
        winner = tl.min(tl.where(free & (values == best[:, None]), column, COLUMNS), 1)
        tl.store(out + row * k + place, winner, row < rows)
        free &= column != winner[:, None]


def top_k(scores: Tensor, k: int) -> Tensor:
    """See `Backend.top_k`."""
    rows, columns = scores.shape
    out = scores.new_empty(rows, k, dtype=torch.int64)
    width = power_of_two(columns)
    height, warps = max(_TILE // width, 1), min(cdiv(width, _TILE), 16)
    arguments = scores, out, rows, columns, k, *scores.stride()
    launch(_top_k_kernel, scores.device, cdiv(rows, height), arguments, (height, width), num_warps=warps)
    return out

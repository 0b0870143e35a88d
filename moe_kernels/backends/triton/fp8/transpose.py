"""The operands of a weight's gradient. The tensor cores take 8 bits only if contiguous along the sum.

So each group's rows are copied, transposed, into blocks `[width, 128]`, with zeros after its last row.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.triton.fp8.numbers import LEAST_SCALE, from_bits, power_above, to_bits
from moe_kernels.backends.triton.gemm.scheduler import BLOCK_M, group_rows, most_row_tiles, slice_m_tile
from moe_kernels.backends.triton.launch import cdiv, launch
from moe_kernels.quant.e4m3 import Scaled

_COLUMNS, _WARPS = 128, 4


class Transposed(NamedTuple):
    """Both operands in blocks. A group's product is the sum of its blocks' `a @ b.T`, times its scale."""

    a: Tensor  # uint8 [blocks, M, 128]
    b: Tensor  # uint8 [blocks, N, 128]
    scales: Tensor  # float32 [G]


@triton.jit
def block_of(group: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The block that starts at that row. Each group may skip one, which saves counting those before it."""
    return row // BLOCK_M + group


def transpose_pair(
    a: Scaled, b: Scaled, tokens: Tensor | None, table: Tensor, groups: int, factor: float
) -> Transposed:
    """`a[tokens]` and `b`, with their rows' scales moved into the numbers as by `e4m3.balance`."""
    rows, device = b.data.shape[0], table.device
    factors, scales = table.new_empty((rows, 2), dtype=torch.float16), b.scales.new_empty(groups)
    arguments = a.scales, b.scales, tokens, table, factors, scales, float(factor)
    launch(_balance_kernel, device, groups, arguments, (1024,), num_warps=8)
    blocks = rows // BLOCK_M.value + groups
    left, right = (x.data.new_empty((blocks, x.width, BLOCK_M.value)) for x in (a, b))
    programs = most_row_tiles(table) * (cdiv(a.width, _COLUMNS) + cdiv(b.width, _COLUMNS))
    operands = a.data, b.data, left, right, tokens, factors, table, groups, a.width, b.width
    launch(_transpose_kernel, device, programs, operands, (_COLUMNS,), num_warps=_WARPS)
    return Transposed(left, right, scales)


@triton.jit
def _products(
    a_scales: tl.tensor, b_scales: tl.tensor, tokens: tl.tensor, rows: tl.tensor, end: tl.tensor
) -> tl.tensor:
    sources = rows if tokens is None else tl.load(tokens + rows, rows < end, 0)
    return tl.load(a_scales + sources, rows < end, 0.0) * tl.load(b_scales + rows, rows < end, 0.0)


@triton.jit(do_not_specialize_on_alignment=["a_scales", "b_scales", "tokens"])
def _balance_kernel(
    a_scales: tl.tensor,
    b_scales: tl.tensor,
    tokens: tl.tensor,
    table: tl.tensor,
    factors: tl.tensor,
    scales: tl.tensor,
    factor: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    start, end = group_rows(table, tl.program_id(0))
    least = tl.full([BLOCK], LEAST_SCALE, tl.float32)
    largest = least
    for first in range(start, end, BLOCK):
        largest = tl.maximum(largest, _products(a_scales, b_scales, tokens, first + tl.arange(0, BLOCK), end))
    scale = tl.max(largest)
    tl.store(scales + tl.program_id(0), scale * factor)
    for first in range(start, end, BLOCK):
        rows = first + tl.arange(0, BLOCK)
        shifts = tl.maximum(tl.div_rn(_products(a_scales, b_scales, tokens, rows, end), scale), least)
        a_factors = power_above(tl.sqrt_rn(shifts))
        tl.store(factors + 2 * rows.to(tl.int64), a_factors.to(tl.float16), rows < end)
        tl.store(factors + 2 * rows.to(tl.int64) + 1, tl.div_rn(shifts, a_factors).to(tl.float16), rows < end)


@triton.jit
def _copy_block(
    data: tl.tensor,
    block: tl.tensor,
    sources: tl.tensor,
    factors: tl.tensor,
    live: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
) -> None:
    inside = columns < width
    at = sources.to(tl.int64)[:, None] * ((width + 15) // 16 * 16) + columns[None, :]
    bits = tl.load(data + at, live[:, None] & inside[None, :], 0)
    shifted = to_bits(from_bits(bits) * tl.load(factors, live, 0.0)[:, None])
    tl.store(block + columns[None, :] * BLOCK_M + tl.arange(0, BLOCK_M)[:, None], shifted, inside[None, :])


@triton.jit(do_not_specialize=["groups"], do_not_specialize_on_alignment=["tokens"])
def _transpose_kernel(
    a: tl.tensor,
    b: tl.tensor,
    a_blocks: tl.tensor,
    b_blocks: tl.tensor,
    tokens: tl.tensor,
    factors: tl.tensor,
    table: tl.tensor,
    groups: tl.tensor,
    a_width: tl.tensor,
    b_width: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    a_tiles = (a_width + COLUMNS - 1) // COLUMNS
    column_tiles = a_tiles + (b_width + COLUMNS - 1) // COLUMNS
    row_tile, n = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles
    if row_tile >= tl.load(table):
        return
    group, row, end, _ = slice_m_tile(table, row_tile, 1)
    if group == groups:  # the rows past the last group
        return
    rows, lane = row + tl.arange(0, BLOCK_M), tl.arange(0, COLUMNS)
    first, pairs = block_of(group, row).to(tl.int64) * BLOCK_M, factors + 2 * rows.to(tl.int64)
    if n < a_tiles:
        sources = rows if tokens is None else tl.load(tokens + rows, rows < end, 0)
        _copy_block(a, a_blocks + first * a_width, sources, pairs, rows < end, n * COLUMNS + lane, a_width)
    else:
        columns = (n - a_tiles) * COLUMNS + lane
        _copy_block(b, b_blocks + first * b_width, rows, pairs + 1, rows < end, columns, b_width)

"""The tile scheduler of every grouped matmul, Triton or Gluon: tile number -> coordinates in the result.

Tiles run down a band of row tiles and then across, so that those in flight share their operands in L2.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.triton.launch import cdiv, launch

BLOCK_M = tl.constexpr(128)
_BAND = tl.constexpr(32)  # row tiles in a band of slice-K
_TALLEST_BAND = tl.constexpr(24)  # of slice-M
_ENTRY = tl.constexpr(8)  # integers in a row of the table


def make_table(group_ends: Tensor, rows: int, zero_rest: bool = False, first: Tensor | None = None) -> Tensor:
    """See `Backend.groups`: the Triton back ends' `Groups` holds this table.

    Row 0 holds the number of row tiles, and the tile counter that every kernel leaves at 0. Row 1 + i
    holds, for row tile i: its group, its band's first tile, tile count and first row, and the group's end.
    Rows past the last group, if they are to be zeros, make a group numbered G. The last column holds the row
    at which each group starts. The first group starts at 0, or at the int32 that `first` holds.
    """
    groups = group_ends.shape[0]
    table = group_ends.new_empty(1 + cdiv(rows, BLOCK_M.value) + groups, _ENTRY.value, dtype=torch.int32)
    arguments = group_ends, group_ends.stride(0), first, table, rows, rows if zero_rest else 0
    launch(_table_kernel, table.device, groups + 1, arguments, (256,), num_warps=1)
    return table


def group_starts(table: Tensor, groups: int) -> Tensor:
    """`[G + 1]`: the row at which each group starts, and then the last one's end."""
    return table[: groups + 1, -1]


def most_row_tiles(table: Tensor) -> int:
    """A bound on the number of row tiles, known without the device."""
    return table.shape[0] - 1


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _read_ends(
    group_ends: tl.tensor, stride: tl.tensor, i: tl.tensor, below: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    ends = tl.load(group_ends + i.to(tl.int64) * stride, (i >= 0) & (i < below), 0)
    return tl.minimum(tl.maximum(ends, 0), rows).to(tl.int32)


@triton.jit(
    do_not_specialize=["stride", "rows", "rest_end"],
    do_not_specialize_on_alignment=["group_ends", "first"],
)
def _table_kernel(
    group_ends: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    rest_end: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Program g adds up the groups before g, then writes g's entries."""
    group, groups = tl.program_id(0), tl.num_programs(0) - 1
    start, first_tile = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    if first is not None:
        start = tl.load(first)
    for base in range(0, group, BLOCK):
        i = base + tl.arange(0, BLOCK)
        starts = tl.maximum(
            tl.associative_scan(_read_ends(group_ends, stride, i - 1, group, rows), 0, _larger), start
        )
        ends = tl.maximum(starts, _read_ends(group_ends, stride, i, group, rows))
        first_tile += tl.sum((ends - starts + BLOCK_M - 1) // BLOCK_M)
        start = tl.max(ends)
    end = tl.where(group < groups, _read_ends(group_ends, stride, group, groups, rows), rest_end)
    end = tl.maximum(start, end)
    count = (end - start + BLOCK_M - 1) // BLOCK_M
    # The bands are equal, since a short last one would read the group's matrix again for a few rows.
    height = tl.cdiv(count, tl.maximum(tl.cdiv(count, _TALLEST_BAND), 1))
    for base in range(0, count, 32):
        i = base + tl.arange(0, 32)
        band = i // height * height
        entry = group, first_tile + band, tl.minimum(count - band, height), start + band * BLOCK_M, end
        for field in tl.static_range(5):
            tl.store(table + (1 + first_tile + i) * _ENTRY + field, entry[field], i < count)
    tl.store(table + group * _ENTRY + _ENTRY - 1, start)
    if group == groups:
        tl.store(table, first_tile + count)
        tl.store(table + 1, 0)


@triton.jit
def group_rows(table: tl.tensor, group: tl.tensor) -> tl.tuple:
    """Group -> its first row, and its end."""
    start = table + group * _ENTRY + _ENTRY - 1
    return tl.load(start), tl.load(start + _ENTRY)


@triton.jit
def slice_m_tile(table: tl.tensor, tile: tl.tensor, column_tiles: tl.tensor) -> tl.tuple:
    """Tile number -> its group, its first row, the group's end, and which of the column tiles it is."""
    entry = table + (1 + tile // column_tiles) * _ENTRY
    group, band_tile, band_height = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    band_row, end = tl.load(entry + 3), tl.load(entry + 4)
    within = tile - band_tile * column_tiles
    return group, band_row + within % band_height * BLOCK_M, end, within // band_height


@triton.jit
def slice_k_tile(tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor) -> tl.tuple:
    """Tile number -> its group, and which of that group's row tiles and column tiles it is."""
    within = tile % (row_tiles * column_tiles)
    first = within // (_BAND * column_tiles) * _BAND
    within, count = within - first * column_tiles, tl.minimum(row_tiles - first, _BAND)
    return tile // (row_tiles * column_tiles), first + within % count, within // count

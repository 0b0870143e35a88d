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
from moe_kernels.backends.triton.numerics import INTERPRETED
from moe_kernels.quant.e4m3 import Scaled

_COLUMNS, _WARPS = 256, 8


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
    rows = b.data.shape[0]
    factors, scales = table.new_empty((rows, 2), dtype=torch.float16), b.scales.new_empty(groups)
    arguments: tuple = a.scales, b.scales, tokens, table, factors, scales, float(factor)
    launch(_balance_kernel, table.device, groups, arguments, (1024,), num_warps=8)
    blocks = rows // BLOCK_M.value + groups
    left, right = (x.data.new_empty((blocks, x.width, BLOCK_M.value)) for x in (a, b))
    programs = most_row_tiles(table) * (cdiv(a.width, _COLUMNS) + cdiv(b.width, _COLUMNS))
    arguments = a.data, b.data, left, right, tokens, factors, table, groups, a.width, b.width
    launch(_transpose_kernel, table.device, programs, arguments, (_COLUMNS,), num_warps=_WARPS)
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
def _shift(words: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """Multiply the four numbers in each word by a float16."""
    if INTERPRETED:
        result = tl.zeros_like(words)
        for i in tl.static_range(4):
            result |= to_bits(from_bits((words >> 8 * i & 255).to(tl.uint8)) * factors).to(tl.uint32) << 8 * i
    else:  # two numbers an instruction; the compiler would take the word apart and use eight times as many
        code: tl.constexpr = """{ .reg .b16 low, high; .reg .b32 f, a, b;
            mov.b32 {low, high}, $1; mov.b32 f, {$2, $2};
            cvt.rn.f16x2.e4m3x2 a, low; mul.f16x2 a, a, f; cvt.rn.satfinite.e4m3x2.f16x2 low, a;
            cvt.rn.f16x2.e4m3x2 b, high; mul.f16x2 b, b, f; cvt.rn.satfinite.e4m3x2.f16x2 high, b;
            mov.b32 $0, {low, high}; }"""
        result = tl.inline_asm_elementwise(code, "=r,r,h", [words, factors], tl.uint32, True, 1)
    return result


@triton.jit
def _swap(a: tl.tensor, b: tl.tensor, BITS: tl.constexpr) -> tl.tuple:
    """Transpose 2 x 2 fields of that many bits: `a` gets the even fields of both, and `b` the odd ones."""
    if INTERPRETED:
        even: tl.constexpr = 0x00FF00FF if BITS == 8 else 0x0000FFFF
        result = a & even | (b & even) << BITS, a >> BITS & even | (b >> BITS & even) << BITS
    else:
        code: tl.constexpr = (
            "prmt.b32 $0, $2, $3, 0x6240; prmt.b32 $1, $2, $3, 0x7351;"
            if BITS == 8
            else "prmt.b32 $0, $2, $3, 0x5410; prmt.b32 $1, $2, $3, 0x7632;"
        )
        result = tl.inline_asm_elementwise(code, "=&r,=r,r,r", [a, b], (tl.uint32, tl.uint32), True, 1)
    return result


@triton.jit
def _copy_block(
    data: tl.tensor,
    tokens: tl.tensor,
    factors: tl.tensor,
    blocks: tl.tensor,
    width: tl.tensor,
    place: tl.tuple,
    COLUMNS: tl.constexpr,
) -> None:
    """Bytes move in words of four: each 4 x 4 square is transposed in registers, and then the words are."""
    block, row, end, column = place
    quads, word_columns = tl.arange(0, BLOCK_M // 4), column // 4 + tl.arange(0, COLUMNS // 4)
    pointer, pitch, words = data.to(tl.pointer_type(tl.uint32)), (width + 15) // 16 * 4, ()
    for i in tl.static_range(4):
        rows = row + 4 * quads + i
        sources = rows if tokens is None else tl.load(tokens + rows, rows < end, 0)
        at = pointer + sources.to(tl.int64)[:, None] * pitch + word_columns[None, :]
        loaded = tl.load(at, (rows < end)[:, None] & (word_columns < pitch)[None, :], 0)
        words += (_shift(loaded, tl.load(factors + 2 * rows.to(tl.int64), rows < end, 0.0)[:, None]),)  # type: ignore
    upper, lower = _swap(words[0], words[1], 8), _swap(words[2], words[3], 8)  # type: ignore[misc]
    even, odd = _swap(upper[0], lower[0], 16), _swap(upper[1], lower[1], 16)
    squares = tl.join(tl.join(even[0], even[1]), tl.join(odd[0], odd[1])).reshape([BLOCK_M // 4, COLUMNS])
    columns = column + tl.arange(0, COLUMNS)
    lines = blocks.to(tl.pointer_type(tl.uint32)) + (block.to(tl.int64) * width + columns) * (BLOCK_M // 4)
    tl.store(lines[None, :] + quads[:, None], squares, (columns < width)[None, :])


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
    row_tiles, index = tl.num_programs(0) // column_tiles, tl.program_id(0)
    if tokens is None:
        row_tile, n = index // column_tiles, index % column_tiles
    elif index < a_tiles * row_tiles:  # down the columns, so that L2 holds a token for its other experts
        row_tile, n = index % row_tiles, index // row_tiles
    else:
        within, b_tiles = index - a_tiles * row_tiles, column_tiles - a_tiles
        row_tile, n = within // b_tiles, a_tiles + within % b_tiles
    if row_tile >= tl.load(table):
        return
    group, row, end, _ = slice_m_tile(table, row_tile, 1)
    if group == groups:  # the rows past the last group
        return
    block = block_of(group, row)
    if n < a_tiles:
        _copy_block(a, tokens, factors, a_blocks, a_width, (block, row, end, n * COLUMNS), COLUMNS)
    else:
        _copy_block(
            b, None, factors + 1, b_blocks, b_width, (block, row, end, (n - a_tiles) * COLUMNS), COLUMNS
        )

"""The portable slice-M matmul: one tile a program, any strides, and an epilogue passed in."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.activation import Activation
from moe_kernels.backends.protocol import Product
from moe_kernels.backends.triton.gemm.scheduler import TILE_ROWS, most_row_tiles, slice_m_tile
from moe_kernels.backends.triton.gemm.tiles import Tiles, choose_tiles, is_regular
from moe_kernels.backends.triton.launch import cdiv, launch
from moe_kernels.backends.triton.numerics import multiply_add
from moe_kernels.backends.triton.views import addresses, load_tile, of_group, view

_ROWS = tl.constexpr(TILE_ROWS)


def slice_m_tiles(a: Tensor, b: Tensor, out: Tensor) -> Tiles:
    """The tiles that `launch_slice_m` takes, where `out` is its first output."""
    return choose_tiles(a, b.shape[2], a.stride(1) == 1 and is_regular(a, b, out))


def launch_slice_m(
    product: Product,
    table: Tensor,
    epilogue: Any,
    outputs: tuple,
    *,
    activation: Activation | None = None,
    paired: bool = False,
) -> None:
    """Multiply, and hand each tile to `epilogue`, one of `epilogues`, with `outputs`.

    Args:
        paired: a tile's left half comes from the left half of `b`'s columns, and its right from the right.
    """
    a, b, tokens, bias, low_a, low_b = product
    assert isinstance(b, Tensor)
    low_rank = () if low_a is None or low_b is None else (view(low_a), view(low_b), low_a.shape[1])
    (groups, depth, width), tiles = b.shape, slice_m_tiles(a, b, outputs[0])
    programs = most_row_tiles(table) * cdiv(width, tiles.columns)
    arguments = view(a), view(b), low_rank, bias, tokens, table, outputs, groups, depth, width // (1 + paired)
    constants = epilogue, activation, paired, tiles.columns, tiles.depth, tiles.precision
    launch(_slice_m_kernel, a.device, programs, arguments, constants, num_warps=8, num_stages=tiles.stages)


@triton.jit(do_not_specialize=["groups"], do_not_specialize_on_alignment=["tokens"])
def _slice_m_kernel(
    a: tl.tuple,
    b: tl.tuple,
    low_rank: tl.tuple,
    bias: tl.tensor,
    tokens: tl.tensor,
    table: tl.tensor,
    outputs: tl.tuple,
    groups: tl.tensor,
    depth: tl.tensor,
    width: tl.tensor,
    EPILOGUE: tl.constexpr,
    ACT: tl.constexpr,
    PAIRED: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    if PAIRED:  # comes halved, so that the compiler knows what divides a half
        width *= 2
    column_tiles = (width + COLUMNS - 1) // COLUMNS
    if tl.program_id(0) >= tl.load(table) * column_tiles:
        return
    group, first_row, end, n = slice_m_tile(table, tl.program_id(0), column_tiles)
    rows, lane, ks = first_row + tl.arange(0, _ROWS), tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    if PAIRED:
        columns = n * (COLUMNS // 2) + lane % (COLUMNS // 2)
        inside = columns < width // 2
        columns += lane // (COLUMNS // 2) * (width // 2)
    else:
        columns = n * COLUMNS + lane
        inside = columns < width
    # The rows past the last group load nothing, and so come out as zeros.
    live, inside = (rows < end) & (group < groups), inside & (group < groups)
    sources = rows if tokens is None else tl.load(tokens + rows, live, 0)

    left, right = addresses(a, sources, ks), addresses(of_group(b, group), ks, columns)
    total = tl.zeros([_ROWS, COLUMNS], tl.float32)
    for step in range(tl.maximum((depth + DEPTH - 1) // DEPTH, 1)):  # a path round the loop serialises wgmma
        k = step * DEPTH
        deep = ks < depth - k
        x = tl.load(left + tl.cast(k, tl.int64) * a[2], live[:, None] & deep[None, :], 0.0)
        y = tl.load(right + tl.cast(k, tl.int64) * b[2], deep[:, None] & inside[None, :], 0.0)
        total = multiply_add(x, y, total, PRECISION)

    if len(low_rank) > 0:
        low_a, low_b, rank = low_rank
        for step in tl.range(tl.maximum((rank + 15) // 16, 1), num_stages=1):
            ranks = 16 * step + tl.arange(0, 16)
            narrow_rows = load_tile(low_a, rows, ranks, live[:, None] & (ranks < rank)[None, :])
            matrix = load_tile(
                of_group(low_b, group), ranks, columns, (ranks < rank)[:, None] & inside[None, :]
            )
            total = multiply_add(narrow_rows, matrix, total, PRECISION)
    if bias is not None:
        total += tl.load(bias + group.to(tl.int64) * width + columns, inside, 0.0).to(tl.float32)[None, :]
    EPILOGUE(total, (rows, rows < end, n, tl.cast(width, tl.int32)), outputs, ACT)

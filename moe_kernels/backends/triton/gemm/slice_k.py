"""The portable slice-K matmul: one tile a program, any strides."""

import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.protocol import Destination
from moe_kernels.backends.triton.gemm.scheduler import TILE_ROWS, group_rows, slice_k_tile
from moe_kernels.backends.triton.gemm.tiles import choose_tiles, is_regular
from moe_kernels.backends.triton.launch import cdiv, launch
from moe_kernels.backends.triton.numerics import multiply_add
from moe_kernels.backends.triton.views import load_tile, of_group, store_tile, view

_ROWS = tl.constexpr(TILE_ROWS)


def slice_k(a: Tensor, b: Tensor, table: Tensor, to: Destination, tokens: Tensor | None) -> None:
    """See `Backend.slice_k`."""
    out, add, factor = to
    count, height, width = out.shape
    # A group may start at any row, so only loads along the columns can be wide.
    regular = is_regular(a, b, out) and a.stride(1) == b.stride(1) == 1
    tiles = choose_tiles(a, width, regular)
    # A load of indices in the loop halves the buffers that the compiler makes.
    stages = tiles.stages if tokens is None else 2 * tiles.stages - 1
    programs = count * cdiv(height, TILE_ROWS) * cdiv(width, tiles.columns)
    arguments = view(a), view(b), view(out), tokens, add, table, height, width, factor
    constants = tiles.columns, tiles.depth, tiles.precision
    launch(_slice_k_kernel, a.device, programs, arguments, constants, num_warps=8, num_stages=stages)


@triton.jit(do_not_specialize_on_alignment=["tokens", "add"])
def _slice_k_kernel(
    a: tl.tuple,
    b: tl.tuple,
    out: tl.tuple,
    tokens: tl.tensor,
    add: tl.tensor,
    table: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    factor: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    group, m, n = slice_k_tile(tl.program_id(0), tl.cdiv(height, _ROWS), tl.cdiv(width, COLUMNS))
    start, end = group_rows(table, group)
    if add is not None:
        adding = tl.load(add + group)
        if adding & (start == end):
            return
    ms, ns = m * _ROWS + tl.arange(0, _ROWS), n * COLUMNS + tl.arange(0, COLUMNS)

    total = tl.zeros([_ROWS, COLUMNS], tl.float32)
    # At least one step: with a path round the loop, ptxas serialises the matrix instructions.
    for step in range(tl.maximum((end - start + DEPTH - 1) // DEPTH, 1)):
        rows = start + step * DEPTH + tl.arange(0, DEPTH)
        live = rows < end
        sources = rows if tokens is None else tl.load(tokens + rows, live, 0)
        x = load_tile(a, sources, ms, live[:, None] & (ms < height)[None, :])
        y = load_tile(b, rows, ns, live[:, None] & (ns < width)[None, :])
        total = multiply_add(x.T, y, total, PRECISION)

    place, mask = of_group(out, group), (ms < height)[:, None] & (ns < width)[None, :]
    total *= factor
    if add is not None:
        total += load_tile(place, ms, ns, mask & adding).to(tl.float32)
    store_tile(place, ms, ns, total, mask)

"""The portable slice-M matmul: one tile a program, any strides, and an epilogue passed in."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.activation import Activation
from moe_kernels.backends.protocol import Product
from moe_kernels.backends.triton.gemm.epilogues import EpilogueTensors, Tile
from moe_kernels.backends.triton.gemm.scheduler import BLOCK_M, most_row_tiles, slice_m_tile
from moe_kernels.backends.triton.gemm.tiles import Tiles, choose_tiles, hinted, is_regular, operand
from moe_kernels.backends.triton.launch import cdiv, launch
from moe_kernels.backends.triton.numerics import multiply_add
from moe_kernels.backends.triton.views import Matrix, Stack, addresses, load_tile, of_group


class Terms(NamedTuple):
    """What a `Product` adds to `a @ b`."""

    bias: tl.tensor
    low_a: Matrix | Stack | None = None
    low_b: Matrix | Stack | None = None


def terms_of(product: Product) -> tuple[Terms, int]:
    """The arguments of `add_terms`: the terms, and the rank."""
    if product.low_a is None or product.low_b is None:
        return Terms(product.bias), 0
    return Terms(product.bias, operand(product.low_a), operand(product.low_b)), product.low_a.shape[1]


def slice_m_tiles(product: Product, out: Tensor) -> Tiles:
    """The tiles that `launch_slice_m` takes."""
    a, b = product.a, product.b
    assert isinstance(b, Tensor)
    return choose_tiles(a, b.shape[2], a.stride(1) == 1 and is_regular(a, b, out))


def launch_slice_m(
    product: Product,
    table: Tensor,
    epilogue: Any,
    tensors: EpilogueTensors,
    *,
    activation: Activation | None = None,
    paired: bool = False,
) -> None:
    """Multiply, and hand each tile to `epilogue`, one of `epilogues`, with `tensors`.

    Args:
        paired: a tile's left half comes from the left half of `b`'s columns, and its right from the right.
    """
    a, b, (terms, rank) = product.a, product.b, terms_of(product)
    assert isinstance(b, Tensor)
    if product.rows == 0:
        return
    (groups, K, N), tiles = b.shape, slice_m_tiles(product, tensors.out)
    sizes = groups, hinted(K), hinted(N // 2 if paired else N)
    launch(
        _slice_m_kernel,
        a.device,
        most_row_tiles(table) * cdiv(N, tiles.block_n),
        (operand(a), operand(b), *terms, product.tokens, table, tensors, *sizes),
        (rank, epilogue, activation, paired, tiles.block_n, tiles.block_k, tiles.precision, tiles.halves),
        num_warps=tiles.warps,
        num_stages=tiles.stages,
    )


@triton.jit(do_not_specialize=["groups"], do_not_specialize_on_alignment=["tokens"])
def _slice_m_kernel(
    a: Matrix,
    b: Stack,
    bias: tl.tensor,
    low_a: Matrix,
    low_b: Stack,
    tokens: tl.tensor,
    table: tl.tensor,
    tensors: EpilogueTensors,
    groups: tl.tensor,
    K: tl.tensor,
    N: tl.tensor,
    RANK: tl.constexpr,
    EPILOGUE: tl.constexpr,
    ACT: tl.constexpr,
    PAIRED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    HALVES: tl.constexpr,
) -> None:
    if PAIRED:  # comes halved, so that the compiler knows what divides a half
        N *= 2
    column_tiles = (N + BLOCK_N - 1) // BLOCK_N
    if tl.program_id(0) >= tl.load(table) * column_tiles:
        return
    group, first_row, end, n = slice_m_tile(table, tl.program_id(0), column_tiles)
    columns, inside = tile_columns(n, N, PAIRED, BLOCK_N)
    inside &= group < groups  # the rows past the last group load nothing, and so come out as zeros
    terms = Terms(bias, low_a, low_b)  # not an argument: Triton 3.6 loses a stride of 1 in a nested tuple
    for halved in tl.static_range(2 if HALVES else 1):
        if not HALVES or (end - first_row <= BLOCK_M // 2) == (halved == 1):
            rows = first_row + tl.arange(0, BLOCK_M >> halved)
            live = (rows < end) & (group < groups)
            sources = rows if tokens is None else tl.load(tokens + rows, live, 0)
            acc = _multiply(a, sources, live, of_group(b, group), columns, inside, K, BLOCK_K, PRECISION)
            acc = add_terms(acc, terms, group, Tile(rows, live, n, N), columns, inside, RANK, PRECISION)
            EPILOGUE(acc, Tile(rows, rows < end, n, tl.cast(N, tl.int32)), tensors, ACT)


@triton.jit
def _multiply(
    a: Matrix,
    rows: tl.tensor,
    live: tl.tensor,
    b: Matrix,
    columns: tl.tensor,
    inside: tl.tensor,
    K: tl.tensor,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """The `live` of those rows of `a` times the columns of `b` that are `inside`."""
    ks = tl.arange(0, BLOCK_K)
    left, right = addresses(a, rows, ks), addresses(b, ks, columns)
    acc = tl.zeros([rows.shape[0], columns.shape[0]], tl.float32)
    for k_iter in range(tl.maximum((K + BLOCK_K - 1) // BLOCK_K, 1)):  # a path round it serialises wgmma
        k = k_iter * BLOCK_K
        deep = ks < K - k
        x = tl.load(left + tl.cast(k, tl.int64) * a.column_stride, live[:, None] & deep[None, :], 0.0)
        y = tl.load(right + tl.cast(k, tl.int64) * b.row_stride, deep[:, None] & inside[None, :], 0.0)
        acc = multiply_add(x, y, acc, PRECISION)
    return acc


@triton.jit
def tile_columns(n: tl.tensor, N: tl.tensor, PAIRED: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    """The columns of `b` in the n-th column tile, and which of them exist."""
    lane = tl.arange(0, BLOCK_N)
    if PAIRED:
        columns = n * (BLOCK_N // 2) + lane % (BLOCK_N // 2)
        inside = columns < N // 2
        columns += lane // (BLOCK_N // 2) * (N // 2)
    else:
        columns = n * BLOCK_N + lane
        inside = columns < N
    return columns, inside


@triton.jit
def add_terms(
    acc: tl.tensor,
    terms: Terms,
    group: tl.tensor,
    tile: Tile,
    columns: tl.tensor,
    inside: tl.tensor,
    RANK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Add the low-rank term, and then the bias."""
    acc = add_low_rank(acc, terms.low_a, terms.low_b, group, tile, columns, inside, RANK, PRECISION)
    return add_bias(acc, terms.bias, group, tile.N, columns, inside)


@triton.jit
def add_low_rank(
    acc: tl.tensor,
    low_a: Matrix,
    low_b: Stack,
    group: tl.tensor,
    tile: Tile,
    columns: tl.tensor,
    inside: tl.tensor,
    RANK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Add the tile of `low_a @ low_b[group]`."""
    if RANK > 0:
        for first in tl.range(0, RANK, 16, num_stages=1):
            ranks = first + tl.arange(0, 16)
            x = load_tile(low_a, tile.rows, ranks, tile.live[:, None] & (ranks < RANK)[None, :])
            y = load_tile(of_group(low_b, group), ranks, columns, (ranks < RANK)[:, None] & inside[None, :])
            acc = multiply_add(x, y, acc, PRECISION)
    return acc


@triton.jit
def add_bias(
    acc: tl.tensor, bias: tl.tensor, group: tl.tensor, N: tl.tensor, columns: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """Add the group's row of `bias`, if there is one."""
    if bias is not None:
        acc += tl.load(bias + group.to(tl.int64) * N + columns, inside, 0.0).to(tl.float32)[None, :]
    return acc

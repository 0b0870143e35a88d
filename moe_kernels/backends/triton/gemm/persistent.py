"""Slice-M and slice-K for cards that have TMA: a program on each multiprocessor loops over the tiles.

TMA cannot gather. Slice-K loads gathered rows through pointers, and slice-M leaves them to `slice_m`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.activation import Activation
from moe_kernels.backends.multiprocessors import usable_multiprocessors
from moe_kernels.backends.protocol import Product
from moe_kernels.backends.triton.gemm import tma
from moe_kernels.backends.triton.gemm.columns import blocks
from moe_kernels.backends.triton.gemm.epilogues import EpilogueTensors, Tile
from moe_kernels.backends.triton.gemm.scheduler import (
    BLOCK_M,
    group_rows,
    most_row_tiles,
    slice_k_tile,
    slice_m_tile,
)
from moe_kernels.backends.triton.gemm.slice_k import is_near, token_offsets
from moe_kernels.backends.triton.gemm.slice_m import add_bias, add_low_rank, terms_of, tile_columns
from moe_kernels.backends.triton.gemm.tiles import NARROW, hinted, operand
from moe_kernels.backends.triton.launch import card, cdiv, launch
from moe_kernels.backends.triton.numerics import multiply_add, narrow
from moe_kernels.backends.triton.views import Matrix, Stack

_STAGES = 4


def _blocks(out: Tensor, small_boxes: bool = False) -> tuple[int, int, int]:
    """`BLOCK_N`, `BLOCK_K` and the width of a stored box. The stages and one box fill the shared memory."""
    block_n, block_k = (256, 64) if card(out.device).shared_memory >= 227 * 1024 else (128, 32)
    return block_n, block_k, (128 if small_boxes else 256) // out.element_size()


def fits(*operands: Tensor) -> bool:
    """The card has TMA, and it can address these. The first is the 16-bit operand that may be gathered."""
    a = operands[0]
    if card(a.device).capability < 90 or a.element_size() != 2 or a.stride(1) != 1:
        return False
    for x in operands:
        x = x if x.stride(-1) == 1 or x.dim() == 2 else x.mT
        if x.shape[-1] <= NARROW or not x.numel() or 0 in x.stride():
            return False
        if not tma.is_aligned(x.data_ptr(), x.shape[-1], x.stride(), 1):
            return False
    return True


def pairs(b: Any) -> bool:
    """One box can hold gate columns and their up columns, and no gate tile reaches into the up half."""
    return b.stride(1) == 1 and b.shape[2] % 256 == 0


def _programs(device: torch.device, tiles: int) -> int:
    return min(tiles, usable_multiprocessors(card(device).processors))


def slice_m(
    product: Product,
    table: Tensor,
    epilogue: Any,
    out: Tensor,
    pre: Tensor | None = None,
    activation: Activation | None = None,
) -> None:
    """As `launch_slice_m`, for rows that need no gather."""
    a, b, (terms, rank) = product.a, product.b, terms_of(product)
    assert isinstance(b, Tensor) and product.tokens is None
    (groups, K, N), transposed = b.shape, b.stride(2) != 1
    paired = activation is not None and activation.paired
    # A second result, added terms and Blackwell's loads from tensor memory all take shared memory.
    roomy = activation is None and terms.bias is None and not rank and card(a.device).capability == 90
    block_n, block_k, box_n = _blocks(out, small_boxes=not roomy)
    if paired:
        outer, _, pitch = b.stride()
        shape, strides = (groups, 2, N // 2, K), (outer, N // 2 * pitch, pitch, 1)
        weights = tma.describe(b, shape, strides, (2, block_n // 2, block_k))
    else:
        weights = tma.stacked(b, block_k, block_n, transposed)
    results = [None if x is None else tma.ragged(x, BLOCK_M.value, box_n) for x in (out, pre)]
    launch(
        _slice_m_kernel,
        a.device,
        _programs(a.device, most_row_tiles(table) * cdiv(N, block_n)),
        (*terms, table, groups, hinted(K), hinted(N)),
        (rank, epilogue, activation, paired, transposed, block_n, block_k),
        descriptors=(tma.ragged(a, BLOCK_M.value, block_k), weights, *results),
        num_warps=8,
        num_stages=_STAGES,
    )


@triton.jit(do_not_specialize=["groups"])
def _slice_m_kernel(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    pre: tl.tensor_descriptor,
    bias: tl.tensor,
    low_a: Matrix,
    low_b: Stack,
    table: tl.tensor,
    groups: tl.tensor,
    K: tl.tensor,
    N: tl.tensor,
    RANK: tl.constexpr,
    EPILOGUE: tl.constexpr,
    ACT: tl.constexpr,
    PAIRED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    tl.assume(K > 0)  # with a path round the main loop, ptxas serialises the matrix instructions
    column_tiles = tl.cdiv(N, BLOCK_N)
    count = tl.load(table) * column_tiles
    # Flattened, the next tile's loads start during this one's epilogue. With a second product, ptxas would
    # then serialise the first.
    for index in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=RANK == 0):
        group, first_row, end, n = slice_m_tile(table, index, column_tiles)
        # The rows past the last group load nothing, and so come out as zeros.
        rows, live_end = first_row + tl.arange(0, BLOCK_M), tl.where(group < groups, end, first_row)

        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for k in range(0, K, BLOCK_K):
            x = tma.load_rows(a, first_row, live_end, k)
            if PAIRED:
                y = b.load([group, 0, n * (BLOCK_N // 2), k]).reshape(BLOCK_N, BLOCK_K).T
            elif TRANSPOSED:
                y = b.load([group, n * BLOCK_N, k]).reshape(BLOCK_N, BLOCK_K).T
            else:
                y = b.load([group, k, n * BLOCK_N]).reshape(BLOCK_K, BLOCK_N)
            acc = multiply_add(x, y, acc, "ieee")

        columns, inside = tile_columns(n, N, PAIRED, BLOCK_N)
        live, inside = Tile(rows, rows < live_end, n, N), inside & (group < groups)
        acc = add_low_rank(acc, low_a, low_b, group, live, columns, inside, RANK, "ieee")
        acc = add_bias(acc, bias, group, N, columns, inside)
        EPILOGUE(acc, Tile(rows, rows < end, n, N, first_row, end), EpilogueTensors(out, pre), ACT)


def slice_k(a: Tensor, b: Tensor, table: Tensor, out: Tensor, factor: float, tokens: Tensor | None) -> None:
    """`Backend.slice_k`, where nothing is added to."""
    (groups, M, N), transposed = out.shape, out.stride(2) != 1
    block_n, block_k, box_n = _blocks(out)
    rows = tma.ragged(a, block_k, BLOCK_M.value) if tokens is None else None
    tiles = groups * cdiv(M, BLOCK_M.value) * cdiv(N, block_n)
    launch(
        _slice_k_kernel,
        a.device,
        _programs(a.device, tiles),
        (operand(a), tokens, table, tiles, hinted(M), N, float(factor)),
        (is_near(a, tokens), transposed, block_n, block_k, box_n),
        descriptors=(
            rows,
            tma.ragged(b, block_k, block_n),
            tma.stacked(out, BLOCK_M.value, box_n, transposed),
        ),
        num_warps=8,
        num_stages=_STAGES if tokens is None else 2 * _STAGES - 1,  # as in `launch_slice_k`
    )


@triton.jit(do_not_specialize=["count", "N"], do_not_specialize_on_alignment=["tokens"])
def _slice_k_kernel(
    a_rows: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    a: Matrix,
    tokens: tl.tensor,
    table: tl.tensor,
    count: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    factor: tl.tensor,
    NEAR: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BOX_N: tl.constexpr,
) -> None:
    for index in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=tokens is None):
        group, m, n = slice_k_tile(index, tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N))
        start, end = group_rows(table, group)

        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for k_iter in range(tl.maximum((end - start + BLOCK_K - 1) // BLOCK_K, 1)):  # as in `slice_k`
            row = start + k_iter * BLOCK_K
            if tokens is None:
                x = tma.load_rows(a_rows, row, end, m * BLOCK_M)
            else:
                rows, ms = row + tl.arange(0, BLOCK_K), m * BLOCK_M + tl.arange(0, BLOCK_M)
                starts = a.pointer + token_offsets(a, tokens + rows, rows < end, NEAR)
                x = tl.load(starts[:, None] + ms[None, :], (rows < end)[:, None] & (ms < M)[None, :], 0.0)
            acc = multiply_add(x.T, tma.load_rows(b, row, end, n * BLOCK_N), acc, "ieee")

        boxes = blocks(narrow(acc * factor, out.dtype), BLOCK_N // BOX_N)
        for i in tl.static_range(len(boxes)):
            if TRANSPOSED:
                out.store([group, n * BLOCK_N + i * BOX_N, m * BLOCK_M], boxes[i].T.reshape(out.block_shape))
            else:
                out.store([group, m * BLOCK_M, n * BLOCK_N + i * BOX_N], boxes[i].reshape(out.block_shape))

"""The portable FP8 matmuls: one tile a program, with the sum promoted to float32 in every k-iteration."""

import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.protocol import ScaledProduct
from moe_kernels.backends.triton.fp8.numbers import promoted_add
from moe_kernels.backends.triton.fp8.transpose import block_of
from moe_kernels.backends.triton.gemm.scheduler import (
    BLOCK_M,
    group_rows,
    most_row_tiles,
    slice_k_tile,
    slice_m_tile,
)
from moe_kernels.backends.triton.launch import card, cdiv, launch
from moe_kernels.backends.triton.numerics import multiply_add
from moe_kernels.backends.triton.views import load_tile, of_group, store_tile, view

_BLOCK = BLOCK_M  # and BLOCK_N and BLOCK_K alike


def _options(out: Tensor) -> dict:
    return {"num_warps": 8, "num_stages": min(card(out.device).shared_memory // (2 * _BLOCK.value**2), 4)}


def slice_m(product: ScaledProduct, table: Tensor, out: Tensor) -> None:
    """Fill `out`."""
    a, b, tokens, bias, low_a, low_b = product
    low_rank: tuple = None, None, 0
    if low_a is not None and low_b is not None:
        low_rank = view(low_a), view(low_b), low_a.shape[1]
    operands = a.data, a.scales, b.data, b.scales, tokens, bias, *low_rank
    programs = most_row_tiles(table) * cdiv(out.shape[1], _BLOCK.value)
    launch(
        _slice_m_kernel, out.device, programs, (*operands, view(out), table, *b.data.shape), **_options(out)
    )


@triton.jit(do_not_specialize=["groups"], do_not_specialize_on_alignment=["a_scales", "tokens"])
def _slice_m_kernel(
    a: tl.tensor,
    a_scales: tl.tensor,
    b: tl.tensor,
    b_scales: tl.tensor,
    tokens: tl.tensor,
    bias: tl.tensor,
    low_a: tl.tuple,
    low_b: tl.tuple,
    rank: tl.tensor,
    out: tl.tuple,
    table: tl.tensor,
    groups: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
) -> None:
    column_tiles = (N + _BLOCK - 1) // _BLOCK
    if tl.program_id(0) >= tl.load(table) * column_tiles:
        return
    group, row, end, n = slice_m_tile(table, tl.program_id(0), column_tiles)
    lane = tl.arange(0, _BLOCK)
    rows, columns = row + lane, n * _BLOCK + lane
    # The rows past the last group load nothing, and so come out as zeros.
    live, inside = (rows < end) & (group < groups), (columns < N) & (group < groups)
    sources = (rows if tokens is None else tl.load(tokens + rows, live, 0)).to(tl.int64)
    weight_rows = group.to(tl.int64) * N + columns

    left, right = a + sources[:, None] * K + lane[None, :], b + weight_rows[None, :] * K + lane[:, None]
    acc = tl.zeros([_BLOCK, _BLOCK], tl.float32)
    for k in range(0, K, _BLOCK):
        x = tl.load(left + k, live[:, None] & (lane < K - k)[None, :], 0)
        y = tl.load(right + k, (lane < K - k)[:, None] & inside[None, :], 0)
        acc = promoted_add(x, y, acc)
    acc *= tl.load(a_scales + sources, live, 0.0)[:, None]
    acc *= tl.load(b_scales + weight_rows, inside, 0.0)[None, :]

    if low_a is not None:
        for first in tl.range(0, rank, 16, num_stages=1):
            ranks = first + tl.arange(0, 16)
            low_rows = load_tile(low_a, rows, ranks, live[:, None] & (ranks < rank)[None, :])
            matrix = load_tile(
                of_group(low_b, group), ranks, columns, (ranks < rank)[:, None] & inside[None, :]
            )
            acc = multiply_add(low_rows, matrix, acc, "ieee")
    if bias is not None:
        acc += tl.load(bias + weight_rows, inside, 0.0).to(tl.float32)[None, :]
    store_tile(out, rows, columns, acc, (rows < end)[:, None] & (columns < N)[None, :])


def slice_k(a: Tensor, b: Tensor, scales: Tensor, table: Tensor, out: Tensor, add: Tensor | None) -> None:
    """Write each group's product of a `Transposed` pair to `out`, or add it where `add` is set."""
    groups, height, width = out.shape
    programs = groups * cdiv(height, _BLOCK.value) * cdiv(width, _BLOCK.value)
    arguments = a, b, scales, view(out), add, table, height, width
    launch(_slice_k_kernel, out.device, programs, arguments, **_options(out))


@triton.jit(do_not_specialize_on_alignment=["add"])
def _slice_k_kernel(
    a: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    out: tl.tuple,
    add: tl.tensor,
    table: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
) -> None:
    group, m, n = slice_k_tile(tl.program_id(0), (M + _BLOCK - 1) // _BLOCK, (N + _BLOCK - 1) // _BLOCK)
    start, end = group_rows(table, group)
    if add is not None:
        adding = tl.load(add + group)
        if adding & (start == end):
            return
    lane = tl.arange(0, _BLOCK)
    rows, columns = m * _BLOCK + lane, n * _BLOCK + lane

    left, right = a + rows[:, None] * _BLOCK + lane[None, :], b + columns[None, :] * _BLOCK + lane[:, None]
    acc = tl.zeros([_BLOCK, _BLOCK], tl.float32)
    for i in range(tl.cdiv(end - start, _BLOCK)):
        first = (block_of(group, start) + i).to(tl.int64) * _BLOCK
        x = tl.load(left + first * M, (rows < M)[:, None], 0)
        y = tl.load(right + first * N, (columns < N)[None, :], 0)
        acc = promoted_add(x, y, acc)
    acc *= tl.load(scales + group)

    matrix, mask = of_group(out, group), (rows < M)[:, None] & (columns < N)[None, :]
    if add is not None:
        acc += load_tile(matrix, rows, columns, mask & adding).to(tl.float32)
    store_tile(matrix, rows, columns, acc, mask)

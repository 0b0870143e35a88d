"""Gather, combine and a plain sum: the kernels that move whole rows, bound by memory bandwidth."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.triton.launch import INTERPRETED, cdiv, launch, power_of_two
from moe_kernels.backends.triton.numerics import narrow
from moe_kernels.backends.triton.views import Matrix, addresses, load_tile, store_tile, view


def _tiling(rows: int, width: int) -> tuple[int, tuple[int, int]]:
    """The number of programs and their tile: 512 values, two warps with 16 bytes a thread."""
    columns = min(power_of_two(width), 512)
    tile_rows = 128 if INTERPRETED else 512 // columns  # the interpreter pays by the program
    return cdiv(rows, tile_rows) * cdiv(width, columns), (tile_rows, columns)


@triton.jit
def _find_tile(width: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    across = (width + BLOCK_N - 1) // BLOCK_N
    rows = tl.program_id(0) // across * BLOCK_M + tl.arange(0, BLOCK_M)
    return rows, tl.program_id(0) % across * BLOCK_N + tl.arange(0, BLOCK_N)


def gather(x: Tensor, index: Tensor, factors: Tensor | None = None) -> Tensor:
    """See `Backend.gather`."""
    out = x.new_empty(index.shape[0], x.shape[1])
    programs, tile = _tiling(*out.shape)
    factors = None if factors is None else factors.contiguous()
    arguments = view(x), index.contiguous(), factors, view(out), x.shape[0], *out.shape
    launch(_gather_kernel, x.device, programs, arguments, tile, num_warps=2)
    return out


@triton.jit(do_not_specialize=["sources", "count"], do_not_specialize_on_alignment=["index"])
def _gather_kernel(
    x: Matrix,
    index: tl.tensor,
    factors: tl.tensor,
    out: Matrix,
    sources: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    rows, columns = _find_tile(width, BLOCK_M, BLOCK_N)
    source = tl.load(index + rows, rows < count, -1)
    live, inside = (source >= 0) & (source < sources), (columns < width)[None, :]
    value = load_tile(x, source, columns, live[:, None] & inside)
    if factors is None:
        tl.store(addresses(out, rows, columns), value, (rows < count)[:, None] & inside)
    else:
        value = value.to(tl.float32) * tl.load(factors + rows, live, 0.0).to(tl.float32)[:, None]
        store_tile(out, rows, columns, value, (rows < count)[:, None] & inside)


def combine(
    rows: Tensor, inverse: Tensor, topk_weights: Tensor | None, add_to: Tensor | None = None
) -> Tensor:
    """See `Backend.combine`."""
    (sources, width), (tokens, top_k) = rows.shape, inverse.shape
    out = rows.new_empty(tokens, width) if add_to is None else add_to
    topk_weights = None if topk_weights is None else topk_weights.contiguous()
    programs, tile = _tiling(tokens, width)
    arguments = view(rows), inverse.contiguous(), topk_weights, view(out), sources, tokens, width
    launch(_combine_kernel, rows.device, programs, arguments, (top_k, add_to is not None, *tile), num_warps=2)
    return out


@triton.jit(do_not_specialize=["sources", "count"], do_not_specialize_on_alignment=["inverse"])
def _combine_kernel(
    rows: Matrix,
    inverse: tl.tensor,
    topk_weights: tl.tensor,
    out: Matrix,
    sources: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    tokens, columns = _find_tile(width, BLOCK_M, BLOCK_N)
    inside = (columns < width)[None, :]
    acc, mask = tl.zeros([BLOCK_M, BLOCK_N], tl.float32), (tokens < count)[:, None] & inside
    if ADD:  # the sum goes on from what is there, so it rounds alike wherever the slices are cut
        touched = tl.zeros([BLOCK_M], tl.int1)
        for k in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 16)):
            source = tl.load(inverse + tokens * TOP_K + k, tokens < count, -1)
            touched |= (source >= 0) & (source < sources)
        mask &= touched[:, None]
        acc = load_tile(out, tokens, columns, mask)
    for k in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 16)):  # in slot order, so the bits never change
        source = tl.load(inverse + tokens * TOP_K + k, tokens < count, -1)
        live = (source >= 0) & (source < sources)
        value = load_tile(rows, source, columns, live[:, None] & inside).to(tl.float32)
        if topk_weights is not None:
            weight = tl.load(topk_weights + tokens * TOP_K + k, tokens < count, 0.0).to(tl.float32)
            value *= tl.where(live, weight, 0.0)[:, None]
        acc += value
    store_tile(out, tokens, columns, acc, mask)


def add_up(parts: Tensor, dtype: torch.dtype) -> Tensor:
    """`parts.sum(0)` for a few rows of partial sums. torch's would cost the host as much as four launches."""
    out = parts.new_empty(parts.shape[1], dtype=dtype)
    arguments = parts, out, *parts.shape, *parts.stride()
    launch(_add_up_kernel, parts.device, cdiv(len(out), 512), arguments, (512,))
    return out


@triton.jit(do_not_specialize=["count", "width", "row_stride", "column_stride"])
def _add_up_kernel(
    parts: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    width: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros([BLOCK], tl.float32)
    for row in tl.range(count, loop_unroll_factor=4):
        acc += tl.load(parts + row * row_stride + columns * column_stride, columns < width, 0.0)
    tl.store(out + columns, narrow(acc, out.dtype.element_ty), columns < width)

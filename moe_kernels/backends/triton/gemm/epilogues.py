"""What the portable slice-M matmul does with a finished tile."""

from typing import NamedTuple

import triton
import triton.language as tl

from moe_kernels.backends.triton.gemm.activations import activate, activate_backward
from moe_kernels.backends.triton.gemm.columns import blocks, deinterleave, halves, interleave
from moe_kernels.backends.triton.gemm.tma import store_rows
from moe_kernels.backends.triton.numerics import narrow


class Tile(NamedTuple):
    """A tile's coordinates in the product."""

    rows: tl.tensor
    live: tl.tensor  # which of the rows are its group's
    n: tl.tensor  # which of the column tiles it is
    N: tl.tensor  # the product's width
    first_row: tl.tensor = None  # with `end`, the live rows as TMA takes them
    end: tl.tensor = None


class EpilogueTensors(NamedTuple):
    """The contiguous tensors that an epilogue writes and reads; descriptors, if the tile has an `end`."""

    out: tl.tensor  # the product, the activation, or the weighted activation
    pre: tl.tensor = None
    d_pre: tl.tensor = None
    row_weights: tl.tensor = None
    partial_sums: tl.tensor = None  # [R, column tiles]: of the gradient of `row_weights`


@triton.jit
def _block(
    matrix: tl.tensor, tile: Tile, first: tl.tensor, width: tl.tensor, pitch: tl.tensor, COUNT: tl.constexpr
) -> tl.tuple:
    """The pointers to `COUNT` columns from `first`, and a mask that stops at `width`."""
    columns = first + tl.arange(0, COUNT)[None, :]
    return matrix + tile.rows.to(tl.int64)[:, None] * pitch + columns, tile.live[:, None] & (columns < width)


@triton.jit
def _store(
    matrix: tl.tensor, tile: Tile, first: tl.tensor, width: tl.tensor, pitch: tl.tensor, value: tl.tensor
) -> None:
    if tile.end is None:
        pointers, mask = _block(matrix, tile, first, width, pitch, value.shape[1])
        tl.store(pointers, narrow(value, matrix.dtype.element_ty), mask)
    else:
        BOX_N: tl.constexpr = matrix.block_shape[3]
        boxes = blocks(narrow(value, matrix.dtype), value.shape[1] // BOX_N)
        for i in tl.static_range(len(boxes)):
            store_rows(matrix, tile.first_row, tile.end, first + i * BOX_N, boxes[i])


@triton.jit
def _load_pre(
    pre: tl.tensor, tile: Tile, first: tl.tensor, COUNT: tl.constexpr, ACT: tl.constexpr
) -> tl.tuple:
    """The gate and up values behind `COUNT` of the activation's `tile.N` columns."""
    if ACT.interleaved:
        pointers, mask = _block(pre, tile, 2 * first, 2 * tile.N, 2 * tile.N, 2 * COUNT)
        gate, linear = deinterleave(tl.load(pointers, mask, 0.0))
    else:
        pointers, mask = _block(pre, tile, first, tile.N, 2 * tile.N if ACT.gated else tile.N, COUNT)
        gate = tl.load(pointers, mask, 0.0)
        linear = tl.load(pointers + tile.N, mask, 0.0) if ACT.gated else gate
    return gate, linear


@triton.jit
def _store_pre(
    pre: tl.tensor, tile: Tile, first: tl.tensor, width: tl.tensor, values: tl.tuple, ACT: tl.constexpr
) -> None:
    """The inverse of `_load_pre`, for an activation of that width."""
    gate, linear = values
    if ACT.interleaved:
        _store(pre, tile, 2 * first, 2 * width, 2 * width, interleave(gate, linear))
    elif ACT.gated:
        _store(pre, tile, first, width, 2 * width, gate)
        _store(pre, tile, width + first, 2 * width, 2 * width, linear)
    else:
        _store(pre, tile, first, width, width, gate)


@triton.jit
def store(acc: tl.tensor, tile: Tile, tensors: EpilogueTensors, ACT: tl.constexpr) -> None:
    """Store the product."""
    _store(tensors.out, tile, tile.n * acc.shape[1], tile.N, tile.N, acc)


@triton.jit
def up(acc: tl.tensor, tile: Tile, tensors: EpilogueTensors, ACT: tl.constexpr) -> None:
    """Store the activation, and the pre-activations if there is a place for them."""
    if ACT.gated:
        gate, linear = deinterleave(acc) if ACT.interleaved else halves(acc)
    else:
        gate, linear = acc, acc
    first, width = tile.n * gate.shape[1], tile.N // 2 if ACT.gated else tile.N
    if tensors.pre is not None:
        _store_pre(tensors.pre, tile, first, width, (gate, linear), ACT)
    dtype: tl.constexpr = tensors.out.dtype.element_ty if tile.end is None else tensors.out.dtype
    gate, linear = narrow(gate, dtype), narrow(linear, dtype)  # rounded first, as backward will see them
    _store(tensors.out, tile, first, width, width, activate(gate, linear, ACT))


@triton.jit
def d_act(acc: tl.tensor, tile: Tile, tensors: EpilogueTensors, ACT: tl.constexpr) -> None:
    """Store the results of `Backend.d_act`; the gradient of the row weights as one sum a column tile."""
    weights = tl.load(tensors.row_weights + tile.rows, tile.live, 0.0).to(tl.float32)[:, None]
    d_weights = tl.zeros([acc.shape[0]], tl.float32)
    # By subtiles, to stay within the registers. Narrow tiles may need an address for every element.
    SUBTILE_N: tl.constexpr = 32 if acc.shape[1] > 64 else 16
    subtiles = blocks(acc, acc.shape[1] // SUBTILE_N)
    for i in tl.static_range(len(subtiles)):
        first = tile.n * acc.shape[1] + i * SUBTILE_N
        gate, linear = _load_pre(tensors.pre, tile, first, SUBTILE_N, ACT)
        d_gate, d_linear, weighted, terms = activate_backward(subtiles[i], gate, linear, weights, ACT)
        _store_pre(tensors.d_pre, tile, first, tile.N, (d_gate, d_linear), ACT)
        _store(tensors.out, tile, first, tile.N, tile.N, weighted)
        d_weights += tl.sum(terms, 1)
    column_tiles = tl.cdiv(tile.N, acc.shape[1])
    tl.store(tensors.partial_sums + tile.rows.to(tl.int64) * column_tiles + tile.n, d_weights, tile.live)

"""The casts to E4M3, with the activation and its backward inside them. Memory bandwidth bounds them.

A scale needs its whole row. A program keeps the first block of its rows in registers, and goes over any
further blocks twice: for the largest magnitude, and then to round them.
"""

from functools import cache
from math import gcd
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.activation import IDENTITY, Activation
from moe_kernels.backends.protocol import Partners
from moe_kernels.backends.triton.fp8.numbers import choose_scales, from_bits, to_bits
from moe_kernels.backends.triton.gemm.activations import activate, activate_backward
from moe_kernels.backends.triton.gemm.columns import deinterleave, interleave
from moe_kernels.backends.triton.launch import INTERPRETED, cdiv, launch, power_of_two
from moe_kernels.backends.triton.numerics import narrow
from moe_kernels.backends.triton.views import Matrix, Stack, addresses, load_tile, of_group, view
from moe_kernels.quant.e4m3 import Scaled, padded


class Blocks(NamedTuple):
    """A program's block, whether a row has several, and the program's warps."""

    rows: int
    columns: int
    several: bool
    warps: int


@cache
def _choose_blocks(width: int, by_columns: bool = False) -> Blocks:
    """Sixteen numbers a thread, and whole rows where they fit.

    Args:
        by_columns: the input's columns are contiguous, so a block needs enough rows to fill a load.
    """
    if by_columns and 1024 < width <= 2048:  # the widest whose rows the registers still hold
        return Blocks(16, 2048, False, 8)
    columns = min(power_of_two(width), 512 if by_columns else 16384)
    rows = 32 if by_columns or INTERPRETED else max(2048 // columns, 1)
    return Blocks(
        rows, columns, width > columns, min(max(rows * columns // 512, 4), 16 if by_columns else 32)
    )


def _new_scaled(like: Tensor, rows: list[int], width: int) -> Scaled:
    pitch = padded(width)
    data = (like.new_empty if pitch == width else like.new_zeros)((*rows, pitch), dtype=torch.uint8)
    return Scaled(data, like.new_empty((*rows, 1), dtype=torch.float32), width)


@triton.jit
def _load_pre(
    pre: tl.tuple,
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    ACT: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tuple:
    """The gate and up values behind a block of the activation's `width` columns."""
    if ACT.interleaved:
        columns = 2 * first + tl.arange(0, 2 * BLOCKS.columns)
        gate, up = deinterleave(load_tile(pre, rows, columns, live[:, None] & (columns < 2 * width)[None, :]))
    else:
        columns = first + tl.arange(0, BLOCKS.columns)
        mask = live[:, None] & (columns < width)[None, :]
        gate = load_tile(pre, rows, columns, mask)
        up = load_tile(pre, rows, width + columns, mask) if ACT.gated else gate
    return gate, up


@triton.jit
def _store(
    out: tl.tuple, rows: tl.tensor, live: tl.tensor, first: tl.tensor, end: tl.tensor, value: tl.tensor
) -> None:
    """Round a block to E4M3, or to the float type of `out`, and store it from column `first` up to `end`."""
    dtype: tl.constexpr = out.pointer.dtype.element_ty
    columns = first + tl.arange(0, value.shape[1])
    rounded = to_bits(value) if dtype == tl.uint8 else narrow(value, dtype)
    tl.store(addresses(out, rows, columns), rounded, live[:, None] & (columns < end)[None, :])


@triton.jit
def _load_partner(partner: tl.tensor, tokens: tl.tensor, rows: tl.tensor, live: tl.tensor) -> tl.tensor:
    sources = rows if tokens is None else tl.load(tokens + rows, live, -1)
    return tl.load(partner + sources, live & (sources >= 0), 1.0)


@triton.jit
def _store_scales(
    scales: tl.tensor, rows: tl.tensor, live: tl.tensor, sizes: tl.tensor, partner: tl.tensor
) -> tl.tensor:
    """Store the scales of rows with those magnitudes, and return their inverses as a column."""
    chosen = choose_scales(tl.max(sizes, 1), partner)
    tl.store(scales + rows, chosen, live)
    return tl.div_rn(1.0, chosen)[:, None]


def encode(
    x: Tensor, activation: Activation = IDENTITY, partner: Tensor | None = None, tokens: Tensor | None = None
) -> Scaled:
    """See `Fp8Kernels.encode`."""
    shape, strides = x.shape, x.stride()
    count, width = shape[-2], shape[-1] // activation.parts
    out, blocks = _new_scaled(x, [*shape[:-1]], width), _choose_blocks(width, strides[-1] != 1)
    stack, matrices = (shape[0], Stack(x, *strides)) if len(shape) == 3 else (1, Stack(x, 0, *strides))
    arguments = matrices, partner, tokens, out.data, out.scales, count, width
    programs, multiple = stack * cdiv(count, blocks.rows), 1 if strides[-1] == 1 else gcd(count, 16)
    constants = activation, blocks, multiple
    launch(_encode_kernel, x.device, programs, arguments, constants, num_warps=blocks.warps)
    return out


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["partner", "tokens"])
def _encode_kernel(
    x: tl.tuple,
    partner: tl.tensor,
    tokens: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ACT: tl.constexpr,
    BLOCKS: tl.constexpr,
    MULTIPLE: tl.constexpr,
) -> None:
    count = count // MULTIPLE * MULTIPLE  # tells the compiler that loads along the rows align
    row_blocks = (count + BLOCKS.rows - 1) // BLOCKS.rows
    group, block = tl.program_id(0) // row_blocks, tl.program_id(0) % row_blocks
    if tokens is not None and tl.load(tokens + block * BLOCKS.rows) < 0:
        return
    rows = block * BLOCKS.rows + tl.arange(0, BLOCKS.rows)
    matrix, live = of_group(x, group), rows < count
    partners = None if partner is None else _load_partner(partner, tokens, rows, live)
    kept = activate(*_load_pre(matrix, rows, live, 0, width, ACT, BLOCKS), ACT)
    sizes = tl.abs(kept)
    if BLOCKS.several:
        for first in range(BLOCKS.columns, width, BLOCKS.columns):
            value = activate(*_load_pre(matrix, rows, live, first, width, ACT, BLOCKS), ACT)
            sizes = tl.maximum(sizes, tl.abs(value))

    out, out_rows = Matrix(data, (width + 15) // 16 * 16, 1), group.to(tl.int64) * count + rows
    inverses = _store_scales(scales, out_rows, live, sizes, partners)
    _store(out, out_rows, live, 0, width, kept * inverses)
    if BLOCKS.several:
        last = (width - 1) // BLOCKS.columns
        for i in range(last):
            first = (last - i) * BLOCKS.columns  # backwards: L2 still holds the last ones
            value = activate(*_load_pre(matrix, rows, live, first, width, ACT, BLOCKS), ACT)
            _store(out, out_rows, live, first, width, value * inverses)


def decode(x: Scaled, dtype: torch.dtype) -> Tensor:
    """See `Fp8Kernels.decode`."""
    count, blocks = x.data.shape[0], _choose_blocks(x.width)
    out = x.data.new_empty((count, x.width), dtype=dtype)
    arguments = view(x.data), x.scales, view(out), count, x.width
    launch(_decode_kernel, out.device, cdiv(count, blocks.rows), arguments, (blocks,), num_warps=blocks.warps)
    return out


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["scales"])
def _decode_kernel(
    data: tl.tuple, scales: tl.tensor, out: tl.tuple, count: tl.tensor, width: tl.tensor, BLOCKS: tl.constexpr
) -> None:
    rows = tl.program_id(0) * BLOCKS.rows + tl.arange(0, BLOCKS.rows)
    live = rows < count
    factors = tl.load(scales + rows, live, 0.0)[:, None]
    for first in range(0, width, BLOCKS.columns):
        columns = first + tl.arange(0, BLOCKS.columns)
        bits = tl.load(addresses(data, rows, columns), live[:, None] & (columns < width)[None, :], 0)
        _store(out, rows, live, first, width, from_bits(bits).to(tl.float32) * factors)


def d_act(
    d: Tensor, pre: Tensor, row_weights: Tensor, activation: Activation, partners: Partners
) -> tuple[Scaled | Tensor, Scaled, Tensor]:
    """See `Fp8Kernels.d_act`."""
    count, width = d.shape
    d_pre = pre.new_empty(pre.shape) if partners.x is None else _new_scaled(d, [count], pre.shape[1])
    weighted_act, d_weights = _new_scaled(d, [count], width), d.new_empty(count, dtype=torch.float32)
    data, scales = (d_pre, None) if isinstance(d_pre, Tensor) else d_pre[:2]
    inputs = view(d), view(pre), row_weights.contiguous(), *partners
    outputs = view(data), scales, view(weighted_act.data), weighted_act.scales, d_weights
    blocks = _choose_blocks(width)
    arguments, programs = (*inputs, *outputs, count, width), cdiv(count, blocks.rows)
    launch(_d_act_kernel, d.device, programs, arguments, (activation, blocks), num_warps=blocks.warps)
    return d_pre, weighted_act, d_weights


@triton.jit
def _backward_block(
    inputs: tl.tuple,
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    ACT: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tuple:
    """`activate_backward` on one block."""
    d, pre, weights, width = inputs
    columns = first + tl.arange(0, BLOCKS.columns)
    grad = load_tile(d, rows, columns, live[:, None] & (columns < width)[None, :]).to(tl.float32)
    gate, up = _load_pre(pre, rows, live, first, width, ACT, BLOCKS)
    d_gate, d_up, weighted, terms = activate_backward(grad, gate, up, weights, ACT)
    return d_gate, d_up if ACT.gated else d_gate, weighted, terms


@triton.jit
def _store_backward(
    outputs: tl.tuple, rows: tl.tensor, live: tl.tensor, first: tl.tensor, values: tl.tuple, ACT: tl.constexpr
) -> None:
    d_pre, pre_inverses, weighted_act, act_inverses, width = outputs
    d_gate, d_up, weighted = values
    _store(weighted_act, rows, live, first, width, weighted * act_inverses)
    if ACT.interleaved:
        _store(d_pre, rows, live, 2 * first, 2 * width, interleave(d_gate, d_up) * pre_inverses)
    else:
        _store(d_pre, rows, live, first, width, d_gate * pre_inverses)
        if ACT.gated:
            _store(d_pre, rows, live, width + first, 2 * width, d_up * pre_inverses)


@triton.jit(
    do_not_specialize=["count"],
    do_not_specialize_on_alignment=["row_weights", "x_scales", "d_out_scales", "tokens"],
)
def _d_act_kernel(
    d: tl.tuple,
    pre: tl.tuple,
    row_weights: tl.tensor,
    x_scales: tl.tensor,
    d_out_scales: tl.tensor,
    tokens: tl.tensor,
    d_pre: tl.tuple,
    d_pre_scales: tl.tensor,
    weighted_act: tl.tuple,
    act_scales: tl.tensor,
    d_weights: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ACT: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCKS.rows + tl.arange(0, BLOCKS.rows)
    live = rows < count
    if x_scales is not None and tokens is not None and tl.load(tokens + tl.program_id(0) * BLOCKS.rows) < 0:
        return
    pre_partners = None if x_scales is None else _load_partner(x_scales, tokens, rows, live)
    act_partners = _load_partner(d_out_scales, tokens, rows, live)
    inputs = d, pre, tl.load(row_weights + rows, live, 0.0).to(tl.float32)[:, None], width
    kept_gate, kept_up, kept_act, sums = _backward_block(inputs, rows, live, 0, ACT, BLOCKS)
    pre_sizes, act_sizes = tl.maximum(tl.abs(kept_gate), tl.abs(kept_up)), tl.abs(kept_act)
    if BLOCKS.several:
        for first in range(BLOCKS.columns, width, BLOCKS.columns):
            d_gate, d_up, weighted, terms = _backward_block(inputs, rows, live, first, ACT, BLOCKS)
            pre_sizes = tl.maximum(pre_sizes, tl.maximum(tl.abs(d_gate), tl.abs(d_up)))
            act_sizes, sums = tl.maximum(act_sizes, tl.abs(weighted)), sums + terms
    tl.store(d_weights + rows, tl.sum(sums, 1), live)

    pre_inverses = (
        1.0 if x_scales is None else _store_scales(d_pre_scales, rows, live, pre_sizes, pre_partners)
    )
    act_inverses = _store_scales(act_scales, rows, live, act_sizes, act_partners)
    outputs = d_pre, pre_inverses, weighted_act, act_inverses, width
    _store_backward(outputs, rows, live, 0, (kept_gate, kept_up, kept_act), ACT)
    if BLOCKS.several:
        for first in range(BLOCKS.columns, width, BLOCKS.columns):
            d_gate, d_up, weighted, terms = _backward_block(inputs, rows, live, first, ACT, BLOCKS)
            _store_backward(outputs, rows, live, first, (d_gate, d_up, weighted), ACT)

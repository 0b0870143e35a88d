"""What the portable slice-M matmul does with a finished tile.

`place` is (the tile's rows, which of them are live, which column tile it is, the product's width).
`outputs` holds pointers to contiguous tensors.
"""

import triton
import triton.language as tl

from moe_kernels.backends.triton.gemm.activations import activate, activate_backward
from moe_kernels.backends.triton.gemm.columns import blocks, deinterleave, halves, interleave
from moe_kernels.backends.triton.numerics import narrow


@triton.jit
def _block(
    matrix: tl.tensor,
    place: tl.tuple,
    first: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    COUNT: tl.constexpr,
) -> tl.tuple:
    """The pointers to `COUNT` columns from `first`, and a mask that stops at `width`."""
    columns = first + tl.arange(0, COUNT)[None, :]
    return matrix + place[0].to(tl.int64)[:, None] * pitch + columns, place[1][:, None] & (columns < width)


@triton.jit
def _store(
    matrix: tl.tensor, place: tl.tuple, first: tl.tensor, width: tl.tensor, pitch: tl.tensor, value: tl.tensor
) -> None:
    pointers, mask = _block(matrix, place, first, width, pitch, value.shape[1])
    tl.store(pointers, narrow(value, matrix.dtype.element_ty), mask)


@triton.jit
def _load_pre(
    pre: tl.tensor,
    place: tl.tuple,
    first: tl.tensor,
    width: tl.tensor,
    COUNT: tl.constexpr,
    ACT: tl.constexpr,
) -> tl.tuple:
    """The gate and up values behind `COUNT` of the activation's `width` columns."""
    if ACT.interleaved:
        pointers, mask = _block(pre, place, 2 * first, 2 * width, 2 * width, 2 * COUNT)
        gate, linear = deinterleave(tl.load(pointers, mask, 0.0))
    else:
        pointers, mask = _block(pre, place, first, width, 2 * width if ACT.gated else width, COUNT)
        gate = tl.load(pointers, mask, 0.0)
        linear = tl.load(pointers + width, mask, 0.0) if ACT.gated else gate
    return gate, linear


@triton.jit
def _store_pre(
    pre: tl.tensor, place: tl.tuple, first: tl.tensor, width: tl.tensor, values: tl.tuple, ACT: tl.constexpr
) -> None:
    """The inverse of `_load_pre`."""
    gate, linear = values
    if ACT.interleaved:
        _store(pre, place, 2 * first, 2 * width, 2 * width, interleave(gate, linear))
    elif ACT.gated:
        _store(pre, place, first, width, 2 * width, gate)
        _store(pre + width, place, first, width, 2 * width, linear)
    else:
        _store(pre, place, first, width, width, gate)


@triton.jit
def store(product: tl.tensor, place: tl.tuple, outputs: tl.tuple, ACT: tl.constexpr) -> None:
    """Store the product."""
    _, _, n, width = place
    _store(outputs[0], place, n * product.shape[1], width, width, product)


@triton.jit
def up(product: tl.tensor, place: tl.tuple, outputs: tl.tuple, ACT: tl.constexpr) -> None:
    """Store the activation, and the pre-activations if there is a place for them."""
    _, _, n, width = place
    if ACT.gated:
        width //= 2
        gate, linear = deinterleave(product) if ACT.interleaved else halves(product)
    else:
        gate, linear = product, product
    first = n * gate.shape[1]
    if len(outputs) > 1:
        _store_pre(outputs[1], place, first, width, (gate, linear), ACT)
    dtype: tl.constexpr = outputs[0].dtype.element_ty  # rounded first, as backward will see them
    _store(outputs[0], place, first, width, width, activate(narrow(gate, dtype), narrow(linear, dtype), ACT))


@triton.jit
def d_act(product: tl.tensor, place: tl.tuple, outputs: tl.tuple, ACT: tl.constexpr) -> None:
    """Store the results of `Backend.d_act`; the gradient of the scale as one partial sum a column tile."""
    rows, live, n, width = place
    scaled_act, d_pre, pre, scales, partial_sums = outputs
    scale = tl.load(scales + rows, live, 0.0).to(tl.float32)[:, None]
    d_scale = tl.zeros([product.shape[0]], tl.float32)
    # Columns at a time, to stay within the registers. Narrow tiles may need an address for every element.
    COUNT: tl.constexpr = 32 if product.shape[1] > 64 else 16
    parts = blocks(product, product.shape[1] // COUNT)
    for i in tl.static_range(len(parts)):
        first = n * product.shape[1] + i * COUNT
        gate, linear = _load_pre(pre, place, first, width, COUNT, ACT)
        d_gate, d_linear, scaled, terms = activate_backward(parts[i], gate, linear, scale, ACT)
        _store_pre(d_pre, place, first, width, (d_gate, d_linear), ACT)
        _store(scaled_act, place, first, width, width, scaled)
        d_scale += tl.sum(terms, 1)
    tl.store(partial_sums + rows.to(tl.int64) * tl.cdiv(width, product.shape[1]) + n, d_scale, live)

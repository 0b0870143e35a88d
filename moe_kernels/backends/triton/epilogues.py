"""What the portable slice-M matmul does with a finished tile. `launch_slice_m` gives the signature."""

import triton
import triton.language as tl

from moe_kernels.backends.triton.activations import activate, activate_backward
from moe_kernels.backends.triton.columns import blocks, deinterleave, halves, interleave
from moe_kernels.backends.triton.numerics import narrow
from moe_kernels.backends.triton.views import load_tile, store_tile


@triton.jit
def _block(live: tl.tensor, first: tl.tensor, width: tl.tensor, COUNT: tl.constexpr) -> tuple:
    """`COUNT` columns from `first`, and their mask."""
    columns = first + tl.arange(0, COUNT)
    return columns, live[:, None] & (columns < width)[None, :]


@triton.jit
def _load_pre(
    pre: tuple,
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    COUNT: tl.constexpr,
    ACT: tl.constexpr,
) -> tuple:
    """The gate and up values behind `COUNT` of the activation's `width` columns."""
    if ACT.interleaved:
        columns, mask = _block(live, 2 * first, 2 * width, 2 * COUNT)
        gate, up = deinterleave(load_tile(pre, rows, columns, mask))
    else:
        columns, mask = _block(live, first, width, COUNT)
        gate = load_tile(pre, rows, columns, mask)
        up = load_tile(pre, rows, width + columns, mask) if ACT.gated else gate
    return gate, up


@triton.jit
def _store_pre(
    pre: tuple,
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    values: tuple,
    ACT: tl.constexpr,
) -> None:
    """The inverse of `_load_pre`."""
    gate, up = values
    if ACT.interleaved:
        columns, mask = _block(live, 2 * first, 2 * width, 2 * gate.shape[1])
        store_tile(pre, rows, columns, interleave(gate, up), mask)
    else:
        columns, mask = _block(live, first, width, gate.shape[1])
        store_tile(pre, rows, columns, gate, mask)
        if ACT.gated:
            store_tile(pre, rows, width + columns, up, mask)


@triton.jit
def store(
    product: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    n: tl.tensor,
    width: tl.tensor,
    outputs: tuple,
    ACT: tl.constexpr,
) -> None:
    """Store the product."""
    columns, mask = _block(live, n * product.shape[1], width, product.shape[1])
    store_tile(outputs[0], rows, columns, product, mask)


@triton.jit
def up(
    product: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    n: tl.tensor,
    width: tl.tensor,
    outputs: tuple,
    ACT: tl.constexpr,
) -> None:
    """Store the activation, and the pre-activations if there is a place for them."""
    act = outputs[0]
    if ACT.gated:
        width //= 2
        gate, linear = deinterleave(product) if ACT.interleaved else halves(product)
    else:
        gate, linear = product, product
    first = n * gate.shape[1]
    if len(outputs) > 1:
        _store_pre(outputs[1], rows, live, first, width, (gate, linear), ACT)
    dtype: tl.constexpr = act[0].dtype.element_ty  # rounded first, as backward will see them
    columns, mask = _block(live, first, width, gate.shape[1])
    store_tile(act, rows, columns, activate(narrow(gate, dtype), narrow(linear, dtype), ACT), mask)


@triton.jit
def d_act(
    product: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    n: tl.tensor,
    width: tl.tensor,
    outputs: tuple,
    ACT: tl.constexpr,
) -> None:
    """Store the results of `Backend.d_act`; the gradient of the scale as one partial sum a column tile."""
    pre, scales, d_pre, scaled_act, partial_sums, column_tiles = outputs
    scale = tl.load(scales + rows, live, 0.0).to(tl.float32)[:, None]
    d_scale = tl.zeros([product.shape[0]], tl.float32)
    COUNT: tl.constexpr = 32  # columns at a time, to stay within the registers
    parts = blocks(product, product.shape[1] // COUNT)
    for i in tl.static_range(len(parts)):
        first = n * product.shape[1] + i * COUNT
        gate, linear = _load_pre(pre, rows, live, first, width, COUNT, ACT)
        d_gate, d_linear, scaled, terms = activate_backward(parts[i], gate, linear, scale, ACT)
        columns, mask = _block(live, first, width, COUNT)
        _store_pre(d_pre, rows, live, first, width, (d_gate, d_linear), ACT)
        store_tile(scaled_act, rows, columns, scaled, mask)
        d_scale += tl.sum(terms, 1)
    tl.store(partial_sums + rows.to(tl.int64) * column_tiles + n, d_scale, live)

"""The epilogues. Each is two functions that the consumers call.

`begin(product, place, buffers, outputs, FORM)` sees the float32 product and returns what is to be held.
`piece(held, i, place, row_sums, buffers, outputs, FORM)` finishes the first held block (or pair of blocks),
which is the tile's i-th, and returns `row_sums`, which lasts as long as the tile.

`place` is (group, row, end row, column). `outputs` is (the descriptors `out`, `act` and `pre`, the result's
width, and the epilogue's own arguments). `buffers` is (blocks for `out`, a block for `act`, a barrier).
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from moe_kernels.backends.hopper.descriptors import load_box, ragged_at, store_box
from moe_kernels.backends.hopper.registers import product_layout, unpack
from moe_kernels.backends.hopper.ring import COLUMNS
from moe_kernels.backends.triton.activations import activate, activate_backward
from moe_kernels.backends.triton.columns import deinterleave, interleave


@gluon.jit
def _drop(held: gl.tuple, COUNT: gl.constexpr) -> gl.tuple:
    """Move the later blocks up. Registers cannot be indexed at run time, so a piece always takes the first."""
    return held[COUNT:] + held[len(held) - COUNT :]


@gluon.jit
def add_bias(
    product: gl.tensor,
    last: gl.tuple,
    place: gl.tuple,
    state: gl.tuple,
    buffers: gl.tuple,
    outputs: gl.tuple,
    FORM: gl.constexpr,
) -> gl.tuple:
    """Add the group's row of the contiguous bias, if there is one."""
    width, extra = outputs[3], outputs[4]
    if len(extra) > 0:
        bias, groups = extra
        lane = gl.arange(0, COLUMNS, gl.SliceLayout(0, product_layout(COLUMNS)))
        columns = gl.multiple_of(place[3], 8) + lane
        if FORM.paired:
            columns += lane // (COLUMNS // 2) * (width // 16 * 8 - COLUMNS // 2)
        width = width // 8 * 8  # tells the compiler that pairs of columns load together
        row = gl.load(
            bias + place[0].to(gl.int64) * width + columns, (columns < width) & (place[0] < groups), 0.0
        )
        product += row.to(gl.float32)[None, :]
    return product, state


@gluon.jit
def unchanged(
    product: gl.tensor,
    last: gl.tuple,
    place: gl.tuple,
    state: gl.tuple,
    buffers: gl.tuple,
    outputs: gl.tuple,
    FORM: gl.constexpr,
) -> gl.tuple:
    """Hold the product as it is."""
    return product, state


@gluon.jit
def store_rows(
    held: gl.tuple,
    i: gl.tensor,
    place: gl.tuple,
    state: gl.tuple,
    buffers: gl.tuple,
    outputs: gl.tuple,
    FORM: gl.constexpr,
) -> gl.tuple:
    """Slice-M: store the product."""
    _, row, end, column = place
    buffer = buffers[0].index(i % 2)
    tma.store_wait(1)
    buffer.store(unpack(held[0], buffer.dtype))
    fence_async_shared()
    store_box(outputs[0], ragged_at(row, end, column + 64 * i), buffer)
    return _drop(held, 1), state


@gluon.jit
def store_matrix(
    held: gl.tuple,
    i: gl.tensor,
    place: gl.tuple,
    state: gl.tuple,
    buffers: gl.tuple,
    outputs: gl.tuple,
    FORM: gl.constexpr,
) -> gl.tuple:
    """Slice-K: store the product, transposed if `out` is, and added to what is there if the group asks."""
    group, row, _, column = place
    out, extra = outputs[0], outputs[4]
    buffer, arrived = buffers[0].index(i % 2), buffers[2]
    value, at = unpack(held[0], buffer.dtype), (group, row, column + 64 * i)
    if FORM.out_transposed:
        value, at = value.permute([1, 0]), (group, at[2], row)
    tma.store_wait(1)
    if len(extra) > 0:  # noqa: SIM102
        if gl.load(extra[0] + group):
            mbarrier.expect(arrived, 2 * 64 * 64)
            load_box(out, at, arrived, buffer)
            mbarrier.wait(arrived, i & 1)
            value = (value.to(gl.float32) + buffer.load(value.type.layout).to(gl.float32)).to(buffer.dtype)
    buffer.store(value)
    fence_async_shared()
    store_box(out, at, buffer)
    return _drop(held, 1), state


@gluon.jit
def _pre_boxes(place: gl.tuple, column: gl.tensor, width: gl.tensor, ACT: gl.constexpr) -> gl.tuple:
    """Where the pre-activations of 32 of the activation's `width` columns lie: in one box, or two."""
    _, row, end, _ = place
    end = gl.where(
        column < width, end, row
    )  # past the gate columns come the up columns, not the tensor's edge
    boxes = (ragged_at(row, end, 2 * column if ACT.interleaved else column),)
    if ACT.gated and not ACT.interleaved:
        boxes = boxes + (ragged_at(row, end, width + column),)  # noqa: RUF005
    return boxes


@gluon.jit
def _store_blocks(
    target: tma.tensor_descriptor, boxes: gl.tuple, buffers: gl.shared_memory_descriptor
) -> None:
    for j in gl.static_range(len(boxes)):
        store_box(target, boxes[j], buffers.index(j))


@gluon.jit
def up(
    held: gl.tuple,
    i: gl.tensor,
    place: gl.tuple,
    state: gl.tuple,
    buffers: gl.tuple,
    outputs: gl.tuple,
    FORM: gl.constexpr,
) -> gl.tuple:
    """Store the activation, and the pre-activations if they are kept."""
    ACT: gl.constexpr = FORM.activation
    _, row, end, column = place
    pre_buffers, act_buffer, _ = buffers
    column = (column // 2 if ACT.interleaved else column) + 32 * i
    first, second = unpack(held[0], act_buffer.dtype), unpack(held[1], act_buffer.dtype)
    tma.store_wait(0)
    if FORM.keep_pre:
        pre_buffers.index(0).store(first)
        if FORM.paired:
            pre_buffers.index(1).store(second)
    gate, linear = deinterleave(first) if ACT.interleaved else (first, second)
    act_buffer.store(activate(gate, linear, ACT).to(act_buffer.dtype))
    fence_async_shared()
    store_box(outputs[1], ragged_at(row, end, column), act_buffer)
    if FORM.keep_pre:
        width = outputs[3] // 2 if ACT.gated else outputs[3]
        _store_blocks(outputs[0], _pre_boxes(place, column, width, ACT), pre_buffers)
    return _drop(held, 2 if FORM.paired else 1), state


@gluon.jit
def _fetch_pre(
    place: gl.tuple, column: gl.tensor, buffers: gl.tuple, outputs: gl.tuple, ACT: gl.constexpr
) -> None:
    pre_buffers, _, arrived = buffers
    boxes = _pre_boxes(place, column, outputs[3], ACT)
    tma.store_wait(0)  # the last piece's gradients leave from the same buffers
    mbarrier.expect(arrived, 2 * 64 * (64 if ACT.gated else 32))
    for j in gl.static_range(len(boxes)):
        load_box(outputs[2], boxes[j], arrived, pre_buffers.index(j))


@gluon.jit
def begin_d_act(
    product: gl.tensor,
    last: gl.tuple,
    place: gl.tuple,
    state: gl.tuple,
    buffers: gl.tuple,
    outputs: gl.tuple,
    FORM: gl.constexpr,
) -> gl.tuple:
    """Store the last tile's row sums, and ask for this one's scale and first pre-activations."""
    scales, partial_sums = outputs[4]
    lane = gl.arange(0, 64, state[0].type.layout)
    column_tiles = (outputs[3] + COLUMNS - 1) // COLUMNS
    sums_at = partial_sums + (last[1] + lane).to(gl.int64) * column_tiles + last[3] // COLUMNS
    gl.store(sums_at, state[1], last[1] + lane < last[2])
    if FORM.pieces == 8 and place[1] < place[2]:
        _fetch_pre(place, place[3], buffers, outputs, gl.constexpr(FORM.activation))
    scale = gl.load(scales + place[1] + lane, place[1] + lane < place[2], 0.0).to(gl.float32)
    return product, (scale, gl.zeros_like(scale))


@gluon.jit
def _d_act(
    held: gl.tuple,
    i: gl.tensor,
    place: gl.tuple,
    state: gl.tuple,
    buffers: gl.tuple,
    outputs: gl.tuple,
    FORM: gl.constexpr,
) -> gl.tuple:
    """Store the results of `Backend.d_act`; the gradient of the scale as one partial sum a column tile."""
    ACT: gl.constexpr = FORM.activation
    _, row, end, first_column = place
    pre_buffers, act_buffer, arrived = buffers
    width, column = outputs[3], first_column + 32 * i
    scale, row_sums = state
    dtype: gl.constexpr = act_buffer.dtype
    d = unpack(held[0], dtype).to(gl.float32)

    mbarrier.wait(arrived, i & 1)
    if ACT.interleaved:
        gate, linear = deinterleave(pre_buffers.index(0).load(interleave(d, d).type.layout))
        gate, linear = gl.convert_layout(gate, d.type.layout), gl.convert_layout(linear, d.type.layout)
    else:
        gate = pre_buffers.index(0).load(d.type.layout)
        linear = pre_buffers.index(1).load(d.type.layout) if ACT.gated else gate
    d_gate, d_linear, scaled, terms = activate_backward(d, gate, linear, scale[:, None], ACT)
    row_sums += gl.sum(terms, 1)
    act_buffer.store(scaled.to(dtype))
    pre_buffers.index(0).store((interleave(d_gate, d_linear) if ACT.interleaved else d_gate).to(dtype))
    if ACT.gated and not ACT.interleaved:
        pre_buffers.index(1).store(d_linear.to(dtype))
    fence_async_shared()
    store_box(outputs[1], ragged_at(row, end, column), act_buffer)
    _store_blocks(outputs[0], _pre_boxes(place, column, width, ACT), pre_buffers)

    if FORM.pieces == 8 and i < COLUMNS // 32 - 1:
        _fetch_pre(place, column + 32, buffers, outputs, ACT)
    return _drop(held, 1), (scale, row_sums)


@gluon.jit
def d_act(
    held: gl.tuple,
    i: gl.tensor,
    place: gl.tuple,
    state: gl.tuple,
    buffers: gl.tuple,
    outputs: gl.tuple,
    FORM: gl.constexpr,
) -> gl.tuple:
    if FORM.pieces == 8:
        held, state = _d_act(held, i, place, state, buffers, outputs, FORM)
    elif i % 2 == 0:
        _fetch_pre(place, place[3] + 16 * i, buffers, outputs, gl.constexpr(FORM.activation))
    else:
        held, state = _d_act(held, i // 2, place, state, buffers, outputs, FORM)
    return held, state

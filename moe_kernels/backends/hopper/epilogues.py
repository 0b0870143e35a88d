"""The epilogues. Each is two functions that the consumers call, and both pass on `state`: two values a row.

The first sees a tile's float32 product and returns what is to be held. The second does one of `FORM.phases`
of the i-th of `FORM.pieces` parts of the work on the held tile, and returns the blocks that are left.

A `place` is a tile's (group, row, end row, column). A `sink` is the descriptors (out, act, pre), the
consumer's (buffers for out, buffer for act, barrier), the product's width, and the epilogue's own arguments.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from moe_kernels.backends.hopper.descriptors import load_box, publish, ragged_at, reclaim, store_box
from moe_kernels.backends.hopper.registers import drop, product_layout, unpack
from moe_kernels.backends.hopper.ring import COLUMNS
from moe_kernels.backends.triton.gemm.activations import activate, activate_backward
from moe_kernels.backends.triton.gemm.columns import deinterleave, interleave


@gluon.jit
def unchanged(
    product: gl.tensor, places: gl.tuple, state: gl.tuple, sink: gl.tuple, FORM: gl.constexpr
) -> gl.tuple:
    """Hold the product as it is. `places` are those of the tile before and of this one."""
    return product, state


@gluon.jit
def add_bias(
    product: gl.tensor, places: gl.tuple, state: gl.tuple, sink: gl.tuple, FORM: gl.constexpr
) -> gl.tuple:
    """Add the group's row of the contiguous bias, if there is one."""
    if len(sink[3]) > 0:
        group, _, _, column = places[1]
        bias, groups = sink[3]
        column, width = column // 8 * 8, sink[2] // 8 * 8  # tells the compiler that pairs load together
        lane = gl.arange(0, COLUMNS, gl.SliceLayout(0, product_layout(COLUMNS)))
        columns = column + lane
        if FORM.paired:
            columns += lane // (COLUMNS // 2) * (width // 2 - COLUMNS // 2)
        row = gl.load(bias + group.to(gl.int64) * width + columns, (columns < width) & (group < groups), 0.0)
        product += row.to(gl.float32)[None, :]
    return product, state


@gluon.jit
def store_rows(
    held: gl.tuple,
    i: gl.tensor,
    PHASE: gl.constexpr,
    place: gl.tuple,
    state: gl.tuple,
    sink: gl.tuple,
    FORM: gl.constexpr,
) -> gl.tuple:
    """Slice-M: store 64 columns."""
    _, row, end, column = place
    out, buffer = sink[0][0], sink[1][0].index(i % 2)
    reclaim(1)
    buffer.store(unpack(held[0], buffer.dtype))
    publish()
    store_box(out, ragged_at(row, end, column + 64 * i), buffer)
    return drop(held, 1), state


@gluon.jit
def store_matrix(
    held: gl.tuple,
    i: gl.tensor,
    PHASE: gl.constexpr,
    place: gl.tuple,
    state: gl.tuple,
    sink: gl.tuple,
    FORM: gl.constexpr,
) -> gl.tuple:
    """Slice-K: store 64 columns, transposed if `out` is, and added to what is there if the group asks."""
    group, row, _, column = place
    out, buffer, arrived, adding = sink[0][0], sink[1][0].index(i % 2), sink[1][2], sink[3]
    value, at = unpack(held[0], buffer.dtype), (group, row, column + 64 * i)
    if FORM.out_transposed:
        value, at = value.permute([1, 0]), (group, at[2], row)
    reclaim(1)
    if len(adding) > 0 and gl.load(adding[0] + group):
        mbarrier.expect(arrived, 2 * 64 * 64)
        load_box(out, at, arrived, buffer)
        mbarrier.wait(arrived, i & 1)
        value = (value.to(gl.float32) + buffer.load(value.type.layout).to(gl.float32)).to(buffer.dtype)
    buffer.store(value)
    publish()
    store_box(out, at, buffer)
    return drop(held, 1), state


@gluon.jit
def _pre_boxes(place: gl.tuple, column: gl.tensor, width: gl.tensor, ACT: gl.constexpr) -> gl.tuple:
    """Where the pre-activations of 32 of the activation's `width` columns lie: in one box, or two."""
    _, row, end, _ = place
    end = gl.where(column < width, end, row)  # past the gate columns come the up columns, not an edge
    first = ragged_at(row, end, 2 * column if ACT.interleaved else column)
    return (first, ragged_at(row, end, width + column)) if ACT.gated and not ACT.interleaved else (first,)


@gluon.jit
def _store_both(place: gl.tuple, column: gl.tensor, pre_boxes: gl.tuple, sink: gl.tuple) -> None:
    """Store what the buffers hold of 32 columns: the activation, and pre-activations or their gradients."""
    publish()
    store_box(sink[0][1], ragged_at(place[1], place[2], column), sink[1][1])
    for j in gl.static_range(len(pre_boxes)):
        store_box(sink[0][0], pre_boxes[j], sink[1][0].index(j))


@gluon.jit
def up(
    held: gl.tuple,
    i: gl.tensor,
    PHASE: gl.constexpr,
    place: gl.tuple,
    state: gl.tuple,
    sink: gl.tuple,
    FORM: gl.constexpr,
) -> gl.tuple:
    """Store 32 columns of the activation, and their pre-activations if they are kept."""
    ACT: gl.constexpr = FORM.activation
    pre_buffers, act_buffer, _ = sink[1]
    column = (place[3] // 2 if ACT.interleaved else place[3]) + 32 * i
    first, second = unpack(held[0], act_buffer.dtype), unpack(held[1], act_buffer.dtype)
    reclaim(0)
    if FORM.keep_pre:
        pre_buffers.index(0).store(first)
        if FORM.paired:
            pre_buffers.index(1).store(second)
    gate, linear = deinterleave(first) if ACT.interleaved else (first, second)
    act_buffer.store(activate(gate, linear, ACT).to(act_buffer.dtype))
    width = sink[2] // 2 if ACT.gated else sink[2]
    _store_both(place, column, _pre_boxes(place, column, width, ACT) if FORM.keep_pre else (), sink)
    return drop(held, 2 if FORM.paired else 1), state


@gluon.jit
def begin_d_act(
    product: gl.tensor, places: gl.tuple, state: gl.tuple, sink: gl.tuple, FORM: gl.constexpr
) -> gl.tuple:
    """`state` is the scale and the sums for its gradient. Store the last tile's, and begin this one's."""
    last, place = places
    scales, partial_sums = sink[3]
    lane, column_tiles = gl.arange(0, 64, state[0].type.layout), (sink[2] + COLUMNS - 1) // COLUMNS
    sums_at = partial_sums + (last[1] + lane).to(gl.int64) * column_tiles + last[3] // COLUMNS
    gl.store(sums_at, state[1], last[1] + lane < last[2])
    scale = gl.load(scales + place[1] + lane, place[1] + lane < place[2], 0.0).to(gl.float32)
    return product, (scale, gl.zeros_like(scale))


@gluon.jit
def _half(buffer: gl.shared_memory_descriptor, SIDE: gl.constexpr) -> gl.shared_memory_descriptor:
    WIDTH: gl.constexpr = buffer.shape[1] // 2
    return buffer.slice(SIDE * WIDTH, WIDTH, dim=1)


@gluon.jit
def _through_activation(
    d: gl.tensor, state: gl.tuple, buffers: gl.tuple, SIDE: gl.constexpr, ACT: gl.constexpr
) -> gl.tuple:
    """In half of each buffer, replace pre-activations by their gradients, and write the scaled activation."""
    first = _half(buffers[0].index(0), SIDE)
    if ACT.interleaved:
        gate, linear = deinterleave(first.load(interleave(d, d).type.layout))
        gate, linear = gl.convert_layout(gate, d.type.layout), gl.convert_layout(linear, d.type.layout)
    else:
        second = _half(buffers[0].index(1), SIDE)
        gate = first.load(d.type.layout)
        linear = second.load(d.type.layout) if ACT.gated else gate
    d_gate, d_linear, scaled, terms = activate_backward(
        d.to(gl.float32), gate, linear, state[0][:, None], ACT
    )
    _half(buffers[1], SIDE).store(scaled.to(d.dtype))
    if ACT.interleaved:
        first.store(interleave(d_gate, d_linear).to(d.dtype))
    else:
        first.store(d_gate.to(d.dtype))
        if ACT.gated:
            second.store(d_linear.to(d.dtype))
    return state[0], state[1] + gl.sum(terms, 1)


@gluon.jit
def d_act(
    held: gl.tuple,
    i: gl.tensor,
    PHASE: gl.constexpr,
    place: gl.tuple,
    state: gl.tuple,
    sink: gl.tuple,
    FORM: gl.constexpr,
) -> gl.tuple:
    """Fetch the pre-activations of 32 columns, then work on 16 a phase: more would stall the tensor cores."""
    ACT: gl.constexpr = FORM.activation
    pre_buffers, _, arrived = sink[1]
    column = place[3] + 32 * i
    if PHASE == 0:
        boxes = _pre_boxes(place, column, sink[2], ACT)
        reclaim(0)  # the last gradients leave from the same buffers
        mbarrier.expect(arrived, 2 * 64 * (64 if ACT.gated else 32))
        for j in gl.static_range(len(boxes)):
            load_box(sink[0][2], boxes[j], arrived, pre_buffers.index(j))
    elif PHASE == 1:
        mbarrier.wait(arrived, i & 1)
        state = _through_activation(unpack(held[0], pre_buffers.dtype), state, sink[1], 0, ACT)
    else:
        state = _through_activation(unpack(held[1], pre_buffers.dtype), state, sink[1], 1, ACT)
        _store_both(place, column, _pre_boxes(place, column, sink[2], ACT), sink)
        held = drop(held, 2)
    return held, state

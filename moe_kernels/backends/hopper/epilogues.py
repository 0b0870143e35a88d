"""The epilogues. Each is two functions that the consumers call.

`begin_*` sees a tile's float32 accumulator, and returns what is to be held. The other does one of
`CONFIG.subtile_steps` of the i-th of `CONFIG.subtiles` of the held tile, and returns the blocks left.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from moe_kernels.backends.hopper.accumulator import acc_layout, drop, unpack
from moe_kernels.backends.hopper.config import BLOCK_N, CONSUMER_M, Problem, Tile
from moe_kernels.backends.hopper.pipeline import swizzled
from moe_kernels.backends.hopper.tma import add_box, load_box, publish, ragged_at, reclaim, store_box
from moe_kernels.backends.triton.gemm.activations import activate, activate_backward
from moe_kernels.backends.triton.gemm.columns import deinterleave, interleave

ACT_N = gl.constexpr(32)  # columns of the activation in a subtile


class EpilogueArguments(NamedTuple):
    """The contiguous tensors and the number that some epilogues take."""

    bias: gl.tensor = None  # [G, N]
    factor: gl.tensor = None
    row_weights: gl.tensor = None  # [R]
    partial_sums: gl.tensor = None  # [R, column tiles]: of the gradient of `row_weights`


class Epilogue(NamedTuple):
    """What one consumer's epilogue works with."""

    out: tma.tensor_descriptor  # with an activation: the pre-activations, or their gradients
    act: tma.tensor_descriptor
    pre: tma.tensor_descriptor  # the pre-activations that d act loads
    out_buffers: gl.shared_memory_descriptor
    act_buffer: gl.shared_memory_descriptor
    loaded: gl.shared_memory_descriptor  # the barrier of the loads from `pre`
    problem: Problem
    arguments: EpilogueArguments


class RowState(NamedTuple):
    """What d act carries from subtile to subtile: each row's weight, and that weight's gradient so far."""

    weights: gl.tensor
    d_weights: gl.tensor


@gluon.jit
def make_buffers(out: tma.tensor_descriptor, CONFIG: gl.constexpr) -> gl.tuple:
    """A consumer's `out_buffers` and `act_buffer`. Beside the pipeline there is room for 16 KiB."""
    ROWS: gl.constexpr = out.block_shape[len(out.block_shape) - 2]
    COLUMNS: gl.constexpr = out.block_shape[len(out.block_shape) - 1]
    COUNT: gl.constexpr = 2 if CONFIG.activation is None else 2 * ACT_N // COLUMNS
    buffers = gl.allocate_shared_memory(out.dtype, [COUNT, ROWS, COLUMNS], swizzled(COLUMNS, out.dtype))
    if CONFIG.activation is None:
        act = buffers.index(0)  # unused
    else:
        act = gl.allocate_shared_memory(out.dtype, [ROWS, ACT_N], swizzled(ACT_N, out.dtype))
    return buffers, act


@gluon.jit
def begin_affine(
    epilogue: Epilogue, tile: Tile, before: Tile, acc: gl.tensor, state: RowState, CONFIG: gl.constexpr
) -> gl.tuple:
    """Multiply by the factor and add the group's bias, where they are given."""
    if epilogue.arguments.factor is not None:
        acc *= epilogue.arguments.factor
    if epilogue.arguments.bias is not None:
        column, N = tile.column // 8 * 8, epilogue.problem.N // 8 * 8  # tells the compiler that pairs align
        lane = gl.arange(0, BLOCK_N, gl.SliceLayout(0, acc_layout(BLOCK_N)))
        columns = column + lane
        if CONFIG.paired:
            columns += lane // (BLOCK_N // 2) * (N // 2 - BLOCK_N // 2)
        inside = (columns < N) & (tile.group < epilogue.problem.groups)
        bias = gl.load(epilogue.arguments.bias + tile.group.to(gl.int64) * N + columns, inside, 0.0)
        acc += bias.to(gl.float32)[None, :]
    return acc, state


@gluon.jit
def store(
    epilogue: Epilogue,
    tile: Tile,
    held: gl.tuple,
    state: RowState,
    i: gl.tensor,
    STEP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Store one block: in slice-M to its rows, and in slice-K to its group's matrix, or added to that."""
    buffer, column = epilogue.out_buffers.index(i % 2), tile.column + CONFIG.held_n * i
    value = unpack(held, 0, buffer.dtype)
    if not CONFIG.a_transposed:
        at = ragged_at(tile.row, tile.end, column)
    elif CONFIG.out_transposed:
        value, at = value.permute([1, 0]), (tile.group, column, tile.row)
    else:
        at = (tile.group, tile.row, column)
    reclaim(1)
    buffer.store(value)
    publish()
    if epilogue.problem.add is not None and gl.load(epilogue.problem.add + tile.group):
        add_box(epilogue.out, at, buffer)
    else:
        store_box(epilogue.out, at, buffer)
    return drop(held, 1), state


@gluon.jit
def _pre_boxes(tile: Tile, column: gl.tensor, width: gl.tensor, ACT: gl.constexpr) -> gl.tuple:
    """Where the pre-activations of a subtile of the activation's `width` columns lie: in one box, or two."""
    end = gl.where(column < width, tile.end, tile.row)  # past the gate columns come the up columns, no edge
    first = ragged_at(tile.row, end, 2 * column if ACT.interleaved else column)
    return (
        (first, ragged_at(tile.row, end, width + column)) if ACT.gated and not ACT.interleaved else (first,)
    )


@gluon.jit
def _store_both(epilogue: Epilogue, tile: Tile, column: gl.tensor, pre_boxes: gl.tuple) -> None:
    """Store what the buffers hold: the activation, and pre-activations or their gradients."""
    publish()
    store_box(epilogue.act, ragged_at(tile.row, tile.end, column), epilogue.act_buffer)
    for j in gl.static_range(len(pre_boxes)):
        store_box(epilogue.out, pre_boxes[j], epilogue.out_buffers.index(j))


@gluon.jit
def up(
    epilogue: Epilogue,
    tile: Tile,
    held: gl.tuple,
    state: RowState,
    i: gl.tensor,
    STEP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Store a subtile of the activation, and its pre-activations if they are kept."""
    ACT: gl.constexpr = CONFIG.activation
    dtype: gl.constexpr = epilogue.act.dtype
    column = (tile.column // 2 if ACT.interleaved else tile.column) + ACT_N * i
    first, second = unpack(held, 0, dtype), unpack(held, 1, dtype)
    reclaim(0)
    if CONFIG.keep_pre:
        epilogue.out_buffers.index(0).store(first)
        if CONFIG.paired:
            epilogue.out_buffers.index(1).store(second)
    gate, linear = deinterleave(first) if ACT.interleaved else (first, second)
    epilogue.act_buffer.store(activate(gate, linear, ACT).to(dtype))
    width = epilogue.problem.N // 2 if ACT.gated else epilogue.problem.N
    _store_both(epilogue, tile, column, _pre_boxes(tile, column, width, ACT) if CONFIG.keep_pre else ())
    return drop(held, 2 if CONFIG.paired else 1), state


@gluon.jit
def begin_d_act(
    epilogue: Epilogue, tile: Tile, before: Tile, acc: gl.tensor, state: RowState, CONFIG: gl.constexpr
) -> gl.tuple:
    """Store the partial sums of the tile before, and load this one's row weights."""
    lane = gl.arange(0, CONSUMER_M, state.weights.type.layout)
    column_tiles = (epilogue.problem.N + BLOCK_N - 1) // BLOCK_N
    sums = epilogue.arguments.partial_sums + (before.row + lane).to(gl.int64) * column_tiles
    gl.store(sums + before.column // BLOCK_N, state.d_weights, before.row + lane < before.end)
    weights = gl.load(epilogue.arguments.row_weights + tile.row + lane, tile.row + lane < tile.end, 0.0)
    return acc, RowState(weights.to(gl.float32), gl.zeros_like(state.d_weights))


@gluon.jit
def _half(buffer: gl.shared_memory_descriptor, SIDE: gl.constexpr) -> gl.shared_memory_descriptor:
    COLUMNS: gl.constexpr = buffer.shape[1] // 2
    return buffer.slice(SIDE * COLUMNS, COLUMNS, dim=1)


@gluon.jit
def _through_activation(
    epilogue: Epilogue, held: gl.tuple, state: RowState, SIDE: gl.constexpr, ACT: gl.constexpr
) -> RowState:
    """In half of each buffer: replace pre-activations by gradients, and write the weighted activation."""
    d, first = unpack(held, SIDE, epilogue.act.dtype), _half(epilogue.out_buffers.index(0), SIDE)
    if ACT.interleaved:
        gate, linear = deinterleave(first.load(interleave(d, d).type.layout))
        gate, linear = gl.convert_layout(gate, d.type.layout), gl.convert_layout(linear, d.type.layout)
    else:
        second = _half(epilogue.out_buffers.index(1), SIDE)
        gate = first.load(d.type.layout)
        linear = second.load(d.type.layout) if ACT.gated else gate
    d_gate, d_linear, weighted, terms = activate_backward(
        d.to(gl.float32), gate, linear, state.weights[:, None], ACT
    )
    _half(epilogue.act_buffer, SIDE).store(weighted.to(d.dtype))
    if ACT.interleaved:
        first.store(interleave(d_gate, d_linear).to(d.dtype))
    else:
        first.store(d_gate.to(d.dtype))
        if ACT.gated:
            second.store(d_linear.to(d.dtype))
    return RowState(state.weights, state.d_weights + gl.sum(terms, 1))


@gluon.jit
def d_act(
    epilogue: Epilogue,
    tile: Tile,
    held: gl.tuple,
    state: RowState,
    i: gl.tensor,
    STEP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Load a subtile's pre-activations, then work on half of it a step: more would stall the tensor cores."""
    ACT: gl.constexpr = CONFIG.activation
    column = tile.column + ACT_N * i
    if STEP == 0:
        boxes = _pre_boxes(tile, column, epilogue.problem.N, ACT)
        reclaim(0)  # the last gradients leave from the same buffers
        mbarrier.expect(epilogue.loaded, 2 * CONSUMER_M * ACT_N * (2 if ACT.gated else 1))
        for j in gl.static_range(len(boxes)):
            load_box(epilogue.pre, boxes[j], epilogue.loaded, epilogue.out_buffers.index(j))
    elif STEP == 1:
        mbarrier.wait(epilogue.loaded, i & 1)
        state = _through_activation(epilogue, held, state, 0, ACT)
    else:
        state = _through_activation(epilogue, held, state, 1, ACT)
        _store_both(epilogue, tile, column, _pre_boxes(tile, column, epilogue.problem.N, ACT))
        held = drop(held, 2)
    return held, state

"""What a program's producer and two consumers share: a pipeline of operand stages, and a queue of tiles.

A program counts its k-iterations across all of its tiles; that count, `k_iter`, picks the stage.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from moe_kernels.backends.hopper.config import BLOCK_M, BLOCK_N, STAGES, Tile
from moe_kernels.backends.hopper.dialect import barrier, reinterpret

_SLOTS = gl.constexpr(8)  # a tile takes a stage or more, so the producer is never this many tiles ahead
_WORDS = gl.constexpr(8)  # of a slot
_FIELDS = gl.constexpr(len(Tile._fields))


class Pipeline(NamedTuple):
    """The stages of both operands, and for each stage two barriers."""

    a: gl.shared_memory_descriptor
    b: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


class TileQueue(NamedTuple):
    """Slots in which the producer tells the consumers of each tile, and a barrier for each."""

    slots: gl.shared_memory_descriptor
    posted: gl.shared_memory_descriptor


@gluon.constexpr_function
def swizzled(columns: int, dtype: gl.dtype) -> gl.NVMMASharedLayout:
    """The layout in which TMA and the tensor cores both take a matrix of that width."""
    return gl.NVMMASharedLayout(min(columns * dtype.primitive_bitwidth // 8, 128), dtype.primitive_bitwidth)


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """`COUNT` barriers that each open after `ARRIVALS` arrivals."""
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def _invalidate(barriers: gl.shared_memory_descriptor) -> None:
    COUNT: gl.constexpr = barriers.shape[0]
    for i in gl.static_range(COUNT):
        mbarrier.invalidate(barriers.index(i))


@gluon.jit
def end_barriers(arrays: gl.tuple) -> None:
    """Every barrier must end here, used or not, or Triton may give its memory to a buffer.

    The hardware then writes the barrier's state over that buffer when it switches to another process.
    """
    for i in gl.static_range(len(arrays)):
        _invalidate(arrays[i])


@gluon.jit
def make_pipeline(dtype: gl.constexpr, GATHER: gl.constexpr) -> Pipeline:
    """Stages that are 128 bytes deep."""
    K: gl.constexpr = 1024 // dtype.primitive_bitwidth
    a = gl.allocate_shared_memory(dtype, [STAGES, BLOCK_M, K], swizzled(K, dtype))
    b = gl.allocate_shared_memory(dtype, [STAGES, BLOCK_N, K], swizzled(K, dtype))
    # A stage fills from TMA, and from each of the 128 threads that gather.
    return Pipeline(a, b, make_barriers(STAGES, 129 if GATHER else 1), make_barriers(STAGES, 2))


@gluon.jit
def block(
    stages: gl.shared_memory_descriptor,
    stage: gl.tensor,
    PART: gl.constexpr,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
) -> gl.shared_memory_descriptor:
    """One of the `ROWS x COLUMNS` blocks in an operand's stage. A wide one is 128-byte ones, end to end."""
    PARTS: gl.constexpr = stages.shape[1] * stages.shape[2] // (ROWS * COLUMNS)
    blocks = reinterpret(
        stages, stages.dtype, [STAGES * PARTS, ROWS, COLUMNS], swizzled(COLUMNS, stages.dtype)
    )
    return blocks.index(PARTS * stage + PART)


@gluon.jit
def stage_and_phase(k_iter: gl.tensor) -> gl.tuple:
    """The stage of a k-iteration, and the phase in which its "full" barrier opens."""
    gl.static_assert(STAGES == 4)
    return k_iter & 3, k_iter >> 2 & 1


@gluon.jit
def acquire(pipeline: Pipeline, k_iter: gl.tensor, BYTES: gl.constexpr) -> gl.tuple:
    """Producer: wait for an empty stage. Returns it, and its barrier, which now expects `BYTES` from TMA."""
    stage, phase = stage_and_phase(k_iter)
    mbarrier.wait(pipeline.empty.index(stage), phase ^ 1)
    mbarrier.expect(pipeline.full.index(stage), BYTES)
    return stage, pipeline.full.index(stage)


@gluon.jit
def release(pipeline: Pipeline, k_iter: gl.tensor, wanted: gl.tensor) -> None:
    """Consumer: hand a stage back. One thread does it, once all four warps have read the stage."""
    stage, _ = stage_and_phase(k_iter)
    barrier()
    mbarrier.arrive(pipeline.empty.index(stage), pred=wanted)


@gluon.jit
def make_queue() -> TileQueue:
    """An empty queue."""
    slots = gl.allocate_shared_memory(gl.int32, [_SLOTS, _WORDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return TileQueue(slots, make_barriers(_SLOTS, 1))


@gluon.jit
def post(queue: TileQueue, number: gl.tensor, tile: Tile) -> None:
    """Producer: announce the program's tile of that number."""
    lane = gl.arange(0, _WORDS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    words = gl.zeros_like(lane)
    for i in gl.static_range(_FIELDS):
        words = gl.where(lane == i, tile[i], words)
    queue.slots.index(number % _SLOTS).store(words)
    barrier()
    mbarrier.arrive(queue.posted.index(number % _SLOTS))


@gluon.jit
def receive(queue: TileQueue, number: gl.tensor) -> Tile:
    """Consumer: wait for the program's tile of that number."""
    mbarrier.wait(queue.posted.index(number % _SLOTS), number // _SLOTS & 1)
    whole: gl.constexpr = gl.BlockedLayout([_WORDS], [32], [4], [0])  # every thread holds every word
    words, lane = queue.slots.index(number % _SLOTS).load(whole), gl.arange(0, _WORDS, whole)
    fields = ()
    for i in gl.static_range(_FIELDS):
        fields += (gl.sum(gl.where(lane == i, words, 0), 0),)  # type: ignore
    return Tile(*fields)

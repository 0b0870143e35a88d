"""What the producer and the two consumers of a program share: a ring of operand stages, and a mailbox.

A tile is 128 x 256, and a stage holds 64 of its depth. Each consumer multiplies 64 of the tile's rows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from moe_kernels.backends.hopper.dialect import barrier, reinterpret

ROWS, COLUMNS, DEPTH, STAGES = gl.constexpr(128), gl.constexpr(256), gl.constexpr(64), gl.constexpr(4)
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=2))
_SLOTS = gl.constexpr(8)  # a tile takes a stage or more, so the producer is never this many tiles ahead
MESSAGE = gl.constexpr(5)  # numbers in a message
_WORDS = gl.constexpr(8)  # of a slot


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """`COUNT` barriers that each open after `ARRIVALS` arrivals."""
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def end_barriers(barriers: gl.shared_memory_descriptor) -> None:
    """Every barrier must end here, used or not, or Triton may give its memory to a buffer.

    The hardware then writes the barrier's state over that buffer when it switches to another process.
    """
    COUNT: gl.constexpr = barriers.shape[0]
    for i in gl.static_range(COUNT):
        mbarrier.invalidate(barriers.index(i))


@gluon.jit
def make_ring(dtype: gl.constexpr, GATHER: gl.constexpr) -> gl.tuple:
    """The stages of both operands, and barriers that say when a stage is full and when it is free."""
    a = gl.allocate_shared_memory(dtype, [STAGES, ROWS, DEPTH], SWIZZLED)
    b = gl.allocate_shared_memory(dtype, [STAGES, COLUMNS, DEPTH], SWIZZLED)
    # A stage fills from the copy engine, and from each of the 128 threads that gather.
    return a, b, make_barriers(STAGES, 129 if GATHER else 1), make_barriers(STAGES, 2)


@gluon.jit
def block(
    stages: gl.shared_memory_descriptor, i: gl.tensor, HEIGHT: gl.constexpr, WIDTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    """The i-th `HEIGHT x WIDTH` block of an operand's stages. A wide block is 64-wide blocks, end to end."""
    return reinterpret(
        stages, stages.dtype, [STAGES * stages.shape[1] * DEPTH // (HEIGHT * WIDTH), HEIGHT, WIDTH], SWIZZLED
    ).index(i)


@gluon.jit
def stage_of(turn: gl.tensor) -> gl.tuple:
    """The stage that a program's n-th step uses, and the parity of its lap round the ring."""
    gl.static_assert(STAGES == 4)
    return turn & 3, turn >> 2 & 1


@gluon.jit
def acquire(ring: gl.tuple, turn: gl.tensor, GATHER: gl.constexpr) -> gl.tuple:
    """Wait until this turn's stage is free. Returns it, and the barrier that now expects its boxes."""
    _, _, full, free = ring
    stage, lap = stage_of(turn)
    mbarrier.wait(free.index(stage), lap ^ 1)
    mbarrier.expect(full.index(stage), 2 * DEPTH * (COLUMNS if GATHER else COLUMNS + ROWS))
    return stage, full.index(stage)


@gluon.jit
def release(ring: gl.tuple, turn: gl.tensor, wanted: gl.tensor) -> None:
    """Hand that turn's stage back. One thread does it, once all of the consumer's warps have read it."""
    barrier()
    mbarrier.arrive(ring[3].index(stage_of(turn)[0]), pred=wanted)


@gluon.jit
def make_mailbox() -> gl.tuple:
    """Slots in which the producer tells the consumers of each tile, and a barrier for each."""
    slots = gl.allocate_shared_memory(gl.int32, [_SLOTS, _WORDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return slots, make_barriers(_SLOTS, 1)


@gluon.jit
def post(mailbox: gl.tuple, number: gl.tensor, message: gl.tuple) -> None:
    """Announce the program's next tile: its steps (0 for "no more"), group, row, end row and column."""
    slots, posted = mailbox
    lane = gl.arange(0, _WORDS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    words = gl.zeros_like(lane)
    for i in gl.static_range(len(message)):
        words = gl.where(lane == i, message[i], words)
    slots.index(number % _SLOTS).store(words)
    barrier()
    mbarrier.arrive(posted.index(number % _SLOTS))


@gluon.jit
def receive(mailbox: gl.tuple, number: gl.tensor) -> gl.tuple:
    """Wait for a message of `post`."""
    slots, posted = mailbox
    mbarrier.wait(posted.index(number % _SLOTS), number // _SLOTS & 1)
    whole: gl.constexpr = gl.BlockedLayout([_WORDS], [32], [4], [0])  # every thread holds every word
    words, lane = slots.index(number % _SLOTS).load(whole), gl.arange(0, _WORDS, whole)
    message = ()
    for i in gl.static_range(MESSAGE):
        message += (gl.sum(gl.where(lane == i, words, 0), 0),)  # type: ignore
    return message

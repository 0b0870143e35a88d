"""The one Gluon kernel: a persistent program on each multiprocessor, with a producer and two consumers."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from moe_kernels.backends.activation import Activation
from moe_kernels.backends.hopper.consumer import consume
from moe_kernels.backends.hopper.ring import end_barriers, make_barriers, make_mailbox, make_ring


class Form(NamedTuple):
    """What is compiled into the kernel."""

    dtype: str  # only for the key of a launch, which does not look into descriptors
    gather: bool  # the rows of `a` are gathered
    a_transposed: bool = False  # `a` lies as [depth, rows]
    b_transposed: bool = False  # `b` lies as [columns, depth]
    out_transposed: bool = False
    paired: bool = False  # a tile has 128 columns from each half of `b`
    block_columns: int = 64  # of the blocks in which a finished tile is held
    pieces: int = 4  # into which the epilogue is cut
    phases: int = 1  # of each piece
    activation: Activation | None = None
    keep_pre: bool = False


@gluon.jit
def _make_buffers(
    out: tma.tensor_descriptor, arrived: gl.shared_memory_descriptor, FORM: gl.constexpr
) -> gl.tuple:
    """A consumer's own shared memory. Beside the ring there is room for 16 KiB."""
    WIDTH: gl.constexpr = out.block_shape[len(out.block_shape) - 1]
    layout: gl.constexpr = gl.NVMMASharedLayout(2 * WIDTH, 16, rank=2)
    if FORM.activation is None:
        blocks = gl.allocate_shared_memory(out.dtype, [2, 64, WIDTH], layout)
        act = blocks.index(0)
    else:
        blocks = gl.allocate_shared_memory(out.dtype, [64 // WIDTH, 64, WIDTH], layout)
        act = gl.allocate_shared_memory(out.dtype, [64, 32], gl.NVMMASharedLayout(64, 16, rank=2))
    return blocks, act, arrived


@gluon.jit
def _call(FUNCTION: gl.constexpr, arguments: gl.tuple, FORM: gl.constexpr) -> None:
    """`warp_specialize` takes only functions that are named in the source."""
    FUNCTION(*arguments, FORM)


@gluon.jit(do_not_specialize=["tickets", "groups", "width", "third"])
def matmul_kernel(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    act: tma.tensor_descriptor,
    pre: tma.tensor_descriptor,
    gathered: gl.tuple,
    table: gl.tensor,
    tickets: gl.tensor,
    groups: gl.tensor,
    width: gl.tensor,
    third: gl.tensor,
    extra: gl.tuple,
    PRODUCE: gl.constexpr,
    BEGIN: gl.constexpr,
    PIECE: gl.constexpr,
    FORM: gl.constexpr,
) -> None:
    """`producers` and `epilogues` explain the arguments. `gathered` stands for `a` where that is gathered."""
    ring, mailbox = make_ring(b.dtype, FORM.gather), make_mailbox()
    upper_arrived, lower_arrived = make_barriers(1, 1), make_barriers(1, 1)
    upper = (out, act, pre), _make_buffers(out, upper_arrived.index(0), FORM), width, extra
    lower = (out, act, pre), _make_buffers(out, lower_arrived.index(0), FORM), width, extra
    inputs = ring, mailbox, gathered if FORM.gather else a, b, (table, tickets, groups, width, third, extra)
    fence_async_shared()
    gl.warp_specialize(
        [
            (consume, (ring, mailbox, upper, 0, BEGIN, PIECE, FORM)),
            (consume, (ring, mailbox, lower, 1, BEGIN, PIECE, FORM)),
            (_call, (PRODUCE, inputs, FORM)),
        ],
        [4, 4 if FORM.gather else 1],
        [232, 40],  # registers a thread; the first consumer gets what is left, also 232
    )
    barriers = ring[2], ring[3], mailbox[1], upper_arrived, lower_arrived
    for i in gl.static_range(len(barriers)):
        end_barriers(barriers[i])

"""Gathered rows, which the copy engine cannot bring: 128 threads copy them, 16 bytes at a time.

A `source` is `(pointer, tokens, row pitch / 8, width / 8)`. A row's `start` is its token times that pitch,
and is negative for a row of zeros.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from moe_kernels.backends.hopper.dialect import copy_async
from moe_kernels.backends.hopper.ring import DEPTH, ROWS

LEG = gl.constexpr(8)  # steps of slice-K whose tokens are read at once: one by each thread of a row
_COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_BY_STEP = gl.constexpr(gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def tile_starts(source: gl.tuple, row: gl.tensor, end: gl.tensor) -> gl.tensor:
    """The starts of the rows of a slice-M tile."""
    rows = row + gl.arange(0, ROWS, gl.SliceLayout(1, _COPY))
    return starts_of(source, gl.load(source[1] + rows, rows < end, -1))


@gluon.jit
def leg_tokens(source: gl.tuple, row: gl.tensor, end: gl.tensor) -> gl.tensor:
    """The tokens of `LEG` steps of slice-K, a step to a column."""
    rows = row + gl.arange(0, DEPTH, gl.SliceLayout(1, _BY_STEP))[:, None]
    rows += DEPTH * gl.arange(0, LEG, gl.SliceLayout(0, _BY_STEP))[None, :]
    return gl.load(source[1] + rows, rows < end, -1)


@gluon.jit
def starts_of(source: gl.tuple, tokens: gl.tensor) -> gl.tensor:
    """Token -> start."""
    return tokens * source[2]


@gluon.jit
def of_step(leg: gl.tensor, step: gl.tensor) -> gl.tensor:
    """One step's column, shuffled to every thread of its row."""
    column = gl.gather(leg, gl.full([DEPTH, 1], step, gl.int32, _BY_STEP), 1)
    return gl.convert_layout(column.reshape([DEPTH]), gl.SliceLayout(1, _COPY), assert_trivial=True)


@gluon.jit
def copy_rows(
    source: gl.tuple,
    starts: gl.tensor,
    column: gl.tensor,
    arrived: gl.shared_memory_descriptor,
    buffers: gl.tuple,
) -> None:
    """Start to copy 64 columns of the rows into each of the buffers."""
    pointer, _, _, width = source
    columns = column + gl.arange(0, 64, gl.SliceLayout(0, _COPY))
    # One instruction an address. Left to itself the compiler takes five, and the producer then sets the pace.
    operands = [starts[:, None], (pointer + columns).to(gl.int64)[None, :]]
    firsts = gl.inline_asm_elementwise("mad.wide.s32 $0, $1, 16, $2;", "=l,r,l", operands, gl.int64, True, 1)
    firsts = gl.max_contiguous(gl.multiple_of(firsts.to(pointer.dtype), [16, 16]), [1, 8])
    for i in gl.static_range(len(buffers)):
        least = gl.where(columns + 64 * i < 8 * width, 0, 2**31 - 1)  # no row has columns past the width
        copy_async(buffers[i], firsts + 64 * i, starts[:, None] >= least[None, :])
    async_copy.mbarrier_arrive(arrived, increment_count=False)

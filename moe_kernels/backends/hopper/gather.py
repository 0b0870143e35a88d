"""Gathered rows, which TMA cannot load: the producer's 128 threads copy them, 16 bytes at a time.

A row's `start` is its offset from the matrix's first in 16-byte pieces, and is negative for a row of zeros.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from moe_kernels.backends.hopper.config import BLOCK_K, BLOCK_M
from moe_kernels.backends.hopper.dialect import copy_async

CHUNK = gl.constexpr(8)  # k-iterations of slice-K whose tokens are read at once: one by each thread of a row
_COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_BY_K_ITER = gl.constexpr(gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0]))


class Gathered(NamedTuple):
    """`matrix[tokens]`. The pitch and the width of a row are in 16-byte pieces."""

    matrix: gl.tensor
    tokens: gl.tensor
    pitch: gl.tensor
    width: gl.tensor


@gluon.jit
def tile_starts(source: Gathered, row: gl.tensor, end: gl.tensor) -> gl.tensor:
    """The starts of the rows of a slice-M tile."""
    rows = row + gl.arange(0, BLOCK_M, gl.SliceLayout(1, _COPY))
    return gl.load(source.tokens + rows, rows < end, -1) * source.pitch


@gluon.jit
def chunk_tokens(source: Gathered, row: gl.tensor, end: gl.tensor) -> gl.tensor:
    """The tokens of `CHUNK` k-iterations of slice-K, each in a column."""
    rows = row + gl.arange(0, BLOCK_K, gl.SliceLayout(1, _BY_K_ITER))[:, None]
    rows += BLOCK_K * gl.arange(0, CHUNK, gl.SliceLayout(0, _BY_K_ITER))[None, :]
    return gl.load(source.tokens + rows, rows < end, -1)


@gluon.jit
def chunk_column(chunk: gl.tensor, i: gl.tensor) -> gl.tensor:
    """One k-iteration's column, shuffled to every thread of its row."""
    column = gl.gather(chunk, gl.full([BLOCK_K, 1], i, gl.int32, _BY_K_ITER), 1)
    return gl.convert_layout(column.reshape([BLOCK_K]), gl.SliceLayout(1, _COPY), assert_trivial=True)


@gluon.jit
def copy_rows(source: Gathered, starts: gl.tensor, column: gl.tensor, buffers: gl.tuple) -> None:
    """Start to copy 64 columns of the rows into each of the buffers."""
    columns = column + gl.arange(0, 64, gl.SliceLayout(0, _COPY))
    # One instruction an address. Left to itself the compiler takes five, and the producer then sets the pace.
    operands = [starts[:, None], (source.matrix + columns).to(gl.int64)[None, :]]
    firsts = gl.inline_asm_elementwise("mad.wide.s32 $0, $1, 16, $2;", "=l,r,l", operands, gl.int64, True, 1)
    firsts = gl.max_contiguous(gl.multiple_of(firsts.to(source.matrix.dtype), [16, 16]), [1, 8])
    for i in gl.static_range(len(buffers)):
        least = gl.where(columns + 64 * i < 8 * source.width, 0, 2**31 - 1)  # no row goes past the width
        copy_async(buffers[i], firsts + 64 * i, starts[:, None] >= least[None, :])


@gluon.jit
def arrive(full: gl.shared_memory_descriptor) -> None:
    """Each thread arrives at the stage's barrier when its copies have landed."""
    async_copy.mbarrier_arrive(full, increment_count=False)

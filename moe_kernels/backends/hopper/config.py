"""The tile's sizes, and the names of what the kernel's warps are handed.

A program computes `BLOCK_M x BLOCK_N` tiles of the result, `BLOCK_K` deep in each k-iteration. Each of its
two consumers takes `CONSUMER_M` of a tile's rows.
"""

from enum import IntEnum
from typing import NamedTuple

from triton.experimental.gluon import language as gl

from moe_kernels.backends.activation import Activation

BLOCK_M, BLOCK_N, BLOCK_K = gl.constexpr(128), gl.constexpr(256), gl.constexpr(64)
CONSUMER_M = gl.constexpr(64)
STAGES = gl.constexpr(4)


class GemmConfig(NamedTuple):
    """What is compiled into the kernel."""

    gather: bool  # the rows of `a` are gathered
    a_transposed: bool = False  # `a` lies as [K, M]
    b_transposed: bool = False  # `b` lies as [N, K]
    out_transposed: bool = False
    paired: bool = False  # a tile has 128 columns from each half of `b`: gate and up
    low_iters: int = 0  # k-iterations of the low-rank term, which follow the others
    low_block_k: int = 64  # their depth
    held_n: int = 64  # columns in each of the blocks in which a finished tile is held
    subtiles: int = 4  # into which the epilogue is cut
    subtile_steps: int = 1  # into which each subtile's work is cut
    eager_subtiles: int = 0  # those that are stored at once, because the registers cannot hold them all
    activation: Activation | None = None
    keep_pre: bool = False


class Schedule(IntEnum):
    """How a program gets its next tile."""

    STATIC = 0  # by a fixed stride
    EARLY = 1  # from the tile counter, within the current tile, where the full pipeline hides the wait
    # From the counter at the tile's end, so that tiles which share an operand start together and L2 merges
    # their reads. That pays for long tiles whose operands come from L2.
    LATE = 2


class Problem(NamedTuple):
    """The sizes of a grouped matmul. The table's groups cut M in slice-M, and K in slice-K."""

    table: gl.tensor  # see `gemm.scheduler.make_table`
    schedule: gl.tensor
    groups: gl.tensor
    M: gl.tensor
    N: gl.tensor
    K: gl.tensor
    add: gl.tensor  # [G] bool, or None: the groups whose result slice-K adds to


class Tile(NamedTuple):
    """A tile's coordinates in the result."""

    k_iters: gl.tensor  # without the low-rank term's; 0 says that no tile is left
    group: gl.tensor
    row: gl.tensor
    end: gl.tensor  # of the rows: the tile is clipped there
    column: gl.tensor

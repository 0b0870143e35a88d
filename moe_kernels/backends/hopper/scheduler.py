"""The dynamic tile scheduler: which tile a program takes next, and where that tile lies."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from moe_kernels.backends.hopper.config import BLOCK_K, BLOCK_M, BLOCK_N, Problem, Schedule, Tile
from moe_kernels.backends.triton.gemm.scheduler import group_rows, slice_k_tile, slice_m_tile

STATIC, LATE = gl.constexpr(int(Schedule.STATIC)), gl.constexpr(int(Schedule.LATE))


@gluon.jit
def no_tile() -> Tile:
    """What follows a program's last tile."""
    return Tile(0, 0, 0, 0, 0)


@gluon.jit
def next_index(problem: Problem, index: gl.tensor, count: gl.tensor) -> gl.tensor:
    """The index of the program's tile after this one, of `count` tiles in all."""
    if problem.schedule != STATIC:
        counter = problem.table + 1
        index = gl.atomic_add(counter, 1, sem="relaxed")
        gl.store(counter, 0, index == count - 1)  # each tile draws once, and the last resets the counter
    return index + gl.num_programs(0)


@gluon.jit
def find_slice_m(problem: Problem, index: gl.tensor, count: gl.tensor, PAIRED: gl.constexpr) -> Tile:
    """Index -> tile."""
    tile = no_tile()
    if index < count:
        group, row, end, n = slice_m_tile(problem.table, index, gl.cdiv(problem.N, BLOCK_N))
        # The rows past the last group take one k-iteration of zeros.
        k_iters = gl.where(group < problem.groups, gl.cdiv(problem.K, BLOCK_K), 1)
        tile = Tile(k_iters, group, row, end, n * (BLOCK_N // 2 if PAIRED else BLOCK_N))
    return tile


@gluon.jit
def _skip_idle(problem: Problem, index: gl.tensor, count: gl.tensor) -> gl.tensor:
    """Stride past the tiles that would only add zeros, 32 at a time: in a slice of the rows, most would."""
    lane, skipped = gl.arange(0, 32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 32
    while skipped == 32:
        indices = index + lane * gl.num_programs(0)
        group = gl.minimum(indices // (count // problem.groups), problem.groups - 1)
        start, end = group_rows(problem.table, group)
        idle = (indices < count) & (start == end) & gl.load(problem.add + group)
        skipped = gl.min(gl.where(idle, 32, lane), 0)
        index += skipped * gl.num_programs(0)
    return index


@gluon.jit
def find_slice_k(problem: Problem, index: gl.tensor, count: gl.tensor) -> gl.tuple:
    """Index -> itself or the next that has work, that tile, and the start and end of its group's rows."""
    if problem.add is not None:
        index = _skip_idle(problem, index, count)
    tile, start, end = no_tile(), 0, 0
    if index < count:
        group, m, n = slice_k_tile(index, gl.cdiv(problem.M, BLOCK_M), gl.cdiv(problem.N, BLOCK_N))
        start, end = group_rows(problem.table, group)
        k_iters = gl.maximum(gl.cdiv(end - start, BLOCK_K), 1)  # an empty group takes one of zeros
        tile = Tile(k_iters, group, m * BLOCK_M, problem.M, n * BLOCK_N)
    return index, tile, start, end

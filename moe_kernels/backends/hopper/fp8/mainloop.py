"""An FP8 consumer: the promoted main loop of one tile, with the stores of the tile before it at its start.

The tensor cores' own sum keeps about 14 bits and cuts the rest off, so a long sum of one sign comes out low.
Each short sum is therefore added to the accumulator in float32. Beside that accumulator the registers hold a
partial sum of only half a tile, so the halves take turns, and one consumer adds while the other multiplies.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from moe_kernels.backends.hopper import epilogues
from moe_kernels.backends.hopper.accumulator import acc_layout, hold
from moe_kernels.backends.hopper.config import BLOCK_N, CONSUMER_M, STAGES, Problem, Tile
from moe_kernels.backends.hopper.dialect import barrier, reinterpret
from moe_kernels.backends.hopper.epilogues import Epilogue
from moe_kernels.backends.hopper.pipeline import (
    Pipeline,
    TileQueue,
    block,
    receive,
    release,
    stage_and_phase,
    swizzled,
)
from moe_kernels.backends.hopper.scheduler import no_tile

# Not `BLOCK_K`: two values under one name would enter Triton's cache key in an order that varies by process.
FP8_BLOCK_K = gl.constexpr(128)
_HALF_N = gl.constexpr(BLOCK_N // 2)


class Scales(NamedTuple):
    """What multiplies a finished sum. Slice-K has only `b`, with one for each group."""

    a: gl.tensor  # one for each row of `a`
    b: gl.tensor  # [G, N]
    tokens: gl.tensor
    columns: gl.shared_memory_descriptor  # a consumer's copy of its tile's part of `b`


@gluon.constexpr_function
def _layout(columns: int) -> gl.NVMMADistributedLayout:
    """`acc_layout` under the name that 8-bit instructions give it."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 32])


@gluon.jit
def _operand(
    stages: gl.shared_memory_descriptor, k_iter: gl.tensor, PART: gl.constexpr, ROWS: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Some rows of a stage, as E4M3. The producer loads them as 16-bit pairs."""
    PARTS: gl.constexpr = stages.shape[1] // ROWS
    blocks = reinterpret(
        stages, gl.float8e4nv, [STAGES * PARTS, ROWS, FP8_BLOCK_K], swizzled(FP8_BLOCK_K, gl.float8e4nv)
    )
    return blocks.index(PARTS * stage_and_phase(k_iter)[0] + PART)


@gluon.jit
def _wait_until_full(pipeline: Pipeline, k_iter: gl.tensor, wanted: gl.tensor, CONFIG: gl.constexpr) -> None:
    stage, phase = stage_and_phase(k_iter)
    mbarrier.wait(pipeline.full.index(stage), phase, wanted)
    if CONFIG.gather:  # threads wrote the rows, and the tensor cores read through another proxy
        fence_async_shared()


@gluon.jit
def _start(
    pipeline: Pipeline, a: gl.tensor, k_iter: gl.tensor, PART: gl.constexpr, N: gl.constexpr
) -> gl.tensor:
    """Start a new sum over one k-iteration, for `N` of the tile's columns."""
    b, unused = _operand(pipeline.b, k_iter, PART, N), gl.zeros([CONSUMER_M, N], gl.float32, _layout(N))
    return warpgroup_mma(a, b.permute([1, 0]), unused, use_acc=False, is_async=True)


@gluon.jit
def _add(acc: gl.tensor, partial: gl.tensor) -> gl.tensor:
    """`acc + partial`, pinned in place. The compiler would start the next sum first, and spill.

    The scales wait for the tile's end: a third register operand makes the additions outlast the other
    consumer's MMA.
    """
    return gl.inline_asm_elementwise("add.f32 $0, $1, $2;", "=f,f,f", [acc, partial], gl.float32, False, 1)


@gluon.jit
def _halves(x: gl.tensor) -> gl.tuple:
    """The left and the right columns. No value leaves its register."""
    left, right = gl.split(x.reshape([CONSUMER_M, 2, _HALF_N]).permute([0, 2, 1]))
    left = gl.convert_layout(left, _layout(_HALF_N), assert_trivial=True)
    return left, gl.convert_layout(right, _layout(_HALF_N), assert_trivial=True)


@gluon.jit
def _whole(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    """The inverse of `_halves`."""
    joined = gl.join(left, right).permute([0, 2, 1]).reshape([CONSUMER_M, BLOCK_N])
    return gl.convert_layout(joined, acc_layout(BLOCK_N), assert_trivial=True)


@gluon.jit
def _promote(
    pipeline: Pipeline,
    first: gl.tensor,
    start: gl.tensor,
    stop: gl.tensor,
    HALF: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tensor:
    """`first` plus the k-iterations from `start` to `stop`. The barriers are met while a sum is in flight."""
    left, right = _halves(first + 0.0)  # a copy, or ptxas finds no room for `partial` and serialises the MMAs
    _wait_until_full(pipeline, start, start < stop, CONFIG)
    for k_iter in range(start, stop):
        a = _operand(pipeline.a, k_iter, HALF, CONSUMER_M)
        partial = _start(pipeline, a, k_iter, 0, _HALF_N)
        release(pipeline, k_iter - 1, k_iter > start)
        left = _add(left, warpgroup_mma_wait(0, deps=[partial]))
        partial = _start(pipeline, a, k_iter, 1, _HALF_N)
        _wait_until_full(pipeline, k_iter + 1, k_iter + 1 < stop, CONFIG)
        right = _add(right, warpgroup_mma_wait(0, deps=[partial]))
    release(pipeline, stop - 1, start < stop)
    return _whole(left, right)


@gluon.jit
def _receive(
    queue: TileQueue, number: gl.tensor, scales: Scales, groups: gl.tensor, HALF: gl.constexpr
) -> gl.tuple:
    """This consumer's half of a tile, and the rows of `a` that this thread has in it, or -1."""
    whole = receive(queue, number)
    tile = Tile(whole.k_iters, whole.group, whole.row + CONSUMER_M * HALF, whole.end, whole.column)
    rows = tile.row + gl.arange(0, CONSUMER_M, gl.SliceLayout(1, acc_layout(BLOCK_N)))
    live = (rows < tile.end) & (tile.group < groups)
    return tile, gl.where(live, rows, -1) if scales.tokens is None else gl.load(
        scales.tokens + rows, live, -1
    )


@gluon.jit
def _load_column_scales(scales: Scales, tile: Tile, problem: Problem) -> gl.tensor:
    """Two for each thread: all that it needs would not fit the registers through the main loop."""
    N = problem.N // 8 * 8  # tells the compiler that pairs align
    columns = tile.column // 8 * 8 + gl.arange(0, BLOCK_N, gl.BlockedLayout([2], [32], [4], [0]))
    inside = (columns < N) & (tile.group < problem.groups)
    return gl.load(scales.b + tile.group.to(gl.int64) * N + columns, inside, 0.0)


@gluon.jit
def _add_low_rank(
    pipeline: Pipeline, acc: gl.tensor, start: gl.tensor, HALF: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tensor:
    """The adapter's term, in 16 bits."""
    for k_iter in range(start, start + CONFIG.low_iters):
        stage = stage_and_phase(k_iter)[0]
        a = block(pipeline.a, stage, HALF, CONSUMER_M, CONFIG.low_block_k)
        b = block(pipeline.b, stage, 0, BLOCK_N, CONFIG.low_block_k)
        _wait_until_full(pipeline, k_iter, True, CONFIG)
        acc = warpgroup_mma(a, b.permute([1, 0]), acc)
        release(pipeline, k_iter, True)
    return acc


@gluon.jit
def _store(epilogue: Epilogue, tile: Tile, held: gl.tuple, FIRST: gl.constexpr, CONFIG: gl.constexpr) -> None:
    """Store the held blocks, which are the tile's subtiles from `FIRST` on."""
    if tile.row < tile.end:
        for i in gl.static_range(len(held)):
            epilogues.store(epilogue, tile, held[i:], (), FIRST + i, 0, CONFIG)


@gluon.jit
def consume(
    pipeline: Pipeline,
    queue: TileQueue,
    epilogue: Epilogue,
    scales: Scales,
    HALF: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Compute the upper or lower half of every tile in the queue."""
    EAGER: gl.constexpr = CONFIG.eager_subtiles
    zeros = gl.zeros([CONSUMER_M, BLOCK_N], gl.float32, acc_layout(BLOCK_N))
    held, held_tile = hold(zeros, epilogue.out.dtype, CONFIG)[EAGER:], no_tile()
    number, k_iter = 0, 0
    coming, sources = _receive(queue, 0, scales, epilogue.problem.groups, HALF)
    while coming.k_iters > 0:
        tile = Tile(*coming)
        # The first sum has no accumulator beside it yet, so it takes every column, while `held` is stored.
        _wait_until_full(pipeline, k_iter, True, CONFIG)
        first = _start(pipeline, _operand(pipeline.a, k_iter, HALF, CONSUMER_M), k_iter, 0, BLOCK_N)
        if CONFIG.a_transposed:
            scale = gl.load(scales.b + tile.group)
        else:
            scale = gl.load(scales.a + sources, sources >= 0, 0.0)[:, None]
            column_scales = _load_column_scales(scales, tile, epilogue.problem)
        _store(epilogue, held_tile, held, EAGER, CONFIG)
        first_sum = warpgroup_mma_wait(0, deps=[first])
        release(pipeline, k_iter, True)
        acc = _promote(pipeline, first_sum, k_iter + 1, k_iter + tile.k_iters, HALF, CONFIG) * scale
        k_iter += tile.k_iters
        number += 1
        coming, sources = _receive(queue, number, scales, epilogue.problem.groups, HALF)

        if not CONFIG.a_transposed:
            scales.columns.store(column_scales)
            barrier()
            acc *= scales.columns.load(gl.SliceLayout(0, acc_layout(BLOCK_N)))[None, :]
        if CONFIG.low_iters > 0:
            acc = _add_low_rank(pipeline, acc, k_iter, HALF, CONFIG)
            k_iter += CONFIG.low_iters
        blocks = hold(
            epilogues.begin_affine(epilogue, tile, held_tile, acc, (), CONFIG)[0], epilogue.out.dtype, CONFIG
        )
        if EAGER > 0:
            _store(epilogue, tile, blocks[:EAGER], 0, CONFIG)
        held, held_tile = blocks[EAGER:], tile
    _store(epilogue, held_tile, held, EAGER, CONFIG)
    tma.store_wait(0)

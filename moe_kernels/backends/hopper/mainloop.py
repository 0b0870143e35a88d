"""A consumer: the main loop of one tile, with the epilogue of the tile before it worked in by subtiles.

The finished tile waits in 64 registers a thread while the new one grows in 128, so the tensor cores go on
through an epilogue's loads, arithmetic and stores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from moe_kernels.backends.hopper.accumulator import acc_layout, hold
from moe_kernels.backends.hopper.config import BLOCK_K, BLOCK_N, CONSUMER_M, Tile
from moe_kernels.backends.hopper.epilogues import Epilogue, RowState
from moe_kernels.backends.hopper.pipeline import Pipeline, TileQueue, block, receive, release, stage_and_phase
from moe_kernels.backends.hopper.scheduler import no_tile


@gluon.jit
def _multiply(
    pipeline: Pipeline,
    acc: gl.tensor,
    first: gl.tensor,
    start: gl.tensor,
    stop: gl.tensor,
    K: gl.constexpr,
    HALF: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tensor:
    """Run k-iterations `start` to `stop`, each `K` deep; the last stays in flight. `first` began the tile."""
    for k_iter in range(start, stop):
        stage, phase = stage_and_phase(k_iter)
        if CONFIG.a_transposed:
            a = block(pipeline.a, stage, HALF, K, CONSUMER_M).permute([1, 0])
        else:
            a = block(pipeline.a, stage, HALF, CONSUMER_M, K)
        if CONFIG.b_transposed:
            b = block(pipeline.b, stage, 0, BLOCK_N, K).permute([1, 0])
        else:
            b = block(pipeline.b, stage, 0, K, BLOCK_N)
        mbarrier.wait(pipeline.full.index(stage), phase)
        if CONFIG.gather:  # threads wrote the rows, and the tensor cores read through another proxy
            fence_async_shared()
        acc = warpgroup_mma(a, b, acc, use_acc=k_iter > first, is_async=True)
        acc = warpgroup_mma_init(warpgroup_mma_wait(1, deps=[acc]))
        release(pipeline, k_iter - 1, k_iter > first)
    return acc


@gluon.jit
def consume(
    pipeline: Pipeline,
    queue: TileQueue,
    epilogue: Epilogue,
    HALF: gl.constexpr,
    BEGIN: gl.constexpr,
    SUBTILE: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Compute the upper or lower half of every tile in the queue. `epilogues` has `BEGIN` and `SUBTILE`."""
    EAGER: gl.constexpr = CONFIG.eager_subtiles
    STEPS: gl.constexpr = CONFIG.subtile_steps
    PAUSE: gl.constexpr = 1 if STEPS > 1 else 0  # the first of several steps starts a load
    result = gl.zeros([CONSUMER_M, BLOCK_N], gl.float32, acc_layout(BLOCK_N))
    held, held_tile = hold(result, epilogue.out.dtype, CONFIG)[EAGER:], no_tile()
    zeros = gl.zeros([CONSUMER_M], gl.float32, gl.SliceLayout(1, acc_layout(16)))
    state = RowState(zeros, zeros)
    number, k_iter, k_iters, coming = 0, 0, 1, receive(queue, 0)
    while k_iters > 0:  # one round more than there are tiles, for the last epilogue
        k_iters, first = coming.k_iters, k_iter
        tile = Tile(k_iters, coming.group, coming.row + CONSUMER_M * HALF, coming.end, coming.column)
        acc = warpgroup_mma_init(result)

        # The consumers take their subtiles at different times, so that one of them is always multiplying.
        gap = 64 * k_iters // (2 * (CONFIG.subtiles - EAGER) * (STEPS + PAUSE) + 1)  # 64ths of a k-iteration
        clock = 63 + gap * (1 + HALF)
        for i in range(EAGER, gl.where(held_tile.row < held_tile.end, CONFIG.subtiles, 0)):
            for step in gl.static_range(STEPS):
                until = first + (clock >> 6)
                acc = _multiply(pipeline, acc, first, k_iter, until, BLOCK_K, HALF, CONFIG)
                held, state = SUBTILE(epilogue, held_tile, held, state, i, step, CONFIG)
                k_iter, clock = until, clock + 2 * gap * (1 + PAUSE if step == 0 else 1)
        acc = _multiply(pipeline, acc, first, k_iter, first + k_iters, BLOCK_K, HALF, CONFIG)
        k_iter = first + k_iters
        if CONFIG.low_iters > 0:
            until = k_iter + gl.where(k_iters > 0, CONFIG.low_iters, 0)
            acc = _multiply(pipeline, acc, first, k_iter, until, CONFIG.low_block_k, HALF, CONFIG)
            k_iter = until

        number += 1
        if k_iters > 0:  # while the last k-iteration runs
            coming = receive(queue, number)
        result = warpgroup_mma_wait(0, deps=[acc])
        release(pipeline, k_iter - 1, k_iters > 0)
        finished, state = BEGIN(epilogue, tile, held_tile, result, state, CONFIG)
        blocks = hold(finished, epilogue.out.dtype, CONFIG)
        if EAGER > 0 and tile.row < tile.end:
            for j in gl.static_range(EAGER):
                SUBTILE(epilogue, tile, blocks[j:], state, j, 0, CONFIG)
        held, held_tile = blocks[EAGER:], tile
    tma.store_wait(0)

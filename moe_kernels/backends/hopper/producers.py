"""The producers: they pick a program's tiles, announce them to the consumers, and fill the pipeline.

Beside busy tensor cores an instruction takes about five cycles, and a k-iteration only 1,024. So a producer
does little in a k-iteration, and finds its next tile before the current one ends.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from moe_kernels.backends.hopper import gather
from moe_kernels.backends.hopper.config import BLOCK_K, BLOCK_M, BLOCK_N, CONSUMER_M, Problem, Tile
from moe_kernels.backends.hopper.gather import CHUNK, Gathered
from moe_kernels.backends.hopper.pipeline import Pipeline, TileQueue, acquire, block, post
from moe_kernels.backends.hopper.scheduler import LATE, find_slice_k, find_slice_m, next_index
from moe_kernels.backends.hopper.tma import load_box, ragged_at


class Operands(NamedTuple):
    """What a producer loads: `a @ b + low_a @ low_b`."""

    a: tma.tensor_descriptor | Gathered
    b: tma.tensor_descriptor
    low_a: tma.tensor_descriptor
    low_b: tma.tensor_descriptor


@gluon.jit
def _load_weight(
    b: tma.tensor_descriptor,
    tile: Tile,
    k: gl.tensor,
    N: gl.tensor,
    pipeline: Pipeline,
    stage: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    """Load the tile's columns of its group's matrix, from row `k` on."""
    for part in gl.static_range(2 if CONFIG.paired else 1):
        column = tile.column + part * (N // 2)
        at = (tile.group, column, k) if CONFIG.b_transposed else (tile.group, k, column)
        buffer = block(pipeline.b, stage, part, b.block_shape[1], b.block_shape[2])
        load_box(b, at, pipeline.full.index(stage), buffer)


@gluon.jit
def slice_m(
    pipeline: Pipeline, queue: TileQueue, problem: Problem, operands: Operands, CONFIG: gl.constexpr
) -> None:
    """Rows of `a` times a matrix of the stack `b`, and then the low-rank term in the same way."""
    BYTES: gl.constexpr = 2 * BLOCK_K * (BLOCK_N if CONFIG.gather else BLOCK_N + BLOCK_M)
    LOW_K: gl.constexpr = CONFIG.low_block_k
    count = gl.load(problem.table) * gl.cdiv(problem.N, BLOCK_N)
    index, number, k_iter = gl.program_id(0), 0, 0
    coming = find_slice_m(problem, index, count, CONFIG.paired)
    post(queue, number, coming)
    while coming.k_iters > 0:
        tile = Tile(*coming)
        end = gl.where(tile.group < problem.groups, tile.end, tile.row)
        if CONFIG.gather:
            starts = gather.tile_starts(operands.a, tile.row, end)
        draw_at = gl.where(problem.schedule == LATE, tile.k_iters - 1, tile.k_iters // 2)
        number += 1
        for i in range(tile.k_iters):
            stage, full = acquire(pipeline, k_iter, BYTES)
            _load_weight(operands.b, tile, i * BLOCK_K, problem.N, pipeline, stage, CONFIG)
            if CONFIG.gather:
                gather.copy_rows(operands.a, starts, i * BLOCK_K, (pipeline.a.index(stage),))
                gather.arrive(full)
            else:
                load_box(operands.a, ragged_at(tile.row, end, i * BLOCK_K), full, pipeline.a.index(stage))
            if i == draw_at:
                index = next_index(problem, index, count)
            if i == (draw_at + tile.k_iters) // 2:
                coming = find_slice_m(problem, index, count, CONFIG.paired)
                post(queue, number, coming)
            k_iter += 1
        if CONFIG.low_iters > 0:
            for i in range(CONFIG.low_iters):
                stage, full = acquire(pipeline, k_iter, 2 * LOW_K * (BLOCK_N + BLOCK_M))
                _load_weight(operands.low_b, tile, i * LOW_K, problem.N, pipeline, stage, CONFIG)
                buffer = block(pipeline.a, stage, 0, BLOCK_M, LOW_K)
                load_box(operands.low_a, ragged_at(tile.row, end, i * LOW_K), full, buffer)
                if CONFIG.gather:  # nothing is gathered, but the barrier counts on every thread
                    gather.arrive(full)
                k_iter += 1


@gluon.jit
def slice_k(
    pipeline: Pipeline, queue: TileQueue, problem: Problem, operands: Operands, CONFIG: gl.constexpr
) -> None:
    """A group's rows of `a`, transposed, times its rows of `b`. Tokens are read one chunk ahead."""
    BYTES: gl.constexpr = 2 * BLOCK_K * (BLOCK_N if CONFIG.gather else BLOCK_N + BLOCK_M)
    count = problem.groups * gl.cdiv(problem.M, BLOCK_M) * gl.cdiv(problem.N, BLOCK_N)
    number, k_iter, late = 0, 0, problem.schedule == LATE
    index, coming, next_row, next_end = find_slice_k(problem, gl.program_id(0), count)
    post(queue, number, coming)
    tokens = gather.chunk_tokens(operands.a, next_row, next_end) if CONFIG.gather else 0
    while coming.k_iters > 0:
        tile, start, end = Tile(*coming), next_row, next_end
        chunks = gl.cdiv(tile.k_iters, CHUNK) + late  # a late draw gets an empty chunk of its own
        draw_at = gl.where(late, chunks - 1, gl.maximum(chunks - 2, 0))
        number += 1
        for chunk in range(chunks):
            first = start + chunk * CHUNK * BLOCK_K
            next_row = start + (chunk + 1) * CHUNK * BLOCK_K
            if chunk == draw_at:
                index = next_index(problem, index, count)
            if chunk == chunks - 1:
                index, coming, next_row, next_end = find_slice_k(problem, index, count)
                post(queue, number, coming)
            if CONFIG.gather:
                chunk_starts = tokens * operands.a.pitch
                tokens = gather.chunk_tokens(operands.a, next_row, next_end)
            for i in range(gl.minimum(tile.k_iters - chunk * CHUNK, CHUNK)):
                if CONFIG.gather:
                    starts = gather.chunk_column(chunk_starts, i)
                stage, full = acquire(pipeline, k_iter, BYTES)
                row = first + i * BLOCK_K
                load_box(operands.b, ragged_at(row, end, tile.column), full, pipeline.b.index(stage))
                if CONFIG.gather:
                    upper = block(pipeline.a, stage, 0, BLOCK_K, CONSUMER_M)
                    lower = block(pipeline.a, stage, 1, BLOCK_K, CONSUMER_M)
                    gather.copy_rows(operands.a, starts, tile.row, (upper, lower))
                    gather.arrive(full)
                else:
                    load_box(operands.a, ragged_at(row, end, tile.row), full, pipeline.a.index(stage))
                k_iter += 1

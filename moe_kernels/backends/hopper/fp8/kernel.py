"""The FP8 kernel. A stage is 128 bytes deep in either precision, so slice-M keeps the 16-bit producer."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from moe_kernels.backends.hopper import producers
from moe_kernels.backends.hopper.config import BLOCK_M, BLOCK_N, Problem, Tile
from moe_kernels.backends.hopper.epilogues import Epilogue, EpilogueArguments, make_buffers
from moe_kernels.backends.hopper.fp8.mainloop import FP8_BLOCK_K, Scales, consume
from moe_kernels.backends.hopper.gather import Gathered
from moe_kernels.backends.hopper.pipeline import (
    Pipeline,
    TileQueue,
    acquire,
    end_barriers,
    make_pipeline,
    make_queue,
    post,
)
from moe_kernels.backends.hopper.producers import Operands
from moe_kernels.backends.hopper.scheduler import LATE, find_slice_k, next_index
from moe_kernels.backends.hopper.tma import load_box
from moe_kernels.backends.triton.fp8.transpose import block_of


@gluon.jit
def _find_blocks(problem: Problem, index: gl.tensor, count: gl.tensor) -> gl.tuple:
    """Index -> itself or the next that has work, that tile, and its group's first block."""
    index, tile, start, end = find_slice_k(problem, index, count)
    k_iters = gl.where(tile.k_iters > 0, gl.maximum(gl.cdiv(end - start, FP8_BLOCK_K), 1), 0)
    first = gl.where(start < end, block_of(tile.group, start), -1)  # an empty group loads zeros from outside
    return index, Tile(k_iters, tile.group, tile.row, tile.end, tile.column), first


@gluon.jit
def _produce(
    pipeline: Pipeline, queue: TileQueue, problem: Problem, operands: Operands, CONFIG: gl.constexpr
) -> None:
    """Slice-K's operands come in the blocks of `fp8.transpose`, one to a k-iteration."""
    if CONFIG.a_transposed:
        count = problem.groups * gl.cdiv(problem.M, BLOCK_M) * gl.cdiv(problem.N, BLOCK_N)
        number, k_iter = 0, 0
        index, coming, next_first = _find_blocks(problem, gl.program_id(0), count)
        post(queue, number, coming)
        while coming.k_iters > 0:
            tile, first = Tile(*coming), next_first
            draw_at = gl.where(problem.schedule == LATE, tile.k_iters - 1, tile.k_iters // 2)
            number += 1
            for i in range(tile.k_iters):
                stage, full = acquire(pipeline, k_iter, FP8_BLOCK_K * (BLOCK_M + BLOCK_N))
                load_box(operands.b, (first + i, tile.column, 0), full, pipeline.b.index(stage))
                load_box(operands.a, (first + i, tile.row, 0), full, pipeline.a.index(stage))
                if i == draw_at:
                    index = next_index(problem, index, count)
                if i == (draw_at + tile.k_iters) // 2:
                    index, coming, next_first = _find_blocks(problem, index, count)
                    post(queue, number, coming)
                k_iter += 1
    else:
        producers.slice_m(pipeline, queue, problem, operands, CONFIG)


@gluon.jit
def _column_buffer() -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.float32, [BLOCK_N], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit(
    do_not_specialize=["schedule", "groups", "M", "N", "K"],
    do_not_specialize_on_alignment=["add", "a_scales"],
)
def fp8_kernel(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    low_a: tma.tensor_descriptor,
    low_b: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    gathered: Gathered,
    table: gl.tensor,
    schedule: gl.tensor,
    groups: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    add: gl.tensor,
    a_scales: gl.tensor,
    b_scales: gl.tensor,
    bias: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    """As `matmul_kernel`. `a`, `b` and `K` count pairs of bytes."""
    problem, arguments = (
        Problem(table, schedule, groups, M, N, K, add),
        EpilogueArguments(bias, None, None, None),
    )
    operands = Operands(gathered if CONFIG.gather else a, b, low_a, low_b)
    pipeline, queue = make_pipeline(b.dtype, CONFIG.gather), make_queue()
    upper = Epilogue(out, None, None, *make_buffers(out, CONFIG), None, problem, arguments)
    lower = Epilogue(out, None, None, *make_buffers(out, CONFIG), None, problem, arguments)
    upper_scales = Scales(a_scales, b_scales, gathered.tokens if CONFIG.gather else None, _column_buffer())
    lower_scales = Scales(a_scales, b_scales, gathered.tokens if CONFIG.gather else None, _column_buffer())
    fence_async_shared()
    gl.warp_specialize(
        [
            (consume, (pipeline, queue, upper, upper_scales, 0, CONFIG)),
            (consume, (pipeline, queue, lower, lower_scales, 1, CONFIG)),
            (_produce, (pipeline, queue, problem, operands, CONFIG)),
        ],
        [4, 4 if CONFIG.gather else 1],  # warps
        [232, 40],  # registers a thread; the first consumer gets what is left, also 232
    )
    end_barriers((pipeline.full, pipeline.empty, queue.posted))

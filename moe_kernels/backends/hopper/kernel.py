"""The one Gluon kernel: a persistent program on each multiprocessor, with a producer and two consumers.

The producer (`producers`) finds each tile (`scheduler`) and loads its operands into the `pipeline`. The
consumers (`mainloop`) multiply them, and hand each finished tile to one of the `epilogues`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from moe_kernels.backends.hopper.config import Problem
from moe_kernels.backends.hopper.epilogues import Epilogue, EpilogueArguments, make_buffers
from moe_kernels.backends.hopper.gather import Gathered
from moe_kernels.backends.hopper.mainloop import consume
from moe_kernels.backends.hopper.pipeline import end_barriers, make_barriers, make_pipeline, make_queue
from moe_kernels.backends.hopper.producers import Operands


@gluon.jit
def _call(FUNCTION: gl.constexpr, arguments: gl.tuple, CONFIG: gl.constexpr) -> None:
    """`warp_specialize` takes only functions that are named in the source."""
    FUNCTION(*arguments, CONFIG)


@gluon.jit(do_not_specialize=["schedule", "groups", "M", "N", "K"], do_not_specialize_on_alignment=["add"])
def matmul_kernel(
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    low_a: tma.tensor_descriptor,
    low_b: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    act: tma.tensor_descriptor,
    pre: tma.tensor_descriptor,
    gathered: Gathered,
    table: gl.tensor,
    schedule: gl.tensor,
    groups: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    add: gl.tensor,
    arguments: EpilogueArguments,
    PRODUCE: gl.constexpr,
    BEGIN: gl.constexpr,
    SUBTILE: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """What is unused is None. Triton takes no descriptor in a tuple, and specialises every number in one."""
    problem = Problem(table, schedule, groups, M, N, K, add)
    operands = Operands(gathered if CONFIG.gather else a, b, low_a, low_b)
    pipeline, queue = make_pipeline(b.dtype, CONFIG.gather), make_queue()
    upper_loaded, lower_loaded = make_barriers(1, 1), make_barriers(1, 1)
    upper = Epilogue(out, act, pre, *make_buffers(out, CONFIG), upper_loaded.index(0), problem, arguments)
    lower = Epilogue(out, act, pre, *make_buffers(out, CONFIG), lower_loaded.index(0), problem, arguments)
    fence_async_shared()
    gl.warp_specialize(
        [
            (consume, (pipeline, queue, upper, 0, BEGIN, SUBTILE, CONFIG)),
            (consume, (pipeline, queue, lower, 1, BEGIN, SUBTILE, CONFIG)),
            (_call, (PRODUCE, (pipeline, queue, problem, operands), CONFIG)),
        ],
        [4, 4 if CONFIG.gather else 1],  # warps
        [232, 40],  # registers a thread; the first consumer gets what is left, also 232
    )
    end_barriers((pipeline.full, pipeline.empty, queue.posted, upper_loaded, lower_loaded))

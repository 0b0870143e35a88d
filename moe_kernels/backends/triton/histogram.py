"""A histogram by atomics in shared memory. Before 3.8, Triton's own takes time in proportion to its bins."""

import triton
import triton.language as tl

from moe_kernels.backends.triton.launch import INTERPRETED

_BUILT_IN = tl.constexpr(INTERPRETED or not triton.__version__.startswith(("3.6.", "3.7.")))


@triton.jit
def _at_each(CODE: tl.constexpr, addresses: tl.tensor) -> tl.tensor:
    """One step of the whole program, in which each address is `$1`."""
    tl.debug_barrier()
    return tl.inline_asm_elementwise(CODE, "=r,r", [addresses], tl.int32, False, 1)


@triton.jit
def histogram(digits: tl.tensor, BINS: tl.constexpr) -> tl.tensor:
    """How often each of up to 1,024 digits occurs. A negative one is left out."""
    if _BUILT_IN:
        counts = tl.histogram(tl.maximum(digits, 0), BINS, digits >= 0)
    else:
        # With fewer than four a thread, two threads could hold the same digit and count it twice.
        tl.static_assert(BINS <= 1024 and digits.numel >= 4 * 32 * tl.extra.cuda.num_warps())
        code: tl.constexpr = "{ .shared .align 4 .b32 counts[1024]; mov.u32 $0, counts; }"
        start = tl.inline_asm_elementwise(code, "=r", [], tl.int32, False, 1)
        bins = start + 4 * tl.arange(0, BINS)
        _at_each("mov.u32 $0, 0; st.shared.b32 [$1], 0;", bins)
        code_to_add: tl.constexpr = (
            "{ .reg .pred p; mov.u32 $0, 0; setp.ge.s32 p, $1, 0; @p red.shared.add.u32 [$1], 1; }"
        )
        _at_each(code_to_add, tl.where(digits >= 0, start + 4 * digits, -1))
        counts = _at_each("ld.shared.b32 $0, [$1];", bins)
    return counts

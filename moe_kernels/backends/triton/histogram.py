"""A histogram by atomics in shared memory. Before 3.8, Triton's own takes time in proportion to its bins."""

import triton
import triton.language as tl

from moe_kernels.backends.triton.launch import INTERPRETED

_BUILT_IN = tl.constexpr(INTERPRETED or not triton.__version__.startswith(("3.6.", "3.7.")))


@triton.jit
def _at_each(CODE: tl.constexpr, addresses: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """One step of the whole program, in which each address is `$1`, and `$2` says if it is wanted."""
    tl.debug_barrier()
    return tl.inline_asm_elementwise(CODE, "=r,r,b", [addresses, wanted], tl.int32, False, 1)


@triton.jit
def histogram(digits: tl.tensor, BINS: tl.constexpr) -> tl.tensor:
    """How often each number in `[0, BINS)` occurs, for up to 1,024 bins. Any other is left out."""
    inside, digits = digits.to(tl.uint32, bitcast=True) < BINS, digits & BINS - 1
    if _BUILT_IN:
        counts = tl.histogram(digits, BINS, inside)
    else:
        # With fewer than four a thread, two threads could hold the same digit and count it twice.
        tl.static_assert(BINS <= 1024 and digits.numel >= 4 * 32 * tl.extra.cuda.num_warps())
        code: tl.constexpr = "{ .shared .align 4 .b32 counts[1024]; mov.u32 $0, counts; }"
        start = tl.inline_asm_elementwise(code, "=r", [], tl.int32, False, 1)
        bins, every = start + 4 * tl.arange(0, BINS), tl.full([BINS], True, tl.int1)
        _at_each("mov.u32 $0, 0; st.shared.b32 [$1], 0;", bins, every)
        _at_each("mov.u32 $0, 0; @$2 red.shared.add.u32 [$1], 1;", start + 4 * digits, inside)
        counts = _at_each("ld.shared.b32 $0, [$1];", bins, every)
    return counts

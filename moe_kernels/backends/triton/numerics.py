"""Arithmetic that differs between a GPU and Triton's interpreter. Gluon kernels call `sigmoid` too."""

import triton
import triton.language as tl

from moe_kernels.backends.triton import launch

INTERPRETED = tl.constexpr(launch.INTERPRETED)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest value of `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter would cut the low bits off
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, bits + 0x7FFF + (bits >> 16 & 1), 0x7FFFFFFF)
        result = (bits >> 16).to(tl.uint16).to(dtype, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`acc + a @ b`."""
    if INTERPRETED:  # it would multiply the bits of bfloat16 as integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, acc, input_precision=PRECISION)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Within a few float32 steps, without the registers and branches of a full division."""
    if INTERPRETED:
        result = 1 / (1 + tl.exp(-tl.clamp(x, -88, 88, tl.PropagateNan.ALL)))
    else:
        code: tl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
        result = tl.inline_asm_elementwise(code, "=f,f", [-1.4426950408889634 * x], tl.float32, True, 1)
    return result

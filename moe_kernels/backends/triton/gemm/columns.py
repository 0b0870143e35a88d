"""Cutting and joining tiles along their columns, for the Triton and the Gluon kernels alike."""

import triton
import triton.language as tl


@triton.jit
def halves(x: tl.tensor) -> tl.tuple:
    """The left and the right half."""
    return x.reshape([x.shape[0], 2, x.shape[1] // 2]).permute([0, 2, 1]).split()


@triton.jit
def blocks(x: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """`COUNT` blocks, left to right."""
    if COUNT == 1:
        result = (x,)
    else:
        left, right = halves(x)
        result = blocks(left, COUNT // 2) + blocks(right, COUNT // 2)
    return result


@triton.jit
def deinterleave(x: tl.tensor) -> tl.tuple:
    """The even and the odd columns."""
    return x.reshape([x.shape[0], x.shape[1] // 2, 2]).split()


@triton.jit
def interleave(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    """The inverse of `deinterleave`."""
    return tl.join(even, odd).reshape([even.shape[0], 2 * even.shape[1]])

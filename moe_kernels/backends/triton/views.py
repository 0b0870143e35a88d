"""Strided matrices as kernel arguments: `(pointer, row stride, column stride)`. Offsets are 64-bit."""

import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.triton.numerics import narrow


def view(x: Tensor) -> tuple:
    """A tensor and its strides as one argument."""
    return x, *x.stride()


@triton.jit
def of_group(stack: tl.tuple, group: tl.tensor) -> tl.tuple:
    """The view of one matrix in a view of `[G, rows, columns]`."""
    return stack[0] + group.to(tl.int64) * stack[1], stack[2], stack[3]


@triton.jit
def addresses(matrix: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """The pointers to a tile."""
    return matrix[0] + rows.to(tl.int64)[:, None] * matrix[1] + columns.to(tl.int64)[None, :] * matrix[2]


@triton.jit
def load_tile(matrix: tl.tuple, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A tile, with zeros where `mask` is not set."""
    return tl.load(addresses(matrix, rows, columns), mask, 0.0)


@triton.jit
def store_tile(
    matrix: tl.tuple, rows: tl.tensor, columns: tl.tensor, value: tl.tensor, mask: tl.tensor
) -> None:
    """Round a float32 tile to the matrix's type and store it."""
    tl.store(addresses(matrix, rows, columns), narrow(value, matrix[0].dtype.element_ty), mask)

"""Strided matrices as kernel arguments. Offsets are 64-bit."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.triton.numerics import narrow


class Matrix(NamedTuple):
    """`[rows, columns]`."""

    pointer: tl.tensor
    row_stride: tl.tensor
    column_stride: tl.tensor


class Stack(NamedTuple):
    """`[G, rows, columns]`."""

    pointer: tl.tensor
    group_stride: tl.tensor
    row_stride: tl.tensor
    column_stride: tl.tensor


def view(x: Tensor) -> Matrix | Stack:
    """A tensor and its strides as one argument."""
    strides = x.stride()
    return Matrix(x, *strides) if len(strides) == 2 else Stack(x, *strides)


@triton.jit
def of_group(stack: Stack, group: tl.tensor) -> Matrix:
    """One matrix of the stack."""
    return Matrix(
        stack.pointer + group.to(tl.int64) * stack.group_stride, stack.row_stride, stack.column_stride
    )


@triton.jit
def transposed(matrix: Matrix) -> Matrix:
    """The same memory, with rows for columns."""
    return Matrix(matrix.pointer, matrix.column_stride, matrix.row_stride)


@triton.jit
def addresses(matrix: Matrix, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """The pointers to a tile."""
    starts = matrix.pointer + rows.to(tl.int64)[:, None] * matrix.row_stride
    return starts + columns.to(tl.int64)[None, :] * matrix.column_stride


@triton.jit
def load_tile(matrix: Matrix, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A tile, with zeros where `mask` is not set."""
    return tl.load(addresses(matrix, rows, columns), mask, 0.0)


@triton.jit
def store_tile(
    matrix: Matrix, rows: tl.tensor, columns: tl.tensor, value: tl.tensor, mask: tl.tensor
) -> None:
    """Round a float32 tile to the matrix's type and store it."""
    tl.store(addresses(matrix, rows, columns), narrow(value, matrix.pointer.dtype.element_ty), mask)

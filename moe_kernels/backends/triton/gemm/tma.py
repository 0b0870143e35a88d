"""TMA descriptors on the host, for the Triton and the Gluon kernels alike. A box is clipped at the edges."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moe_kernels.backends.triton.launch import INTERPRETED, Descriptor, Memory

FAR = tl.constexpr(2**30)


Maker = Callable[[Any, list[int], list[int], list[int]], Any]  # (base, shape, strides, box) -> a descriptor


def is_aligned(address: int, width: int, strides: tuple[int, ...], itemsize: int) -> bool:
    """The rows are contiguous, and made of whole, aligned pieces of at least 16 bytes and 8 values."""
    return strides[-1] == 1 and not (address | (width | strides[0] | strides[-2]) * min(itemsize, 2)) % 16


def _describe(make: Maker, base: Any, shape: tuple, strides: tuple, box: tuple) -> Descriptor:
    if len(shape) == 1:
        pitch = strides[0]
        shape, strides = (0x7FFF0000, 0x7FFF0000, 2**30, *shape), (2**34 - pitch, pitch, pitch, 1)
    return Descriptor(make(base, list(shape), list(strides), [1] * (len(shape) - len(box)) + list(box)))


@lru_cache(maxsize=8192)  # from step to step, most tensors come back at the same addresses
def _describe_at(make: Maker, address: int, dtype: torch.dtype, *layout: tuple) -> Descriptor:
    return _describe(make, Memory(address, dtype), *layout)


def describe(
    x: Tensor, shape: tuple, strides: tuple, box: tuple, make: Maker = TensorDescriptor
) -> Descriptor:
    """For boxes of the memory of `x`, seen with that shape and those strides."""
    if INTERPRETED:
        return _describe(make, x, shape, strides, box)
    return _describe_at(make, x.data_ptr(), x.dtype, shape, strides, box)


def stacked(
    x: Tensor, rows: int, columns: int, transposed: bool = False, make: Maker = TensorDescriptor
) -> Descriptor:
    """For boxes of one matrix in `x [G, R, C]`. If `transposed`, for the same boxes of `x.mT`, transposed."""
    (groups, height, width), (outer, down, across) = x.shape, x.stride()
    if transposed:
        return describe(x, (groups, width, height), (outer, across, down), (columns, rows), make)
    return describe(x, (groups, height, width), (outer, down, across), (rows, columns), make)


def ragged(x: Tensor, rows: int, columns: int, make: Maker = TensorDescriptor) -> Descriptor:
    """For boxes of `x [R, C]`, clipped at a row that the kernel names, as in `triton.tools.ragged_tma`.

    Row `row` is addressed as `[2^30, end, 2^30 - (end - row)]`. The third axis has 2^30 rows, so it ends at
    `end`, and the first one's stride takes the 2^30 away again, modulo 2^64. R plays no part.
    """
    return describe(x, (x.shape[1],), x.stride(), (rows, columns), make)


@triton.jit
def load_rows(source: tl.tensor_descriptor, row: tl.tensor, end: tl.tensor, column: tl.tensor) -> tl.tensor:
    """A box of a `ragged` descriptor, with zeros from row `end` on."""
    box = source.load([FAR, end, FAR - (end - row), column])
    return box.reshape(box.shape[2:])


@triton.jit
def store_rows(
    target: tl.tensor_descriptor, row: tl.tensor, end: tl.tensor, column: tl.tensor, box: tl.tensor
) -> None:
    """Store a box of a `ragged` descriptor, up to row `end`."""
    target.store([FAR, end, FAR - (end - row), column], box.reshape([1, 1, box.shape[0], box.shape[1]]))

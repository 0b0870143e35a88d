"""TMA: descriptors on the host, and loads and stores of their boxes. A box is clipped at a tensor's edges."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from moe_kernels.backends.hopper.dialect import barrier, reinterpret, tma_add, tma_load, tma_store
from moe_kernels.backends.hopper.fallback import UnfitError
from moe_kernels.backends.triton.launch import Descriptor

_FAR = gl.constexpr(2**30)


class _Base(NamedTuple):
    """All that Triton asks of a descriptor's tensor. The cache must not keep a real one alive."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


def require_aligned(address: int, width: int, strides: tuple[int, ...], itemsize: int) -> None:
    """Rows must be contiguous, and made of whole, aligned pieces of at least 16 bytes and 8 values."""
    if strides[-1] != 1 or (address | (width | strides[0] | strides[-2]) * min(itemsize, 2)) % 16:
        raise UnfitError("the hopper kernels need contiguous rows, and sizes that are multiples of 8")


@lru_cache(maxsize=8192)  # from step to step, most tensors come back at the same addresses
def _describe(
    address: int, dtype: torch.dtype, shape: tuple, strides: tuple, rows: int, columns: int, transposed: bool
) -> Descriptor:
    if transposed:
        shape, strides = (shape[0], shape[2], shape[1]), (strides[0], strides[2], strides[1])
        rows, columns = columns, rows
    require_aligned(address, shape[-1], strides, dtype.itemsize)
    if len(shape) == 1:
        pitch = strides[0]
        shape, strides = (0x7FFF0000, 0x7FFF0000, 2**30, *shape), (2**34 - pitch, pitch, pitch, 1)
    box = [1] * (len(shape) - 2) + [rows, columns]
    layout = _layout(min(dtype.itemsize * columns, 128), 8 * dtype.itemsize, rank=len(box))
    described = object.__new__(TensorDescriptor)  # Gluon's own checks would take ten times as long
    vars(described).update(
        base=_Base(address, dtype), shape=list(shape), strides=list(strides), block_shape=box, layout=layout
    )
    return Descriptor(described)


_layout = lru_cache(gl.NVMMASharedLayout)


def stacked(x: Tensor, rows: int, columns: int, transposed: bool = False) -> Descriptor:
    """For boxes of one matrix in `x [G, R, C]`. If `transposed`, for the same boxes of `x.mT`, transposed."""
    return _describe(x.data_ptr(), x.dtype, x.shape, x.stride(), rows, columns, transposed)


def ragged(x: Tensor, rows: int, columns: int) -> Descriptor:
    """For boxes of `x [R, C]`, clipped at a row that the kernel names, as in `triton.tools.ragged_tma`.

    Row `row` is addressed as `[2^30, end, 2^30 - (end - row)]`. The third axis has 2^30 rows, so it ends at
    `end`, and the first one's stride takes the 2^30 away again, modulo 2^64. R plays no part.
    """
    return _describe(x.data_ptr(), x.dtype, (x.shape[1],), x.stride(), rows, columns, False)


@gluon.jit
def ragged_at(row: gl.tensor, end: gl.tensor, column: gl.tensor) -> gl.tuple:
    """The coordinates of a box of a `ragged` descriptor."""
    return gl.to_tensor(_FAR), end, _FAR - (end - row), column


@gluon.jit
def _as_box(buffer: gl.shared_memory_descriptor, of: tma.tensor_descriptor) -> gl.shared_memory_descriptor:
    return reinterpret(buffer, buffer.dtype, of.block_shape, of.layout)


@gluon.jit
def load_box(
    source: tma.tensor_descriptor,
    at: gl.tuple,
    arrived: gl.shared_memory_descriptor,
    buffer: gl.shared_memory_descriptor,
) -> None:
    """Start a load. What lies outside the tensor arrives as zeros."""
    tma_load(source, at, arrived, _as_box(buffer, source))


@gluon.jit
def store_box(target: tma.tensor_descriptor, at: gl.tuple, buffer: gl.shared_memory_descriptor) -> None:
    """Start a store."""
    tma_store(target, at, _as_box(buffer, target))


@gluon.jit
def add_box(target: tma.tensor_descriptor, at: gl.tuple, buffer: gl.shared_memory_descriptor) -> None:
    """Start a store that adds to what is there. L2 does the adding, so nothing is loaded."""
    tma_add(target, at, _as_box(buffer, target))


@gluon.jit
def publish() -> None:
    """Before a store: let TMA see what every thread has written."""
    fence_async_shared()
    barrier()


@gluon.jit
def reclaim(PENDING: gl.constexpr) -> None:
    """Wait until all but the last `PENDING` stores have left their buffers. Only one thread can tell."""
    tma.store_wait(PENDING)
    barrier()

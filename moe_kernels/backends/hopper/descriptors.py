"""Descriptors for the copy engine (TMA), which clips every box at the edges of its tensor."""

from functools import cache

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from moe_kernels.backends.hopper.dialect import barrier, reinterpret, tma_load, tma_store

_FAR = gl.constexpr(2**30)


@cache
def _layout(columns: int, rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(2 * columns, 128), 16, rank=rank)


def _describe(x: Tensor, shape: list[int], strides: list[int], box: list[int]) -> TensorDescriptor:
    descriptor = object.__new__(TensorDescriptor)  # skips checks that `fits` has made, at a tenth of the cost
    layout = _layout(box[-1], len(box))
    descriptor.__dict__ = {
        "base": x,
        "shape": shape,
        "strides": strides,
        "block_shape": box,
        "layout": layout,
    }
    return descriptor


def fits(x: Tensor) -> bool:
    """The copy engine can address `x`: its rows are contiguous and made of whole, aligned 16-byte pieces."""
    strides = x.stride()
    return strides[-1] == 1 and (x.shape[-1] | strides[0] | strides[-2]) % 8 == 0 and x.data_ptr() % 16 == 0


def stacked(x: Tensor, rows: int, columns: int) -> TensorDescriptor:
    """For boxes of one matrix in `x [G, R, C]`."""
    return _describe(x, list(x.shape), list(x.stride()), [1, rows, columns])


def ragged(x: Tensor, rows: int, columns: int) -> TensorDescriptor:
    """For boxes of `x [R, C]`, clipped at a row that the kernel names, as in `triton.tools.ragged_tma`.

    Row `row` is addressed as `[2^30, end, 2^30 - (end - row)]`. The third axis has 2^30 rows, so it ends at
    `end`, and the first one's stride takes the 2^30 away again, modulo 2^64.
    """
    pitch = x.stride(0)
    shape, strides = [0x7FFF0000, 0x7FFF0000, 2**30, x.shape[1]], [2**34 - pitch, pitch, pitch, 1]
    return _describe(x, shape, strides, [1, 1, rows, columns])


@gluon.jit
def ragged_at(row: gl.tensor, end: gl.tensor, column: gl.tensor) -> gl.tuple:
    """The coordinates of a box of a `ragged` descriptor."""
    return gl.to_tensor(_FAR), end, _FAR - (end - row), column


@gluon.jit
def load_box(
    source: tma.tensor_descriptor,
    at: gl.tuple,
    arrived: gl.shared_memory_descriptor,
    buffer: gl.shared_memory_descriptor,
) -> None:
    """Start a load. What lies outside the tensor arrives as zeros."""
    tma_load(source, at, arrived, reinterpret(buffer, buffer.dtype, source.block_shape, source.layout))


@gluon.jit
def store_box(target: tma.tensor_descriptor, at: gl.tuple, buffer: gl.shared_memory_descriptor) -> None:
    """Start a store."""
    tma_store(target, at, reinterpret(buffer, buffer.dtype, target.block_shape, target.layout))


@gluon.jit
def publish() -> None:
    """Before a store: let the copy engine see what every thread has written."""
    fence_async_shared()
    barrier()


@gluon.jit
def reclaim(PENDING: gl.constexpr) -> None:
    """Wait until all but the last `PENDING` stores have left their buffers. Only one thread can tell."""
    tma.store_wait(PENDING)
    barrier()

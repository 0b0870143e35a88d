"""TMA: descriptors on the host, and loads and stores of their boxes. A box is clipped at a tensor's edges."""

from functools import lru_cache, partial
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from moe_kernels.backends.hopper.dialect import barrier, reinterpret, tma_add, tma_load, tma_store
from moe_kernels.backends.hopper.fallback import UnfitError
from moe_kernels.backends.triton.gemm import tma as boxes
from moe_kernels.backends.triton.gemm.tma import FAR

_layout = lru_cache(gl.NVMMASharedLayout)


def require_aligned(address: int, width: int, strides: tuple[int, ...], itemsize: int) -> None:
    """See `is_aligned`."""
    if not boxes.is_aligned(address, width, strides, itemsize):
        raise UnfitError("the hopper kernels need contiguous rows, and sizes that are multiples of 8")


def _make(base: Any, shape: list[int], strides: list[int], box: list[int]) -> TensorDescriptor:
    itemsize = base.dtype.itemsize
    require_aligned(base.data_ptr(), shape[-1], tuple(strides), itemsize)
    layout = _layout(min(itemsize * box[-1], 128), 8 * itemsize, rank=len(box))
    described = object.__new__(TensorDescriptor)  # Gluon's own checks would take ten times as long
    vars(described).update(base=base, shape=shape, strides=strides, block_shape=box, layout=layout)
    return described


stacked, ragged = partial(boxes.stacked, make=_make), partial(boxes.ragged, make=_make)


@gluon.jit
def ragged_at(row: gl.tensor, end: gl.tensor, column: gl.tensor) -> gl.tuple:
    """The coordinates of a box of a `ragged` descriptor."""
    return gl.to_tensor(FAR), end, FAR - (end - row), column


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

"""Operands as the vendor's operators want them. An NPU tensor has a storage format as well as strides."""

import math

import torch
from torch import Tensor

PLAIN_FORMATS = (0, 1, 2, 30)  # NCHW, NHWC, ND and NCDHW: the strides alone describe these
FRACTAL_NZ = 29  # each matrix is stored as tiles
NZ_TILE = 16
NZ_DTYPES = (torch.bfloat16, torch.float16)


def row_major(x: Tensor) -> Tensor:
    """`x`, or a copy of it, in a plain format with the strides of a new tensor.

    `contiguous()` is not enough: it leaves any stride on an axis of size 1, and the grouped matmul
    takes such a stride for a transposition.
    """
    strides = tuple(math.prod(x.shape[axis + 1 :]) for axis in range(x.dim()))
    if x.stride() == strides and torch.ops.npu.get_npu_format(x) in PLAIN_FORMATS:
        return x
    return x.new_empty(x.shape).copy_(x)


def fits_nz(weight: Tensor) -> bool:
    """The grouped matmul takes `[G, K, N]` weights of this dtype and size in FRACTAL_NZ."""
    return weight.dtype in NZ_DTYPES and all(size % NZ_TILE == 0 for size in weight.shape[1:])


def as_weight(b: Tensor) -> Tensor:
    """The second operand of slice-M: `b` itself where the vendor allows, transposed or in FRACTAL_NZ."""
    transposed = b.stride(1) == 1 and b.stride(2) != 1
    stored = b.mT if transposed else b
    if torch.ops.npu.get_npu_format(b) == FRACTAL_NZ and fits_nz(b) and _is_whole(stored):
        return b
    return row_major(stored).mT if transposed else row_major(b)


def _is_whole(x: Tensor) -> bool:
    """`x` is the tensor that was cut into tiles. The operator would misread a slice or a reshape of it."""
    import torch_npu

    tiled = torch_npu._C._tensor_construct_from_storage(x.untyped_storage())
    return x.shape == tiled.shape and x.stride() == tiled.stride() and x.is_contiguous()

"""The stable sort."""

import math
from typing import Any

import torch
from torch import Tensor

from moe_kernels.backends import get_backend, requested_backend
from moe_kernels.ops.checks import FLOATS, INDICES, MAX_ROWS, check_dtype, check_tensors, wrap_dim
from moe_kernels.ops.library import light_op, needs_dispatcher

_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, *INDICES)
_KEYS = (*FLOATS, *_INTEGERS)


def radix_sort(
    x: Tensor, dim: int = -1, descending: bool = False, *, key_bits: int | None = None
) -> tuple[Tensor, Tensor]:
    """Sort `x` along `dim`, as `torch.sort(stable=True)` does.

    Equal keys keep their order. The two zeros are equal, and so are all NaNs, which count as the largest key.

    Args:
        x: bool, integer or floating point, with any strides and fewer than 2^30 elements along `dim`.
        dim: the dimension to sort along.
        descending: put the largest keys first.
        key_bits: a promise that the integers lie in `[0, 2^key_bits)`, which saves passes. It is not checked:
            a row that breaks it comes out as a permutation of itself, but may not be in order.

    Returns:
        The sorted values, and their int64 indices along `dim`. Both are contiguous.
    """
    check_tensors(x=x)
    check_dtype("x", x.dtype, _KEYS)
    rank = max(x.dim(), 1)
    dim = wrap_dim(dim, rank)
    if not isinstance(descending, bool):
        raise TypeError(f"descending must be a bool, got {type(descending).__name__}")
    if key_bits is not None:
        _check_key_bits(key_bits, x.dtype)
    if x.dim() and x.shape[dim] >= MAX_ROWS:
        raise ValueError(f"x must have fewer than 2^30 elements along dim {dim}, got {x.shape[dim]}")
    sort = sort_op if needs_dispatcher(x) else _sort
    if dim == rank - 1:
        return sort(x, descending, key_bits, requested_backend())
    values, indices = sort(x.movedim(dim, -1), descending, key_bits, requested_backend())
    return values.movedim(-1, dim).contiguous(), indices.movedim(-1, dim).contiguous()


def _check_key_bits(key_bits: int, dtype: torch.dtype) -> None:
    if isinstance(key_bits, bool) or not isinstance(key_bits, int):
        raise TypeError(f"key_bits must be an int or None, got {type(key_bits).__name__}")
    if dtype not in _INTEGERS:
        raise TypeError(f"key_bits needs integer keys, but x has dtype {dtype}")
    if not 0 <= key_bits <= 8 * dtype.itemsize:
        raise ValueError(f"key_bits must be between 0 and {8 * dtype.itemsize} for {dtype}, got {key_bits}")


def _sort(x: Tensor, descending: bool, key_bits: int | None, backend: str) -> tuple[Tensor, Tensor]:
    kernels, shape = get_backend(backend, x.device), x.shape
    if len(shape) in (1, 2):
        return kernels.sort(x, descending, key_bits)
    rows = x.reshape(math.prod(shape[:-1]), shape[-1] if shape else 1)
    values, indices = kernels.sort(rows, descending, key_bits)
    sizes: tuple = shape or ((),)
    # Not views, which autograd would forbid to change in place.
    return values.resize_(*sizes), indices.resize_(*sizes)


sort_op = light_op("sort")(_sort)


@torch.library.register_fake(sort_op)
def _(x: Tensor, descending: bool, key_bits: int | None, backend: str) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape, dtype=torch.int64)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple:
    return torch.zeros_like(grad).scatter(-1, ctx.saved_tensors[0], grad), None, None, None


torch.library.register_autograd(sort_op, _backward, setup_context=_save)

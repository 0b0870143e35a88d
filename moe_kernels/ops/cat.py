"""Concatenation of strided views."""

from collections.abc import Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from moe_kernels.backends import AUTOMATIC, get_backend, requested_backend
from moe_kernels.ops.checks import check_tensors, refuse_tangents, wrap_dim
from moe_kernels.ops.library import light_op, observed

_MANY, _SMALL = 16, 2**22  # inputs, and bytes in one


def strided_cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """Join `tensors` along `dim`, as `torch.cat` does, reading each through its own strides.

    Args:
        tensors: of equal sizes but along `dim`. One of shape `[0]` fits anywhere. Their dtypes are promoted.
        dim: the dimension to join along.
        out: where to write, without autograd. It may be any view that overlaps neither itself nor an input.
            It has the result's shape, or is empty and gets resized.

    Returns:
        A contiguous tensor, or `out`. The inputs' gradients are views of its gradient.
    """
    if out is None and _many_small(tensors, dim):
        with suppress(RuntimeError, TypeError, IndexError):  # the checks below name the input at fault
            return torch.cat(tuple(tensors), dim).contiguous()
    parts, dim, shape, dtype = _check_inputs(tensors, dim)
    if forward_ad._current_level >= 0:
        refuse_tangents(**{f"tensors[{i}]": part for i, part in enumerate(parts)})
    if out is None:
        return cat_op(parts, dim, shape, dtype, requested_backend())
    check_tensors(tensors=parts[0], out=out)
    if _category(out.dtype) < _category(dtype):
        raise TypeError(f"out must have a dtype that can hold {dtype}, got {out.dtype}")
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (out, *parts)):
        raise ValueError("out has no gradient: call it under torch.no_grad(), or detach the tensors")
    if list(out.shape) != shape:
        if out.numel():
            raise ValueError(f"out must have shape {shape}, got {list(out.shape)}")
        if any(tensor is out or tensor._base is out or tensor is out._base for tensor in tensors):
            raise ValueError("out must not share an input's memory, which resizing it would change")
        out.resize_(shape)
    cat_into_op(parts, dim, out, requested_backend())
    return out


def _many_small(tensors: Sequence[Tensor], dim: int) -> bool:
    """Judged by the first input, our host time for each would exceed the time that its copy takes."""
    if type(tensors) not in (list, tuple) or len(tensors) < _MANY or type(dim) is not int:
        return False
    first = tensors[0]
    if type(first) is not Tensor or not first.is_cuda or observed(first) or forward_ad._current_level >= 0:
        return False
    return requested_backend() == AUTOMATIC and first.nbytes < _SMALL and first.stride()[-1:] == (1,)


def _is_skipped(part: object) -> bool:
    return isinstance(part, Tensor) and part.dim() == 1 and part.shape[0] == 0


def _check_inputs(tensors: Sequence[Tensor], dim: int) -> tuple[list[Tensor], int, list[int], torch.dtype]:
    """The inputs at one rank, `dim` counted from the front, and the result's shape and dtype."""
    if not isinstance(tensors, Sequence):
        raise TypeError(f"tensors must be a list or tuple of tensors, got {type(tensors).__name__}")
    if not tensors:
        raise ValueError("tensors must hold at least one tensor, got none")
    parts = list(tensors)
    lead = next((i for i, part in enumerate(parts) if not _is_skipped(part)), 0)
    model = parts[lead]
    check_tensors(**{f"tensors[{lead}]": model})
    if model.dim() == 0:
        raise ValueError(f"tensors[{lead}] must have at least one dimension, got shape []")
    device, dtype, rank = model.device, model.dtype, model.dim()
    dim = 0 if _is_skipped(model) and isinstance(dim, int) else wrap_dim(dim, rank)
    others, total = list(model.shape), 0
    del others[dim]
    for i, part in enumerate(parts):  # hundreds of times a call, so each test is first made the quick way
        if not isinstance(part, Tensor) or part.device != device:
            check_tensors(**{f"tensors[{lead}]": model, f"tensors[{i}]": part})
        if part.dtype != dtype:
            dtype = torch.promote_types(dtype, part.dtype)
        sizes = [*part.shape]
        if len(sizes) == rank:
            total += sizes.pop(dim)
            if sizes == others:
                continue
        if not _is_skipped(part):
            raise ValueError(
                f"tensors[{i}] must match the shape of tensors[{lead}], {list(model.shape)}, "
                f"except along dim {dim}, got {list(part.shape)}"
            )
        parts[i] = part.view(*others[:dim], 0, *others[dim:])
    return parts, dim, [*others[:dim], total, *others[dim:]], dtype


def _category(dtype: torch.dtype) -> int:
    """Bool < integer < float < complex: the rule of `torch.can_cast`, which `torch.compile` cannot trace."""
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _footprint(tensor: Tensor) -> np.ndarray:
    """An array over the addresses of `tensor`. They may be a device's, so it must never be read."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _check_overlap(tensors: list[Tensor], out: Tensor) -> None:
    """Views that interleave without sharing an element, such as two column blocks of one matrix, pass."""
    reach = 0
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride <= reach:
            raise ValueError(f"out must not overlap itself, got strides {list(out.stride())}")
        reach += (size - 1) * stride
    begin, end = out.data_ptr(), out.data_ptr() + (reach + 1) * out.itemsize
    for i, tensor in enumerate(tensors):
        near = begin - tensor.untyped_storage().nbytes() < tensor.data_ptr() < end
        if near and tensor.numel() and np.shares_memory(_footprint(tensor), _footprint(out)):
            raise ValueError(f"out must not overlap an input, but shares memory with tensors[{i}]")


def _new_result(
    tensors: list[Tensor], dim: int, shape: list[int], dtype: torch.dtype, backend: str
) -> Tensor:
    return tensors[0].new_empty(shape, dtype=dtype)


@light_op("cat")
def cat_op(tensors: list[Tensor], dim: int, shape: list[int], dtype: torch.dtype, backend: str) -> Tensor:
    out = _new_result(tensors, dim, shape, dtype, backend)
    get_backend(backend, out.device).cat(tensors, dim, out)
    return out


torch.library.register_fake(cat_op, _new_result)


@torch.library.custom_op("moe_kernels::cat_into", mutates_args=("out",))
def cat_into_op(tensors: list[Tensor], dim: int, out: Tensor, backend: str) -> None:
    if out.numel():
        _check_overlap(tensors, out)  # here, since a tensor that is being traced has no address
        get_backend(backend, out.device).cat(tensors, dim, out)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    tensors, ctx.dim = inputs[:2]
    ctx.lengths = [tensor.shape[ctx.dim] for tensor in tensors]
    ctx.real = [output.is_complex() and not tensor.is_complex() for tensor in tensors]


def _backward(ctx: Any, grad: Tensor) -> tuple:
    parts = zip(grad.split(ctx.lengths, ctx.dim), ctx.real, strict=True)
    return [part.real if real else part for part, real in parts], None, None, None, None


torch.library.register_autograd(cat_op, _backward, setup_context=_save)

"""The two grouped matmuls. Each is the other's gradient."""

from typing import Any

import torch
from torch import Tensor

from moe_kernels.backends import get_backend, requested_backend
from moe_kernels.backends.protocol import Destination, Product, sum_dtype
from moe_kernels.ops.checks import (
    FLOATS,
    INDICES,
    check_dtype,
    check_row_count,
    check_shapes,
    matmul_operands,
    refuse_tangents,
)


def grouped_matmul_slice_m(
    a: Tensor,
    b: Tensor,
    group_ends: Tensor,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Multiply each group's rows of `a` by that group's matrix in `b`.

    Args:
        a: `[M, K]`, any strides.
        b: `[G, K, N]`, any strides: pass `[G, N, K]` weights as `b.mT`.
        group_ends: `[G]` running totals along M. Each is held between the one before it and M.
        bias: `[G, N]`, added to each group's rows.
        out_dtype: the result's dtype; by default that of `a`.

    Returns:
        `[M, N]`, with zeros past the last group.
    """
    check_shapes(a=(a, "M K"), b=(b, "G K N"), group_ends=(group_ends, "G"), bias=(bias, "G N?"))
    check_row_count("a", a.shape[0])
    a, b, bias = matmul_operands(a=a, b=b, bias=bias)
    out_dtype = _check_types(group_ends, out_dtype or a.dtype)
    return slice_m_op(a, b, group_ends, bias, out_dtype, requested_backend())


def grouped_matmul_slice_k(
    a: Tensor,
    b: Tensor,
    group_ends: Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    """Multiply each group's columns of `a` by the same rows of `b`.

    Args:
        a: `[M, K]`, any strides; fastest as the transposed view of `[K, M]` rows.
        b: `[K, N]`, any strides.
        group_ends: `[G]` running totals along K. Each is held between the one before it and K.
        out_dtype: the result's dtype; by default that of `a`.
        add_to: a float32 `[G, M, N]` buffer. The result is added to it in place, without autograd.

    Returns:
        `[G, M, N]`, or `add_to`: in an expert layer, the gradient of the weights. An empty group gives zeros.
    """
    check_shapes(a=(a, "M K"), b=(b, "K N"), group_ends=(group_ends, "G"), add_to=(add_to, "G M N?"))
    check_row_count("b", b.shape[0])
    a, b = matmul_operands(a=a, b=b)
    result_dtype = _check_types(group_ends, out_dtype or a.dtype)
    if add_to is None:
        return slice_k_op(a, b, group_ends, result_dtype, requested_backend())
    check_dtype("add_to", add_to.dtype, [sum_dtype(a.dtype)])
    check_dtype("out_dtype", out_dtype or add_to.dtype, [add_to.dtype])
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad or add_to.requires_grad):
        raise ValueError("add_to has no gradient: call it under torch.no_grad(), or detach the tensors")
    if any(size > 1 and stride == 0 for size, stride in zip(add_to.shape, add_to.stride(), strict=True)):
        raise ValueError(f"add_to must not overlap itself, got strides {list(add_to.stride())}")
    slice_k_add_op(a, b, group_ends, add_to, requested_backend())
    return add_to


def _check_types(group_ends: Tensor, out_dtype: torch.dtype) -> torch.dtype:
    check_dtype("group_ends", group_ends.dtype, INDICES)
    check_dtype("out_dtype", out_dtype, FLOATS)
    return out_dtype


@torch.library.custom_op("moe_kernels::slice_m", mutates_args=())
def slice_m_op(
    a: Tensor, b: Tensor, group_ends: Tensor, bias: Tensor | None, out_dtype: torch.dtype, backend: str
) -> Tensor:
    kernels = get_backend(backend, a.device, a.dtype)
    groups = kernels.groups(group_ends, len(a), zero_rest=True)
    return kernels.slice_m(Product(a, b, bias=bias), groups, out_dtype)


@slice_m_op.register_fake
def _(
    a: Tensor, b: Tensor, group_ends: Tensor, bias: Tensor | None, out_dtype: torch.dtype, backend: str
) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[2], dtype=out_dtype)


def _new_products(a: Tensor, b: Tensor, group_ends: Tensor, out_dtype: torch.dtype, backend: str) -> Tensor:
    return a.new_empty(group_ends.shape[0], a.shape[0], b.shape[1], dtype=out_dtype)


@torch.library.custom_op("moe_kernels::slice_k", mutates_args=())
def slice_k_op(a: Tensor, b: Tensor, group_ends: Tensor, out_dtype: torch.dtype, backend: str) -> Tensor:
    kernels = get_backend(backend, a.device, a.dtype)
    out = _new_products(a, b, group_ends, out_dtype, backend)
    kernels.slice_k(a.mT, b, kernels.groups(group_ends, len(b)), Destination(out))
    return out


slice_k_op.register_fake(_new_products)


@torch.library.custom_op("moe_kernels::slice_k_add", mutates_args=("add_to",))
def slice_k_add_op(a: Tensor, b: Tensor, group_ends: Tensor, add_to: Tensor, backend: str) -> None:
    kernels = get_backend(backend, a.device, a.dtype)
    every_group = torch.ones_like(group_ends, dtype=torch.bool)
    kernels.slice_k(a.mT, b, kernels.groups(group_ends, len(b)), Destination(add_to, every_group))


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    a, b, group_ends = inputs[:3]
    # Each operand is needed only for the other's gradient.
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None, group_ends)
    ctx.dtype, ctx.backend, ctx.b_transposed = a.dtype, inputs[-1], b.stride(-1) != 1


def _as_operand(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """The fast kernels need a contiguous axis, which the expanded gradient of a sum lacks."""
    refuse_tangents(grad=grad)
    return grad.to(dtype) if 1 in grad.stride()[-2:] else grad.to(dtype).contiguous()


def _slice_m_backward(ctx: Any, grad: Tensor) -> tuple:
    (a, b, ends), grad, rest = ctx.saved_tensors, _as_operand(grad, ctx.dtype), (ctx.dtype, ctx.backend)
    d_a = d_b = d_bias = None
    if ctx.needs_input_grad[0]:
        d_a = slice_m_op(grad, b.mT, ends, None, *rest)
    if ctx.needs_input_grad[1] and ctx.b_transposed:  # in b's own layout, or autograd would copy it into that
        d_b = slice_k_op(grad.mT, a, ends, *rest).mT
    elif ctx.needs_input_grad[1]:
        d_b = slice_k_op(a.mT, grad, ends, *rest)
    if ctx.needs_input_grad[3]:
        d_bias = slice_k_op(grad.mT, grad.new_ones(grad.shape[0], 1), ends, *rest).squeeze(2)
    return d_a, d_b, None, d_bias, None, None


def _slice_k_backward(ctx: Any, grad: Tensor) -> tuple:
    (a, b, ends), grad, rest = ctx.saved_tensors, _as_operand(grad, ctx.dtype), (ctx.dtype, ctx.backend)
    d_a = slice_m_op(b, grad.mT, ends, None, *rest).mT if ctx.needs_input_grad[0] else None
    d_b = slice_m_op(a.mT, grad, ends, None, *rest) if ctx.needs_input_grad[1] else None
    return d_a, d_b, None, None, None


slice_m_op.register_autograd(_slice_m_backward, setup_context=_save)
slice_k_op.register_autograd(_slice_k_backward, setup_context=_save)

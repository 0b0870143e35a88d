"""Tokens to rows in expert order, and back. Gather and combine are each other's gradient."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moe_kernels.backends import get_backend, requested_backend
from moe_kernels.backends.protocol import Plan
from moe_kernels.ops.checks import (
    FLOATS,
    INDICES,
    check_count,
    check_dtype,
    check_row_count,
    check_shapes,
    refuse_tangents,
)


def permute(x: Tensor, expert_ids: Tensor, num_experts: int) -> tuple[Tensor, Plan]:
    """Copy each token once for each of its experts, sorted stably by expert.

    Args:
        x: `[..., H]`.
        expert_ids: `[..., K]`. An id outside `[0, num_experts)` means "no expert".
        num_experts: E.

    Returns:
        The `[T * K, H]` rows, and the plan that `unpermute` needs. `plan.group_ends [E]` holds the running
        totals of rows per expert. Slots without an expert come last, as zeros.
    """
    check_shapes(x=(x, "... H"), expert_ids=(expert_ids, "... K"))
    check_dtype("x", x.dtype, FLOATS)
    check_dtype("expert_ids", expert_ids.dtype, INDICES)
    check_row_count("expert_ids", expert_ids.numel())
    check_count("num_experts", num_experts, least=1)
    backend = requested_backend()
    order, tokens, inverse, group_ends = plan_op(as_matrix(expert_ids), num_experts, backend)
    rows = gather_op(as_matrix(x), None, order, tokens, inverse, backend)
    return rows, Plan(order, tokens, inverse.view(expert_ids.shape), group_ends)


def unpermute(rows: Tensor, plan: Plan, weights: Tensor | None = None) -> Tensor:
    """Sum each token's rows.

    Args:
        rows: `[T * K, N]`, in the order that `permute` gave. Those past the last group are ignored.
        plan: from `permute`.
        weights: `[..., K]`, a factor for each slot.

    Returns:
        `[..., N]`.
    """
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must be the second result of permute, got {type(plan).__name__}")
    check_shapes(plan=(plan.order, "R"), rows=(rows, "R N"))
    check_shapes(plan=(plan.inverse, "... K"), weights=(weights, "... K?"))
    check_dtype("rows", rows.dtype, FLOATS)
    if weights is not None:
        check_dtype("weights", weights.dtype, FLOATS)
        weights = as_matrix(weights)
    out = combine_op(rows, weights, plan.order, plan.tokens, as_matrix(plan.inverse), requested_backend())
    return restore_shape(out, (*plan.inverse.shape[:-1], rows.shape[1]))


def as_matrix(x: Tensor) -> Tensor:
    """`[..., N]` as `[T, N]`, even where a size is 0."""
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def with_shape(matrix: Tensor, shape: Sequence[int]) -> Tensor:
    """A kernel's new `[T, N]` result as `[..., N]`. It is no view, so a caller may change it in place."""
    return matrix if len(shape) == 2 else matrix.resize_(shape)


def restore_shape(matrix: Tensor, shape: Sequence[int]) -> Tensor:
    """`with_shape` for a result that autograd already knows, done as `nn.Linear` does it."""
    return matrix if len(shape) == 2 else torch.ops.aten._unsafe_view(matrix, shape)


def fake_plan(
    expert_ids: Tensor, num_experts: int, backend: str = ""
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The shapes of a plan."""
    shapes = [expert_ids.numel()], [expert_ids.numel()], expert_ids.shape, [num_experts]
    order, tokens, inverse, ends = (expert_ids.new_empty(shape, dtype=torch.int32) for shape in shapes)
    return order, tokens, inverse, ends


@torch.library.custom_op("moe_kernels::plan", mutates_args=())
def plan_op(expert_ids: Tensor, num_experts: int, backend: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return (*get_backend(backend, expert_ids.device).plan(expert_ids, num_experts),)


plan_op.register_fake(fake_plan)


@torch.library.custom_op("moe_kernels::gather", mutates_args=())
def gather_op(
    x: Tensor, weights: Tensor | None, order: Tensor, tokens: Tensor, inverse: Tensor, backend: str
) -> Tensor:
    kernels = get_backend(backend, x.device, x.dtype)
    factors = None if weights is None else kernels.gather(weights.reshape(-1, 1), order)[:, 0]
    return kernels.gather(x, tokens, factors)


@gather_op.register_fake
def _(
    x: Tensor, weights: Tensor | None, order: Tensor, tokens: Tensor, inverse: Tensor, backend: str
) -> Tensor:
    return x.new_empty(tokens.shape[0], x.shape[1])


@torch.library.custom_op("moe_kernels::combine", mutates_args=())
def combine_op(
    rows: Tensor, weights: Tensor | None, order: Tensor, tokens: Tensor, inverse: Tensor, backend: str
) -> Tensor:
    return get_backend(backend, rows.device, rows.dtype).combine(rows, inverse, weights)


@combine_op.register_fake
def _(
    rows: Tensor, weights: Tensor | None, order: Tensor, tokens: Tensor, inverse: Tensor, backend: str
) -> Tensor:
    return rows.new_empty(inverse.shape[0], rows.shape[1])


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    source, weights, order, tokens, inverse, ctx.backend = inputs
    needs_source = weights is not None and weights.requires_grad
    ctx.save_for_backward(source if needs_source else None, weights, order, tokens, inverse)


def _weight_gradient(x: Tensor, rows: Tensor, weights: Tensor, maps: list[Tensor], backend: str) -> Tensor:
    """Each slot's dot product of its token in `x` and its row in `rows`."""
    order, tokens, inverse = maps
    products = gather_op(x, None, *maps, backend).to(torch.promote_types(rows.dtype, torch.float32)) * rows
    slots = torch.where(tokens >= 0, order, -1)  # every slot stands as a token of its own
    dots = combine_op(products.sum(1, keepdim=True), None, order, slots, inverse.view(-1, 1), backend)
    return dots.view(weights.shape).to(weights.dtype)


def _gather_backward(ctx: Any, grad: Tensor) -> tuple:
    refuse_tangents(grad=grad)
    x, weights, *maps = ctx.saved_tensors
    d_x = combine_op(grad, weights, *maps, ctx.backend) if ctx.needs_input_grad[0] else None
    d_weights = None if x is None else _weight_gradient(x, grad, weights, maps, ctx.backend)
    return d_x, d_weights, None, None, None, None


def _combine_backward(ctx: Any, grad: Tensor) -> tuple:
    refuse_tangents(grad=grad)
    rows, weights, *maps = ctx.saved_tensors
    d_rows = gather_op(grad, weights, *maps, ctx.backend) if ctx.needs_input_grad[0] else None
    d_weights = None if rows is None else _weight_gradient(grad, rows, weights, maps, ctx.backend)
    return d_rows, d_weights, None, None, None, None


gather_op.register_autograd(_gather_backward, setup_context=_save)
combine_op.register_autograd(_combine_backward, setup_context=_save)

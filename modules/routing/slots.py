"""What a router returns, and the helpers that every router and layer shares."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_kernels.ops.checks import FLOATS, INDICES, check_dtype, check_row_count, check_shapes

NO_EXPERT = -1


class Routing(NamedTuple):
    """A router's answer for the tokens `[..., H]`.

    Attributes:
        expert_ids: `[..., K]`. An id outside `[0, E)` means "no expert".
        weights: `[..., K]`, the factor of each expert's result.
        logits: `[..., E]`, for losses of your own.
        loss: a weighted scalar for `MoELayer` to add to `aux_loss`. `TopKRouter` enters its losses itself,
            so that they count outside a layer too, and leaves this None.
    """

    expert_ids: Tensor
    weights: Tensor
    logits: Tensor | None = None
    loss: Tensor | None = None


def check_tokens(x: Tensor, expert_ids: Tensor, weights: Tensor, gate_up: Tensor) -> None:
    """The tokens and their routing fit each other and the experts' first weight."""
    check_shapes(
        gate_up=(gate_up, "E N H"),
        x=(x, "... H"),
        expert_ids=(expert_ids, "... K"),
        weights=(weights, "... K"),
    )
    check_dtype("weights", weights.dtype, FLOATS)
    check_dtype("expert_ids", expert_ids.dtype, INDICES)
    check_row_count("expert_ids", expert_ids.numel())


def real_tokens(x: Tensor, mask: Tensor | None) -> Tensor | None:
    """Check a padding mask for `x [..., H]`, and return it as `[..., 1]` bool."""
    if mask is None:
        return None
    check_shapes(x=(x, "... H"), mask=(mask, "..."))
    check_dtype("mask", mask.dtype, (torch.bool, torch.uint8, *INDICES))
    return mask.bool()[..., None]


def fill_padding(values: Tensor, real: Tensor | None, fill: float = 0) -> Tensor:
    """Overwrite the masked tokens' values. A product with the mask would let NaN through."""
    return values if real is None else torch.where(real, values, fill)


def is_routed(expert_ids: Tensor, num_experts: int) -> Tensor:
    """Which slots name an expert."""
    return (expert_ids >= 0) & (expert_ids < num_experts)


def _matches(expert_ids: Tensor, num_experts: int) -> Tensor:
    """`[..., K, E]` bool. Compiled code never stores it, and uses it in place of a scatter.

    Inductor's CPU code can read a scatter's target before the scatter, when it fuses the reductions round it.
    """
    return expert_ids[..., None] == torch.arange(num_experts, device=expert_ids.device)


def per_slot(values: Tensor, expert_ids: Tensor) -> Tensor:
    """`[T, K]`: the `values [T, E]` of each slot's expert."""
    if torch.compiler.is_compiling():  # the gradient of a gather is a scatter
        return torch.where(_matches(expert_ids, values.shape[1]), values[:, None], 0).sum(2)
    return values.gather(1, expert_ids)


def slots_per_expert(expert_ids: Tensor, num_experts: int) -> Tensor:
    """`[..., E]` int32: how many of each token's slots `[..., K]` name each expert."""
    if torch.compiler.is_compiling():
        return _matches(expert_ids, num_experts).sum(-2, dtype=torch.int32)
    columns = expert_ids.clamp(-1, num_experts).long() + 1  # the outer two columns take "no expert"
    table = expert_ids.new_zeros(*expert_ids.shape[:-1], num_experts + 2, dtype=torch.int32)
    return table.scatter_add_(-1, columns, table.new_ones(()).expand(columns.shape))[..., 1:-1]


def with_leading_axes(matrix: Tensor, x: Tensor) -> Tensor:
    """`[T, N]` as `[..., N]`, for the tokens `x [..., H]`."""
    return matrix if x.dim() == 2 else matrix.view(*x.shape[:-1], matrix.shape[1])

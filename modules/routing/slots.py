"""What a router returns, and the helpers that every router and layer shares."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_kernels.ops.checks import INDICES, check_dtype, check_shapes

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


def check_replayed_dtype(dtype: torch.dtype, num_experts: int) -> None:
    """Stored ids have room for every expert, and for a value that means "no expert"."""
    check_dtype("expert_ids", dtype, (torch.uint8, torch.int16, *INDICES))
    if num_experts > (most := {torch.uint8: 255, torch.int16: 2**15}.get(dtype, num_experts)):
        raise TypeError(
            f"expert_ids in {dtype} can name at most {most} experts beside a dropped slot, but there are "
            f"{num_experts}: store them in a wider type"
        )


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

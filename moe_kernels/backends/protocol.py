"""What a back end implements. Arguments arrive checked, with any strides, and nothing here knows autograd.

A slot is one of a token's K choices of expert, numbered t * K + k. Rows are the slots in expert order.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from moe_kernels.backends.activation import Activation

Groups = Any  # a back end's own form of `group_ends`, made by `Backend.groups` and read by its matmuls


class Plan(NamedTuple):
    """Where each slot goes. All int32 and contiguous; slots without an expert sort last."""

    order: Tensor  # [T * K]   row -> slot
    tokens: Tensor  # [T * K]  row -> token, or -1 past the last group
    inverse: Tensor  # [T, K]  slot -> row, or -1 for no expert
    group_ends: Tensor  # [E]  running totals of the rows per expert


def shorten(plan: Plan, rows: int) -> Plan:
    """The plan of the first `rows` rows. A slot whose row lies past them then counts as having no expert."""
    return plan._replace(order=plan.order[:rows], tokens=plan.tokens[:rows])


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of `dtype` are summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


class Backend(Protocol):
    """The kernels. Every result is a new contiguous tensor unless `out` is given."""

    def sort(self, keys: Tensor, descending: bool, key_bits: int | None) -> tuple[Tensor, Tensor]:
        """Sort each row of `keys [R, N]` stably: the values, and their int64 indices."""

    def cat(self, tensors: Sequence[Tensor], dim: int, out: Tensor) -> None:
        """Write `tensors` into `out`, one after the other along `dim >= 0`, in `out`'s dtype."""

    def top_k(self, scores: Tensor, k: int) -> Tensor:
        """The int64 columns of each row's `k` highest scores, best first.

        The lower column wins a tie and NaN counts as -inf, so the columns are always distinct and valid.
        """

    def plan(self, expert_ids: Tensor, num_experts: int) -> Plan:
        """Sort the slots of `expert_ids [T, K]` stably by expert."""

    def gather(self, x: Tensor, index: Tensor, scale: Tensor | None = None) -> Tensor:
        """`x[index] * scale[:, None]`, with a row of zeros for an index outside `x`."""

    def combine(
        self, rows: Tensor, inverse: Tensor, weights: Tensor | None, add_to: Tensor | None = None
    ) -> Tensor:
        """The sum over k of `weights[t, k] * rows[inverse[t, k]]`, skipping an index outside `rows`.

        With `add_to`, a contiguous tensor of the sum's type, the sum is added to that and it is returned.
        """

    def groups(self, group_ends: Tensor, rows: int, zero_rest: bool = False) -> Groups:
        """Prepare running totals for the matmuls: each is held between the one before it and `rows`.

        Slice-M leaves the rows past the last group unwritten, or with `zero_rest` makes them zeros.
        """

    def slice_m(
        self,
        a: Tensor,
        b: Tensor,
        groups: Groups,
        *,
        tokens: Tensor | None = None,
        bias: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Each group's rows of `a [R, K]`, or of `a[tokens]`, times `b[g] [K, N]` plus `bias[g]`."""

    def slice_k(
        self,
        a: Tensor,
        b: Tensor,
        groups: Groups,
        out: Tensor,
        *,
        tokens: Tensor | None = None,
        add: Tensor | None = None,
    ) -> None:
        """`out[g] [M, N]` = `a [R, M]`, or `a[tokens]`, transposed, times `b [R, N]`, over the group's rows.

        Where the bool `add[g]` is set, the product is added to what `out[g]` holds.
        """

    def up(
        self,
        x: Tensor,
        weight: Tensor,
        groups: Groups,
        activation: Activation,
        *,
        tokens: Tensor,
        bias: Tensor | None,
        keep_pre: bool,
    ) -> tuple[Tensor | None, Tensor]:
        """`pre` = slice-M of `x[tokens]`, returned only if kept, and `activation(pre)`."""

    def d_act(
        self,
        d_out: Tensor,
        weight: Tensor,
        groups: Groups,
        activation: Activation,
        *,
        tokens: Tensor,
        pre: Tensor,
        scale: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Take `d` = slice-M of `d_out[tokens]` back through `scale[:, None] * activation(pre)`.

        Returns the gradient of `pre`, that product itself, and the gradient of `scale [R]` in the sum's type.
        """

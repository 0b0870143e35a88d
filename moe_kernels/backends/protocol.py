"""What a back end implements. Arguments arrive checked, with any strides, and nothing here knows autograd.

A slot is one of a token's K choices of expert, numbered t * K + k. Rows are the slots in expert order.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from moe_kernels.backends.activation import IDENTITY, Activation
from moe_kernels.backends.routing import FusedRouting
from moe_kernels.backends.transfers import Peers, Transfers
from moe_kernels.quant.e4m3 import Scaled
from moe_kernels.quant.encoded import Encoded

Operand = Tensor | Encoded  # a matmul's input: plain numbers, or a format's with their scales


class Plan(NamedTuple):
    """Where each slot goes. All int32 and contiguous; slots without an expert sort last."""

    order: Tensor  # [T * K]   row -> slot
    tokens: Tensor  # [T * K]  row -> token, or -1 past the last group
    inverse: Tensor  # [T, K]  slot -> row, or -1 for no expert
    group_ends: Tensor  # [E]  running totals of the rows per expert


class Groups(NamedTuple):
    """`group_ends` as one back end's matmuls read them. `Backend.groups` makes it."""

    table: Tensor
    zero_rest: bool


class Product(NamedTuple):
    """A slice-M product: for each group g's rows, `a[tokens] @ b[g] + low_a @ low_b[g] + bias[g]`.

    The low-rank term is an adapter's. Its factors have the result's dtype, and its rank is a multiple of 8.
    """

    a: Tensor  # [R, K], or [T, K] with `tokens`
    b: Operand  # [G, K, N]
    tokens: Tensor | None = None  # [R]
    bias: Tensor | None = None  # [G, N]
    low_a: Tensor | None = None  # [R, rank], never gathered
    low_b: Tensor | None = None  # [G, rank, N]

    @property
    def rows(self) -> int:
        """R."""
        return (self.a if self.tokens is None else self.tokens).shape[0]


class ScaledProduct(NamedTuple):
    """`Product` with its two large operands in FP8, both contiguous along the sum."""

    a: Scaled  # [R, K], or [T, K] with `tokens`
    b: Scaled  # [G, N, K]
    tokens: Tensor | None = None
    bias: Tensor | None = None
    low_a: Tensor | None = None
    low_b: Tensor | None = None

    @property
    def rows(self) -> int:
        """R."""
        return (self.a.data if self.tokens is None else self.tokens).shape[0]


class Partners(NamedTuple):
    """The scales `[T, 1]` of what d act's results will meet in the weights' gradients; see `quant.e4m3`."""

    x: Tensor | None  # for the gradient of `pre`, which without them stays in `pre`'s dtype
    d_out: Tensor  # for the weighted activation
    tokens: Tensor | None  # [R], unless T = R


class Destination(NamedTuple):
    """Where slice-K's products go: `out[g] = factor * product`, or `+=` where `add[g]` is set."""

    out: Tensor  # [G, M, N], of any float dtype
    add: Tensor | None = None  # [G] bool
    factor: float = 1.0


def shorten(plan: Plan, rows: int) -> Plan:
    """The plan of the first `rows` rows. A slot whose row lies past them then counts as having no expert."""
    return plan._replace(order=plan.order[:rows], tokens=plan.tokens[:rows])


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of `dtype` are summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


class Fp8Kernels(Protocol):
    """The kernels of FP8 training. A scale needs its whole row, so the activation belongs to the casts."""

    def encode(
        self,
        x: Tensor,
        activation: Activation = IDENTITY,
        partner: Tensor | None = None,
        tokens: Tensor | None = None,
    ) -> Scaled:
        """`e4m3.encode(activation(x), partner[tokens])` for rows `[R, K]`, or a stack `[G, N, K]` alone.

        Rows past the last group, as a plan's `tokens` mark them, may be left unwritten.
        """

    def decode(self, x: Scaled, dtype: torch.dtype) -> Tensor:
        """The numbers that rows `[R, K]` stand for."""

    def d_act(
        self, d: Tensor, pre: Tensor, row_weights: Tensor, activation: Activation, partners: Partners
    ) -> tuple[Scaled | Tensor, Scaled, Tensor]:
        """`Backend.d_act` from its finished product `d`. With `partners.x` it skips rows like `encode`."""

    def slice_m(self, product: ScaledProduct, groups: Groups, dtype: torch.dtype) -> Tensor:
        """As in `Backend`."""

    def slice_k(
        self, a: Scaled, b: Scaled, groups: Groups, to: Destination, tokens: Tensor | None = None
    ) -> None:
        """As in `Backend`. `b` is rounded again unless `a`'s scales were its partner, or the reverse."""


class Backend(Protocol):
    """The kernels. Every result is a new contiguous tensor unless a place for it is given."""

    @property
    def fp8(self) -> Fp8Kernels:
        """Only for a back end that was chosen for the dtype `e4m3.DTYPE`."""

    @property
    def routing(self) -> FusedRouting | None:
        """Without them, the router runs as separate ops round `top_k`."""

    def compile_ahead(self, work: Callable[[], object]) -> None:
        """Compile, side by side, the kernels that `work` would launch. None runs, so its results are void."""

    def replay(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """`work(*arguments)`, or the same kernels as an earlier call with tensors that were laid out alike.

        So `work` must do nothing but compute tensors from its arguments: tensors, dicts of them, and hashable
        settings. It may empty the dicts.
        """

    def sort(self, keys: Tensor, descending: bool, key_bits: int | None) -> tuple[Tensor, Tensor]:
        """Sort `keys [N]`, or each row of `keys [R, N]`, stably: the values, and their int64 indices."""

    def cat(self, tensors: Sequence[Tensor], dim: int, out: Tensor) -> None:
        """Write `tensors` into `out`, one after the other along `dim >= 0`, in `out`'s dtype."""

    def top_k(self, scores: Tensor, k: int) -> Tensor:
        """The int64 columns of each row's `k` highest scores, best first.

        The lower column wins a tie and NaN counts as -inf, so the columns are always distinct and valid.
        """

    def plan(self, expert_ids: Tensor, num_experts: int) -> Plan:
        """Sort the slots of `expert_ids [T, K]` stably by expert."""

    def plan_transfers(self, expert_ids: Tensor, peers: Peers) -> Transfers:
        """Give each token of `expert_ids [T, K]` a row for each rank that holds one of its experts."""

    def gather(self, x: Tensor, index: Tensor, factors: Tensor | None = None) -> Tensor:
        """`x[index] * factors[:, None]`, with a row of zeros for an index outside `x`."""

    def combine(
        self, rows: Tensor, inverse: Tensor, topk_weights: Tensor | None, add_to: Tensor | None = None
    ) -> Tensor:
        """The sum over k of `topk_weights[t, k] * rows[inverse[t, k]]`, skipping an index outside `rows`.

        With `add_to`, a contiguous tensor of the sum's type, the sum goes on from that, which is returned.
        """

    def groups(self, group_ends: Tensor, rows: int, zero_rest: bool = False) -> Groups:
        """Prepare running totals for the matmuls: each is held between the one before it and `rows`.

        Slice-M leaves the rows past the last group unwritten, or with `zero_rest` takes their product as 0.
        """

    def slice_m(self, product: Product, groups: Groups, out_dtype: torch.dtype | None = None) -> Tensor:
        """The product, `[R, N]`."""

    def up(
        self, product: Product, groups: Groups, activation: Activation, keep_pre: bool
    ) -> tuple[Tensor | None, Tensor]:
        """The product `pre`, returned only if kept, and `activation(pre)`."""

    def d_act(
        self, product: Product, groups: Groups, activation: Activation, pre: Tensor, row_weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Take the product, which has no bias, back through `row_weights[:, None] * activation(pre)`.

        Returns the gradient of `pre`, that weighted activation, and the gradient of `row_weights [R]` in the
        sum's type.
        """

    def slice_k(
        self, a: Tensor, b: Tensor, groups: Groups, to: Destination, tokens: Tensor | None = None
    ) -> None:
        """Each group's rows of `a [R, M]`, or of `a[tokens]`, transposed, times its rows of `b [R, N]`."""

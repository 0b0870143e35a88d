"""The fused step in terms of a back end's kernels. The method is SonicMoE's (arXiv 2512.14080)."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from moe_kernels.backends.activation import Activation
from moe_kernels.backends.protocol import Backend, Groups, Plan, shorten, sum_dtype


class Inputs(NamedTuple):
    """The differentiable inputs of `expert_ffn`, with the tokens in one axis."""

    x: Tensor
    weights: Tensor
    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None


Gradients = dict[str, Tensor]  # name in `Inputs` -> its gradient; only those asked for


def new_gradient(like: Tensor) -> Tensor:
    """An unwritten gradient. A transposed weight's is transposed too, or autograd would copy it."""
    if like.dim() == 3 and like.stride(2) != 1 and like.stride(1) == 1:
        return like.new_empty(like.mT.shape).mT
    return like.new_empty(like.shape)


def make_plan(kernels: Backend, expert_ids: Tensor, experts: int, rows: int) -> Plan:
    """The plan of the first `rows` rows."""
    plan = kernels.plan(expert_ids, experts)
    return shorten(plan, rows) if rows < expert_ids.numel() else plan


def row_major(d_out: Tensor) -> Tensor:
    """Copy a gradient whose rows are strided, such as the expanded one of a sum: two matmuls gather it."""
    return d_out if d_out.stride(1) == 1 and d_out.stride(0) else d_out.contiguous()


def to_rows(kernels: Backend, weights: Tensor, plan: Plan) -> Tensor:
    """A value for each slot, `[T, K]` -> for each row."""
    return kernels.gather(weights.reshape(-1, 1), plan.order).view(-1)


def to_slots(kernels: Backend, values: Tensor, plan: Plan) -> Tensor:
    """A value for each row -> for each slot, `[T, K]`, with 0 for those without an expert."""
    return kernels.combine(values.unsqueeze(1), plan.inverse.view(-1, 1), None).view(plan.inverse.shape)


class Step:
    """The work on the rows of one plan: all of a batch's rows, or one slice of them.

    Args:
        total: a running sum that every slice adds to: of the result in forward, of x's gradient in backward.
        add: `[E]` bool: the experts whose gradients are added to, because another slice starts them.
        groups: the plan's, if an earlier step has made them.
    """

    def __init__(
        self,
        kernels: Backend,
        inputs: Inputs,
        activation: Activation,
        plan: Plan,
        total: Tensor | None = None,
        add: Tensor | None = None,
        groups: Groups | None = None,
    ) -> None:
        self.kernels, self.inputs, self.activation, self.plan = kernels, inputs, activation, plan
        self.total, self.add = total, add
        self.groups = kernels.groups(plan.group_ends, plan.tokens.shape[0]) if groups is None else groups

    def forward(self, keep_pre: bool) -> tuple[Tensor, Tensor | None]:
        """The result, and the pre-activations if kept."""
        kernels, groups, (_, tokens, inverse, _) = self.kernels, self.groups, self.plan
        x, weights, gate_up, down, up_bias, down_bias = self.inputs
        pre, act = kernels.up(
            x, gate_up.mT, groups, self.activation, tokens=tokens, bias=up_bias, keep_pre=keep_pre
        )
        rows = kernels.slice_m(act, down.mT, groups, bias=down_bias)
        del act
        return kernels.combine(rows, inverse, weights, self.total), pre

    def recompute(self) -> Tensor:
        """The pre-activations alone."""
        x, _, gate_up, _, bias, _ = self.inputs
        return self.kernels.slice_m(x, gate_up.mT, self.groups, tokens=self.plan.tokens, bias=bias)

    def backward_down(self, d_out: Tensor, pre: Tensor, wanted: Sequence[str], grads: Gradients) -> Tensor:
        """Put the wanted gradients of `weights`, `down` and `down_bias` in `grads`; return `pre`'s."""
        kernels, weights = self.kernels, self.inputs.weights
        d_pre, d_scale = self.backward_rows(d_out, pre, to_rows(kernels, weights, self.plan), wanted, grads)
        if "weights" in wanted:
            grads["weights"] = to_slots(kernels, d_scale, self.plan)
        return d_pre

    def backward_rows(
        self, d_out: Tensor, pre: Tensor, scale: Tensor, wanted: Sequence[str], grads: Gradients
    ) -> tuple[Tensor, Tensor]:
        """`backward_down` with the weights by row, as `scale`. Returns the gradients of `pre` and of that."""
        kernels, groups, tokens, add = self.kernels, self.groups, self.plan.tokens, self.add
        *_, down, _, bias = self.inputs
        d_pre, scaled_act, d_scale = kernels.d_act(
            d_out, down, groups, self.activation, tokens=tokens, pre=pre, scale=scale
        )
        if "down" in wanted:
            kernels.slice_k(d_out, scaled_act, groups, self._buffer("down", grads), tokens=tokens, add=add)
        if "down_bias" in wanted:
            d_bias = self._buffer("down_bias", grads)[:, :, None]
            kernels.slice_k(d_out, scale.to(d_out.dtype)[:, None], groups, d_bias, tokens=tokens, add=add)
        if "weights" in wanted and bias is not None:
            wide = sum_dtype(d_out.dtype)
            d_scale += kernels.slice_m(d_out, bias[:, :, None], groups, tokens=tokens, out_dtype=wide)[:, 0]
        return d_pre, d_scale

    def backward_up(self, d_pre: Tensor, wanted: Sequence[str], grads: Gradients) -> None:
        """Put the wanted gradients of `x`, `gate_up` and `gate_up_bias` in `grads`."""
        kernels, groups, (_, tokens, inverse, _) = self.kernels, self.groups, self.plan
        x, _, gate_up, *_ = self.inputs
        if "x" in wanted:  # first, so that its rows are freed before the largest gradient exists
            grads["x"] = kernels.combine(kernels.slice_m(d_pre, gate_up, groups), inverse, None, self.total)
        if "gate_up" in wanted:  # transposed, because slice-K gathers only its first operand
            kernels.slice_k(x, d_pre, groups, self._buffer("gate_up", grads).mT, tokens=tokens, add=self.add)
        if "gate_up_bias" in wanted:
            d_bias = self._buffer("gate_up_bias", grads)[:, :, None]
            kernels.slice_k(d_pre, d_pre.new_ones(len(d_pre), 1), groups, d_bias, add=self.add)

    def _buffer(self, name: str, grads: Gradients) -> Tensor:
        if name not in grads:
            grads[name] = new_gradient(getattr(self.inputs, name))
        return grads[name]

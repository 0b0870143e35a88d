"""The step and its gradients, in a back end's kernels. The method is SonicMoE's (arXiv 2512.14080).

The step's tensors go by name, and so do their gradients:

    x, topk_weights                   the tokens and their routing weights; sorted rows have one each, or none
    group_ends                        with order, tokens and inverse a `Plan`; alone, it marks sorted rows
    up.weight, up.bias, up.a, up.b    a projection, and the same for down
    up.part0, up.part1, ...           what the matmuls read in the weight's place: a cast, or a format's parts
    pre, up.low, down.low             kept for backward: the pre-activations, and the adapters' narrow rows

Without `down` the step ends at the pre-activations, and without `up` it starts from the activations in `x`.
A gate that no kernel has runs between those two halves.
"""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from moe_kernels.backends import get_backend
from moe_kernels.backends.activation import Activation
from moe_kernels.backends.protocol import Destination, Groups, Operand, Product, sum_dtype
from moe_kernels.experts.projection import GradientSink
from moe_kernels.ops.permutation import as_matrix, with_shape
from moe_kernels.quant.encoded import Encoded

Tensors = dict[str, Tensor]
Sinks = dict[str, GradientSink]  # by the name of the weight whose gradient they take


class Options(NamedTuple):
    """What a step needs besides tensors, in types that an op's schema can carry."""

    backend: str
    keep: bool  # keep what backward needs; otherwise backward computes it again, in slices
    low_memory: bool
    up_format: str  # of the weight's parts; empty for plain numbers
    down_format: str
    up_factor: float  # of the projection's gradients
    down_factor: float
    activation: Activation


class Rows(NamedTuple):
    """`values[tokens]`, gathered only inside a matmul; or `values` itself."""

    values: Tensor
    tokens: Tensor | None = None


class Linear(NamedTuple):
    """A projection as the matmuls read it."""

    name: str
    weight: Operand
    bias: Tensor | None
    a: Tensor | None
    b: Tensor | None
    factor: float

    @classmethod
    def read(cls, name: str, tensors: Tensors, format: str, factor: float) -> "Linear | None":
        """The projection of that name, if the step has it."""
        if (plain := tensors.get(f"{name}.weight")) is None:
            return None
        weight: Operand = tensors.get(f"{name}.part0", plain)
        if format:
            parts = tuple(part for key, part in tensors.items() if key.startswith(f"{name}.part"))
            weight = Encoded(format, parts, tuple(plain.shape), tensors["x"].dtype)
        bias, a, b = tensors.get(f"{name}.bias"), tensors.get(f"{name}.a"), tensors.get(f"{name}.b")
        return cls(name, weight, bias, a, b, factor)


def new_gradient(like: Tensor) -> Tensor:
    """An unwritten gradient. A transposed weight's is transposed too, or autograd would copy it."""
    if like.dim() == 3 and like.stride(2) != 1 and like.stride(1) == 1:
        return like.new_empty(like.mT.shape).mT
    return like.new_empty(like.shape)


class Step:
    """The work on all of a batch's rows, or on one slice of them. Backward fills `grads` with those wanted.

    Args:
        groups: those that forward made, for its backward.

    Attributes:
        total: in a slice, what its share of the result goes into; in backward, its share of x's gradient.
        add: in a slice, `[E]` bool: the experts whose gradients an earlier slice has begun.
    """

    total: Tensor | None = None
    add: Tensor | None = None

    def __init__(
        self,
        tensors: Tensors,
        options: Options,
        wanted: Collection[str] = (),
        sinks: Sinks | None = None,
        groups: Groups | None = None,
    ) -> None:
        self.tensors, self.options, self.wanted, self.sinks = tensors, options, wanted, sinks or {}
        self.grads: Tensors = {}
        self.x, self.tokens = as_matrix(tensors["x"]), tensors.get("tokens")
        self.rows = (self.x if self.tokens is None else self.tokens).shape[0]
        self.up = Linear.read("up", tensors, options.up_format, options.up_factor)
        self.down = Linear.read("down", tensors, options.down_format, options.down_factor)
        self.kernels = get_backend(options.backend, self.x.device, self.x.dtype)
        # Rows past the last group need be zeros only where a caller sees rows.
        zero_rest = self.tokens is None or self.up is None or self.down is None
        self.groups = groups or self.kernels.groups(tensors["group_ends"], self.rows, zero_rest)

    def forward(self) -> tuple[Tensor, Tensors]:
        """The result, and what is kept."""
        kernels, groups, options, act = self.kernels, self.groups, self.options, self.x
        kept: Tensors = {}
        if self.up is not None:
            product = self._product(self.up, Rows(self.x, self.tokens), kept)
            if self.down is None:
                return kernels.slice_m(product, groups), kept
            pre, act = kernels.up(product, groups, options.activation, options.keep)
            if pre is not None:
                kept["pre"] = pre
        assert self.down is not None
        rows = kernels.slice_m(self._product(self.down, Rows(act), kept), groups)
        del act
        out = self._combine(rows, self.tensors.get("topk_weights"))
        return out if self.up is None else with_shape(out, self.tensors["x"].shape), kept

    def recompute(self) -> None:
        """Make the pre-activations, which forward did not keep."""
        assert self.up is not None
        product = self._product(self.up, Rows(self.x, self.tokens), self.tensors)
        self.tensors["pre"] = self.kernels.slice_m(product, self.groups)

    def backward_down(self, d_out: Tensor) -> Tensor:
        """Through the combine, down and the activation. Returns the gradient of the pre-activations."""
        d_pre, d_row_weights = self.backward_rows(d_out, self.row_weights())
        self.set_topk_gradient(d_row_weights)
        return d_pre

    def backward_rows(self, d_out: Tensor, row_weights: Tensor) -> tuple[Tensor, Tensor]:
        """`backward_down` with a routing weight for each row, whose gradients it returns too."""
        kernels, groups, down, d_rows = self.kernels, self.groups, self.down, Rows(d_out, self.tokens)
        assert down is not None
        product = self._transposed_product(down, d_rows)
        # `pre` is let go here, so that it is freed before the largest gradient exists.
        d_pre, weighted_act, d_row_weights = kernels.d_act(
            product, groups, self.options.activation, self.tensors.pop("pre", self.x), row_weights
        )
        self._parameter_gradient(down, "weight", d_rows, Rows(weighted_act))
        if "down.bias" in self.wanted:
            self._parameter_gradient(down, "bias", d_rows, Rows(row_weights.to(d_out.dtype)[:, None]))
        if down.a is not None and product.low_a is not None:
            if (low := self.tensors.get("down.low")) is not None:
                weighted_low = (low * row_weights[:, None]).to(low.dtype)
            else:
                weighted_low = kernels.slice_m(Product(weighted_act, down.a.mT), groups)
            self._parameter_gradient(down, "a", Rows(product.low_a), Rows(weighted_act))
            self._parameter_gradient(down, "b", d_rows, Rows(weighted_low))
        if down.bias is not None and "topk_weights" in self.wanted:
            with_bias = Product(d_out, down.bias[:, :, None], self.tokens)
            d_row_weights += kernels.slice_m(with_bias, groups, d_row_weights.dtype)[:, 0]
        return d_pre, d_row_weights

    def backward_up(self, d_pre: Tensor) -> None:
        """Through up, to the tokens."""
        up, x, d_rows = self.up, Rows(self.x, self.tokens), Rows(d_pre)
        assert up is not None
        product = self._transposed_product(up, d_rows)
        if "x" in self.wanted:  # first, so that its rows are freed before the largest gradient exists
            d_x = self._combine(self.kernels.slice_m(product, self.groups), None)
            self.grads["x"] = with_shape(d_x, self.tensors["x"].shape)
        self._parameter_gradient(up, "weight", d_rows, x)
        if "up.bias" in self.wanted:
            self._parameter_gradient(up, "bias", d_rows, Rows(d_pre.new_ones(self.rows, 1)))
        if product.low_a is not None:
            self._parameter_gradient(up, "a", Rows(product.low_a), x)
            self._parameter_gradient(up, "b", d_rows, Rows(self.tensors["up.low"]))

    def row_weights(self) -> Tensor:
        """Each row's routing weight."""
        if (weights := self.tensors.get("topk_weights")) is None:
            return self.x.new_ones(self.rows, dtype=sum_dtype(self.x.dtype))
        if self.tokens is not None:
            weights = self.kernels.gather(weights.reshape(-1, 1), self.tensors["order"]).view(-1)
        if self.groups.zero_rest:  # the weight of a row without an expert may be NaN
            numbers = torch.arange(self.rows, device=weights.device)
            weights = weights.where(numbers < self.tensors["group_ends"].max(), 0)
        return weights

    def set_topk_gradient(self, by_row: Tensor) -> None:
        """Take the gradient of `row_weights` back to the slots. One without an expert gets 0."""
        if "topk_weights" in self.wanted:
            if self.tokens is not None:
                by_row = self.kernels.combine(by_row[:, None], self.tensors["inverse"].view(-1, 1), None)
            weights = self.tensors["topk_weights"]
            self.grads["topk_weights"] = by_row.view(weights.shape).to(weights.dtype)

    def _product(self, linear: Linear, rows: Rows, kept: Tensors) -> Product:
        """The projection of `rows`."""
        if linear.a is None or linear.b is None:
            return Product(rows.values, linear.weight.mT, rows.tokens, linear.bias)
        low = self.kernels.slice_m(Product(rows.values, linear.a.mT, rows.tokens), self.groups)
        kept[f"{linear.name}.low"] = low
        return Product(rows.values, linear.weight.mT, rows.tokens, linear.bias, low, linear.b.mT)

    def _transposed_product(self, linear: Linear, d: Rows) -> Product:
        """The gradient of the projection's input, from `d`, that of its result."""
        if linear.b is None:
            return Product(d.values, linear.weight, d.tokens)
        d_low = self.kernels.slice_m(Product(d.values, linear.b, d.tokens), self.groups)
        return Product(d.values, linear.weight, d.tokens, None, d_low, linear.a)

    def _combine(self, rows: Tensor, topk_weights: Tensor | None) -> Tensor:
        """Rows -> tokens. Sorted rows are their own tokens."""
        if self.tokens is not None:
            return self.kernels.combine(rows, self.tensors["inverse"], topk_weights, self.total)
        if topk_weights is not None:
            rows.mul_(self.row_weights()[:, None])
        return rows if self.total is None else self.total.copy_(rows)

    def _parameter_gradient(self, linear: Linear, part: str, d: Rows, inputs: Rows) -> None:
        """For each expert, `d` transposed times `inputs`, if that gradient is wanted."""
        if (name := f"{linear.name}.{part}") not in self.wanted:
            return
        kernels, groups, slice_add = self.kernels, self.groups, self.add  # a deferred job holds no more

        def write(out: Tensor, add: bool = False) -> None:
            adding = out.new_ones(len(out), dtype=torch.bool) if add else slice_add
            if inputs.tokens is None:
                kernels.slice_k(d.values, inputs.values, groups, Destination(out, adding, factor), d.tokens)
            else:  # slice-K gathers only its first operand
                kernels.slice_k(
                    inputs.values, d.values, groups, Destination(out.mT, adding, factor), inputs.tokens
                )

        sink, factor = self.sinks.get(name), linear.factor
        if sink is not None and sink.buffer is not None:
            write(sink.buffer, sink.add)
        elif sink is not None and sink.defer is not None and slice_add is None:
            sink.defer(torch.no_grad()(write))
        else:
            if name not in self.grads:
                self.grads[name] = new_gradient(self.tensors[name])
            write(self.grads[name][:, :, None] if part == "bias" else self.grads[name])

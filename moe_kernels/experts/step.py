"""The step and its gradients, in a back end's kernels. The method is SonicMoE's (arXiv 2512.14080).

The step's tensors go by name, and so do their gradients:

    x, topk_weights                   the tokens and their routing weights; sorted rows have one each, or none
    group_ends                        with order, tokens and inverse a `Plan`; alone, it marks sorted rows
    expert_ids, table                 what the plan and the groups' table are made from, and that table
    up.weight, up.bias, up.a, up.b    a projection, and the same for down
    up.part0, up.part1, ...           what the matmuls read in the weight's place: a cast, or a format's parts
    up.weight.buffer                  where a caller wants the weight's gradient
    pre, up.low, down.low             kept for backward: the pre-activations, and the adapters' narrow rows
    x_data, x_scales, d_pre_scales    in FP8: the cast of x, and the scales of pre's gradient
    up.cast_data, up.cast_scales      in FP8: the weight's cached cast; up.cast_t_* are its transpose's

Without `down` the step ends at the pre-activations, and without `up` it starts from the activations in `x`.
A gate that no kernel has runs between those two halves.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_kernels.backends import get_backend
from moe_kernels.backends.activation import IDENTITY, Activation
from moe_kernels.backends.protocol import (
    Backend,
    Destination,
    Groups,
    Operand,
    Partners,
    Product,
    ScaledProduct,
    sum_dtype,
)
from moe_kernels.experts.fp8 import cast_name, cast_weight, get_fp8_backend
from moe_kernels.ops.permutation import as_matrix, with_shape
from moe_kernels.quant.e4m3 import Scaled
from moe_kernels.quant.encoded import Encoded

Tensors = dict[str, Tensor]
# Weights whose gradients do not go to autograd: "write" or "add" each to its buffer, or "defer" it.
Deliveries = tuple[tuple[str, str], ...]
_LINEAR_NAMES = {n: [f"{n}.{part}" for part in ("weight", "part0", "bias", "a", "b")] for n in ("up", "down")}


class Options(NamedTuple):
    """What a step needs besides tensors, in types that an op's schema can carry."""

    backend: str
    keep: bool  # keep what backward needs; otherwise backward computes it again, in slices
    low_memory: bool
    fp8: bool
    up_format: str  # of the weight's parts; empty for plain numbers
    down_format: str
    up_factor: float  # of the projection's gradients
    down_factor: float
    activation: Activation


class Rows(NamedTuple):
    """`values[tokens]`, gathered only inside a matmul; or `values` itself.

    In FP8 the weight's matmuls read `scaled`, and only those of a bias or an adapter read `values`.
    """

    values: Tensor
    tokens: Tensor | None = None
    scaled: Scaled | None = None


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
        plain, weight, bias, a, b = map(tensors.get, _LINEAR_NAMES[name])
        if plain is None:
            return None
        if format:
            parts = tuple(part for key, part in tensors.items() if key.startswith(f"{name}.part"))
            return cls(
                name, Encoded(format, parts, tuple(plain.shape), tensors["x"].dtype), bias, a, b, factor
            )
        return cls(name, plain if weight is None else weight, bias, a, b, factor)


class GradientProduct(NamedTuple):
    """The matmul that gives a parameter's gradient: for each expert, `d` transposed times `inputs`."""

    kernels: Backend
    groups: Groups
    d: Rows
    inputs: Rows
    factor: float

    def write(self, out: Tensor, add: Tensor | None) -> None:
        """`out` and `add` are those of a `Destination`."""
        a, b = self.d, self.inputs
        if b.tokens is not None:  # slice-K gathers only its first operand
            a, b, out = b, a, out.mT
        to = Destination(out, add, self.factor)
        if a.scaled is None or b.scaled is None:
            self.kernels.slice_k(a.values, b.values, self.groups, to, a.tokens)
        else:
            self.kernels.fp8.slice_k(a.scaled, b.scaled, self.groups, to, a.tokens)

    @torch.no_grad()
    def deliver(self, buffer: Tensor, add: bool = False) -> None:
        """Write to a caller's buffer, or add to it."""
        self.write(buffer, buffer.new_ones(len(buffer), dtype=torch.bool) if add else None)


def kernels_for(x: Tensor, options: Options) -> Backend:
    """The back end of a step on those tokens."""
    if options.fp8:
        return get_fp8_backend(options.backend, x.device)
    return get_backend(options.backend, x.device, x.dtype)


def make_plan(tensors: Tensors, options: Options) -> Tensors:
    """The plan of the step's `expert_ids`, if it has those."""
    if (ids := tensors.get("expert_ids")) is None:
        return {}
    kernels = get_backend(options.backend, ids.device, tensors["x"].dtype)
    return kernels.plan(ids, tensors["up.weight"].shape[0])._asdict()


def new_gradient(like: Tensor) -> Tensor:
    """An unwritten gradient. A transposed weight's is transposed too, or autograd would copy it."""
    if like.dim() == 3 and like.stride(2) != 1 and like.stride(1) == 1:
        return like.new_empty(*like.mT.shape).mT
    return like.new_empty(*like.shape)  # torch parses a `Size` three times as slowly


class Step:
    """The work on all of a batch's rows, or on one slice of them. Backward fills `grads` with those wanted.

    Attributes:
        grads: by name, a tensor; or for a deferred gradient, its `GradientProduct`.
        total: in a slice, what its share of the result goes into; in backward, its share of x's gradient.
        add: in a slice, `[E]` bool: the experts whose gradients an earlier slice has begun.
        casts: in a slice, the FP8 weights that earlier slices have made.
    """

    total: Tensor | None = None
    add: Tensor | None = None
    casts: dict[str, Scaled] | None = None

    def __init__(
        self, tensors: Tensors, options: Options, wanted: Collection[str] = (), deliveries: Deliveries = ()
    ) -> None:
        self.tensors, self.options, self.wanted, self.deliveries = tensors, options, wanted, deliveries
        self.kernels = kernels_for(tensors["x"], options)
        self.grads: dict[str, Any] = {}
        self.x, self.tokens = as_matrix(tensors["x"]), tensors.get("tokens")
        self.rows = (self.x if self.tokens is None else self.tokens).shape[0]
        self.up = Linear.read("up", tensors, options.up_format, options.up_factor)
        self.down = Linear.read("down", tensors, options.down_format, options.down_factor)
        # Rows past the last group need be zeros only where a caller sees rows.
        zero_rest = self.tokens is None or self.up is None or self.down is None
        if "table" in tensors:
            self.groups = Groups(tensors["table"], zero_rest)
        else:
            self.groups = self.kernels.groups(tensors["group_ends"], self.rows, zero_rest)

    def forward(self) -> tuple[Tensor, Tensors]:
        """The result, and what is kept."""
        kept: Tensors = {}
        if self.down is None:
            return self._slice_m(self._product(self.up, self.inputs(), kept)), kept
        act = self.inputs() if self.up is None else self._activate(kept)
        rows = self._slice_m(self._product(self.down, act, kept))
        del act
        out = self._combine(rows, self.tensors.get("topk_weights"))
        return out if self.up is None else with_shape(out, self.tensors["x"].shape), kept

    def recompute(self) -> None:
        """Make the pre-activations, which forward did not keep."""
        self.tensors["pre"] = self._slice_m(self._product(self.up, self.inputs(), self.tensors))

    def backward_down(self, d_out: Tensor) -> Tensor | Scaled:
        """Through the combine, down and the activation. Returns the gradient of the pre-activations."""
        d_pre, d_row_weights = self.backward_rows(self.output_gradient(d_out), self.row_weights())
        self.set_topk_gradient(d_row_weights)
        return d_pre

    def backward_rows(self, d_rows: Rows, row_weights: Tensor) -> tuple[Tensor | Scaled, Tensor]:
        """`backward_down` with a routing weight for each row, whose gradients it returns too."""
        kernels, groups, down, d_out = self.kernels, self.groups, self.down, d_rows.values
        assert down is not None
        d_low = self._low_gradient(down, d_rows)
        d_pre, weighted_act, d_row_weights = self._d_act(down, d_rows, d_low, row_weights)
        self._parameter_gradient(down, "weight", d_rows, weighted_act)
        if "down.bias" in self.wanted:
            self._parameter_gradient(down, "bias", d_rows, Rows(row_weights.to(d_out.dtype)[:, None]))
        if down.a is not None and d_low is not None:
            if (low := self.tensors.get("down.low")) is not None:
                weighted_low = (low * row_weights[:, None]).to(low.dtype)
            else:
                weighted_low = kernels.slice_m(Product(weighted_act.values, down.a.mT), groups)
            self._parameter_gradient(down, "a", Rows(d_low), weighted_act)
            self._parameter_gradient(down, "b", d_rows, Rows(weighted_low))
        if down.bias is not None and "topk_weights" in self.wanted:
            with_bias = Product(d_out, down.bias[:, :, None], self.tokens)
            d_row_weights += kernels.slice_m(with_bias, groups, d_row_weights.dtype)[:, 0]
        return d_pre, d_row_weights

    def backward_up(self, d_pre: Tensor | Scaled) -> None:
        """Through up, to the tokens."""
        up, x = self.up, self.inputs()
        assert up is not None
        if isinstance(d_pre, Scaled):
            d_rows = self._scaled_rows(d_pre, read=up.a is not None or "up.bias" in self.wanted)
        elif x.scaled is not None:  # from an unfused gate
            d_rows = Rows(d_pre, None, self.kernels.fp8.encode(d_pre, IDENTITY, x.scaled.scales, x.tokens))
        else:
            d_rows = Rows(d_pre)
        d_low = self._low_gradient(up, d_rows)
        if "x" in self.wanted:  # first, so that its rows are freed before the largest gradient exists
            d_x = self._combine(self._slice_m(self._transposed_product(up, d_rows, d_low)), None)
            self.grads["x"] = with_shape(d_x, self.tensors["x"].shape)
        self._parameter_gradient(up, "weight", d_rows, x)
        if "up.bias" in self.wanted:
            self._parameter_gradient(up, "bias", d_rows, Rows(self.x.new_ones(self.rows, 1)))
        if d_low is not None:
            self._parameter_gradient(up, "a", Rows(d_low), x)
            self._parameter_gradient(up, "b", d_rows, Rows(self.tensors["up.low"]))

    def inputs(self) -> Rows:
        """The rows of x. The second half of a step has them in expert order already."""
        first, tokens = self.up or self.down, self.up and self.tokens
        if not self.options.fp8:
            return Rows(self.x, tokens)
        return self._scaled_rows(self.scaled_x(), tokens, read=first is not None and first.a is not None)

    def scaled_x(self) -> Scaled:
        """x in FP8. The caller or an earlier stage may have cast it."""
        if "x_data" not in self.tensors:
            self.tensors["x_data"], self.tensors["x_scales"], _ = self.kernels.fp8.encode(self.x)
        return Scaled(self.tensors["x_data"], self.tensors["x_scales"], self.x.shape[1])

    def output_gradient(self, d_out: Tensor) -> Rows:
        """The rows of the result's gradient."""
        return Rows(d_out, self.tokens, self.kernels.fp8.encode(d_out) if self.options.fp8 else None)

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
                by_row = self.kernels.combine(by_row.unsqueeze(1), self.tensors["inverse"].view(-1, 1), None)
            weights = self.tensors["topk_weights"]
            self.grads["topk_weights"] = by_row.view_as(weights).to(dtype=weights.dtype)

    def _activate(self, kept: Tensors) -> Rows:
        """Up and the activation."""
        product, options = self._product(self.up, self.inputs(), kept), self.options
        if isinstance(product, Product):
            pre, values = self.kernels.up(product, self.groups, options.activation, options.keep)
            act = Rows(values)
        else:
            pre = self._slice_m(product)
            scaled = self.kernels.fp8.encode(pre, options.activation, None, self.tokens)
            act = self._scaled_rows(scaled, read="down.a" in self.tensors)
        if options.keep and pre is not None:
            kept["pre"] = pre
        return act

    def _d_act(
        self, down: Linear, d: Rows, d_low: Tensor | None, row_weights: Tensor
    ) -> tuple[Tensor | Scaled, Rows, Tensor]:
        """As `Backend.d_act`. It lets `pre` go, so that it is freed before the largest gradient exists."""
        pre, activation = self.tensors.pop("pre", self.x), self.options.activation
        product = self._transposed_product(down, d, d_low)
        if isinstance(product, Product):
            d_pre, weighted_act, d_weights = self.kernels.d_act(
                product, self.groups, activation, pre, row_weights
            )
            return d_pre, Rows(weighted_act), d_weights
        partners = Partners(self.up and self.scaled_x().scales, product.a.scales, self.tokens)
        found = self.kernels.fp8.d_act(self._slice_m(product), pre, row_weights, activation, partners)
        return found[0], self._scaled_rows(found[1], read=down.a is not None), found[2]

    def _scaled_rows(self, scaled: Scaled, tokens: Tensor | None = None, *, read: bool) -> Rows:
        """Rows in FP8. Their values are decoded only if a bias's or an adapter's matmul will `read` them."""
        return Rows(self.kernels.fp8.decode(scaled, self.x.dtype) if read else scaled.data, tokens, scaled)

    def _scaled_weight(self, linear: Linear, transposed: bool) -> Scaled:
        name, weight = cast_name(linear.name, transposed), linear.weight.mT if transposed else linear.weight
        if f"{name}_data" in self.tensors:
            return Scaled(self.tensors[f"{name}_data"], self.tensors[f"{name}_scales"], weight.shape[2])
        casts = {} if self.casts is None else self.casts
        if name not in casts:
            casts[name] = cast_weight(self.kernels, weight)
        return casts[name]

    def _product(self, linear: Linear | None, rows: Rows, kept: Tensors) -> Product | ScaledProduct:
        """The projection of `rows`."""
        assert linear is not None
        low = low_b = None
        if linear.a is not None and linear.b is not None:
            low = self.kernels.slice_m(Product(rows.values, linear.a.mT, rows.tokens), self.groups)
            kept[f"{linear.name}.low"], low_b = low, linear.b.mT
        if rows.scaled is None:
            return Product(rows.values, linear.weight.mT, rows.tokens, linear.bias, low, low_b)
        return ScaledProduct(
            rows.scaled, self._scaled_weight(linear, False), rows.tokens, linear.bias, low, low_b
        )

    def _low_gradient(self, linear: Linear, d: Rows) -> Tensor | None:
        """The gradient of the adapter's narrow rows, from `d`, that of the projection's result."""
        return (
            None
            if linear.b is None
            else self.kernels.slice_m(Product(d.values, linear.b, d.tokens), self.groups)
        )

    def _transposed_product(self, linear: Linear, d: Rows, d_low: Tensor | None) -> Product | ScaledProduct:
        """The gradient of the projection's input."""
        if d.scaled is None:
            return Product(d.values, linear.weight, d.tokens, None, d_low, linear.a)
        return ScaledProduct(d.scaled, self._scaled_weight(linear, True), d.tokens, None, d_low, linear.a)

    def _slice_m(self, product: Product | ScaledProduct) -> Tensor:
        if isinstance(product, Product):
            return self.kernels.slice_m(product, self.groups)
        return self.kernels.fp8.slice_m(product, self.groups, self.x.dtype)

    def _combine(self, rows: Tensor, topk_weights: Tensor | None) -> Tensor:
        """Rows -> tokens. Sorted rows are their own tokens."""
        if self.tokens is not None:
            return self.kernels.combine(rows, self.tensors["inverse"], topk_weights, self.total)
        if topk_weights is not None:
            rows.mul_(self.row_weights()[:, None])
        return rows if self.total is None else self.total.copy_(rows)

    def _parameter_gradient(self, linear: Linear, part: str, d: Rows, inputs: Rows) -> None:
        """The `GradientProduct` of those rows, if that gradient is wanted."""
        if (name := f"{linear.name}.{part}") not in self.wanted:
            return
        product = GradientProduct(self.kernels, self.groups, d, inputs, linear.factor)
        delivery = dict(self.deliveries).get(name)
        if delivery == "add":
            product.deliver(self.tensors[f"{name}.buffer"], add=True)
        elif delivery == "write":
            product.write(self.tensors[f"{name}.buffer"], self.add)
        elif delivery == "defer" and self.add is None:  # a slice's rows are gone by the time of the job
            self.grads[name] = product
        else:
            if name not in self.grads:
                self.grads[name] = new_gradient(self.tensors[name])
            product.write(self.grads[name][:, :, None] if part == "bias" else self.grads[name], self.add)

"""A layer's experts as one value, which every host's reader makes and every dispatcher calls."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_kernels.backends import get_backend, requested_backend
from moe_kernels.backends.activation import IDENTITY, Activation
from moe_kernels.backends.protocol import Plan, shorten
from moe_kernels.experts.autograd import run
from moe_kernels.experts.fp8 import cast_tokens, cast_tokens_op, check_precision
from moe_kernels.experts.projection import Projection
from moe_kernels.experts.step import Options, Tensors
from moe_kernels.ops.checks import (
    FLOATS,
    INDICES,
    check_count,
    check_dtype,
    check_row_count,
    check_shapes,
    matmul_dtype,
)
from moe_kernels.ops.library import observed
from moe_kernels.ops.permutation import as_matrix, permute, plan_op, restore_shape, unpermute
from moe_kernels.quant.encoded import Encoded
from moe_kernels.quant.packed import operand

_RANK_MULTIPLE = 8  # 16 bytes, the least that the tuned kernels load


class Experts(NamedTuple):
    """The networks `down(activation(up(row)))`, one for each expert.

    Attributes:
        activation: an `Activation` is fused into the matmuls. Any other function of rows runs between them.
        post_norm: maps the results `[R, H]` and each one's expert `[R]` to what is summed in their place.
        low_memory: as in `expert_ffn`; it needs a fused activation.
        precision: as in `expert_ffn`.
    """

    up: Projection
    down: Projection
    activation: Activation | Callable[[Tensor], Tensor]
    post_norm: Callable[[Tensor, Tensor], Tensor] | None = None
    low_memory: bool = False
    precision: str | None = None

    def check(self, x: Tensor, expert_ids: Tensor, topk_weights: Tensor) -> torch.dtype:
        """Check the arguments of `routed`, and return the dtype in which it computes."""
        dtype = self._check(
            "x", x, "... H", expert_ids=(expert_ids, "... K"), weights=(topk_weights, "... K")
        )
        check_dtype("expert_ids", expert_ids.dtype, INDICES)
        check_dtype("weights", topk_weights.dtype, FLOATS)
        check_row_count("expert_ids", expert_ids.numel())
        return dtype

    def cast_tokens(self, x: Tensor) -> tuple[Tensor, ...]:
        """`x [T, H]` as the matmuls will read it: in FP8 its bytes and its scales, a row for each token."""
        if self.precision is None:
            return ()
        x = x.detach().to(matmul_dtype(x=x))
        return (cast_tokens_op if observed(x) else cast_tokens)(x, requested_backend())

    def routed(
        self,
        x: Tensor,
        expert_ids: Tensor,
        topk_weights: Tensor,
        max_rows: int | None = None,
        cast: tuple[Tensor, ...] = (),
    ) -> Tensor:
        """`expert_ffn`. Given the `cast` from `cast_tokens`, it reads nothing of `x` but shape and dtype."""
        dtype = self.check(x, expert_ids, topk_weights)
        x = x.to(dtype=dtype)
        if max_rows is not None:
            check_count("max_rows", max_rows, least=0)
        count, backend, ids = self.up.weight.shape[0], requested_backend(), as_matrix(expert_ids)
        given = {"x_data": cast[0].contiguous(), "x_scales": cast[1].contiguous()} if cast else {}
        if self.post_norm is not None:
            rows, plan = permute(x, expert_ids, count)
            given = {name: part.index_select(0, plan.tokens.clamp(min=0)) for name, part in given.items()}
            rows = self._run({"x": rows, "group_ends": plan.group_ends, **given})
            owners = ids.flatten().index_select(0, plan.order).clamp(0, count - 1)
            return unpermute(self.post_norm(rows, owners), plan, topk_weights)
        if max_rows is None and isinstance(self.activation, Activation):
            given["expert_ids"] = ids  # the step makes its own plan
        else:
            make = (
                partial(plan_op, backend=backend)
                if observed(ids, x)
                else get_backend(backend, x.device, dtype).plan
            )
            plan = Plan(*make(ids, count))
            given.update(
                zip(Plan._fields, plan if max_rows is None else shorten(plan, max_rows), strict=True)
            )
        if x.dim() != 2 and not x.is_contiguous():  # copied once, if need be, and not in each pass
            x = as_matrix(x).view(x.shape)
        return self._run({"x": x, "topk_weights": as_matrix(topk_weights), **given})

    def sorted(
        self, rows: Tensor, group_ends: Tensor, row_weights: Tensor | None = None, max_rows: int | None = None
    ) -> Tensor:
        """`expert_ffn_sorted`."""
        dtype = self._check("rows", rows, "R H", group_ends=(group_ends, "E"), weights=(row_weights, "R?"))
        check_dtype("group_ends", group_ends.dtype, INDICES)
        check_row_count("rows", rows.shape[0])
        if self.post_norm is not None:
            raise ValueError("experts with a norm after them take tokens and ids, not sorted rows")
        if max_rows is not None:
            check_count("max_rows", max_rows, least=0)
            out = self.sorted(
                rows[:max_rows], group_ends, None if row_weights is None else row_weights[:max_rows]
            )
            return F.pad(out, (0, 0, 0, rows.shape[0] - out.shape[0]))
        tensors = {"x": rows.to(dtype), "group_ends": group_ends}
        if row_weights is not None:
            check_dtype("weights", row_weights.dtype, FLOATS)
            tensors["topk_weights"] = row_weights
        return self._run(tensors)

    def _check(self, name: str, x: Tensor, shape: str, **routing: tuple[Tensor | None, str]) -> torch.dtype:
        """The errors use the names of `expert_ffn`'s arguments."""
        up, down = self.up, self.down
        fused = isinstance(self.activation, Activation)
        parts = self.activation.parts if isinstance(self.activation, Activation) else 2
        width = "2I" if parts == 2 else "I"
        weights: dict = {"gate_up": (up.weight, f"E {width} H"), "down": (down.weight, "E H I")}
        check_shapes(**{name: (x, shape)}, **weights, **routing)
        experts, pre_width, _ = up.weight.shape
        if experts == 0 or (fused and pre_width != parts * down.weight.shape[2]):
            raise ValueError(
                f"gate_up must have shape [E, {width}, H] with E > 0 and I = {down.weight.shape[2]} as in "
                f"down, got {list(up.weight.shape)}"
            )
        _check_terms("gate_up", up, width, "H")
        _check_terms("down", down, "H", "I")
        dtype = matmul_dtype(
            **{name: x}, gate_up=up.weight, down=down.weight, gate_up_bias=up.bias, down_bias=down.bias
        )
        check_precision(self.precision)
        if self.precision is not None and dtype == torch.float64:
            raise TypeError(
                f"{name} must not have dtype float64 with precision='fp8', whose sums are float32"
            )
        return dtype

    def _run(self, tensors: Tensors) -> Tensor:
        """The whole step, or its two halves round an unfused gate."""
        fp8 = self.precision is not None
        if isinstance(self.activation, Activation):
            return _step(tensors, self.activation, self.low_memory, fp8, up=self.up, down=self.down)
        x, unweighted = tensors["x"], {name: t for name, t in tensors.items() if name != "topk_weights"}
        act = self.activation(_step(unweighted, IDENTITY, False, fp8, up=self.up))
        check_shapes(down=(self.down.weight, "E H I"), activation=(act, "R I"))
        routing = {name: t for name, t in tensors.items() if name not in ("x_data", "x_scales")}
        out = _step(routing | {"x": act.to(x.dtype)}, IDENTITY, False, fp8, down=self.down)
        return restore_shape(out, x.shape)


def _check_terms(name: str, projection: Projection, rows: str, columns: str) -> None:
    weight, bias, adapter, sink = projection
    terms: dict = {} if bias is None else {f"{name}_bias": (bias, f"E {rows}")}
    if adapter is not None:
        terms |= {f"{name}_a": (adapter.a, f"E rank {columns}"), f"{name}_b": (adapter.b, f"E {rows} rank")}
    if sink is not None and sink.buffer is not None:
        terms[f"{name}_buffer"] = sink.buffer, f"E {rows} {columns}"
        check_dtype(f"{name}_buffer", sink.buffer.dtype, FLOATS)
    if terms:
        check_shapes(**{name: (weight, f"E {rows} {columns}")}, **terms)


def _spread(name: str, projection: Projection, dtype: torch.dtype, fp8: bool) -> tuple[Tensors, str]:
    """The projection's tensors by name, for matmuls in `dtype`; and the format of the weight's parts."""
    weight, bias, adapter, _ = projection
    stack, format = operand(weight), ""
    tensors = {f"{name}.weight": weight}
    if isinstance(stack, Encoded):
        if stack.transposed:
            raise ValueError(f"the {name} weight is packed along its outputs: pack it as [E, out, in]")
        stand_in = stack.parts[0].new_empty(1, dtype=dtype).expand(*stack.shape)  # only its shape is read
        tensors = {f"{name}.weight": stand_in} | {f"{name}.part{i}": p for i, p in enumerate(stack.parts)}
        format = stack.format
    elif weight.dtype != dtype and not fp8:  # out of autograd's sight: the gradient has the weight's dtype
        tensors[f"{name}.part0"] = weight.detach().to(dtype)
    if bias is not None:
        tensors[f"{name}.bias"] = bias.to(dtype)
    if adapter is not None:
        a, b = adapter.a.to(dtype=dtype), adapter.b.to(dtype=dtype)
        if missing := -a.shape[1] % _RANK_MULTIPLE:
            a, b = F.pad(a, (0, 0, 0, missing)), F.pad(b, (0, missing))
        tensors |= {f"{name}.a": a, f"{name}.b": b}
    return tensors, format


def _step(
    tensors: Tensors, activation: Activation, low_memory: bool, fp8: bool, **projections: Projection
) -> Tensor:
    formats, factors, sinks = {"up": "", "down": ""}, {"up": 1.0, "down": 1.0}, {}
    for name, projection in projections.items():
        spread, formats[name] = _spread(name, projection, tensors["x"].dtype, fp8)
        tensors = tensors | spread
        if (sink := projection.sink) is not None:
            factors[name] = float(sink.factor)
            if sink.buffer is not None or sink.defer is not None:
                sinks[f"{name}.weight"] = sink
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values())
    options = Options(
        backend=requested_backend(),
        keep=(trains and not low_memory) or len(projections) == 1,  # a half keeps only an adapter's rows
        low_memory=low_memory,
        fp8=fp8,
        up_format=formats["up"],
        down_format=formats["down"],
        up_factor=factors["up"],
        down_factor=factors["down"],
        activation=activation,
    )
    return run(tensors, options, sinks)

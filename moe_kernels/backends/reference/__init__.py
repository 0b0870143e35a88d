"""Plain PyTorch: runs anywhere, and is the readable statement of each kernel.

Its matmuls loop over the groups in Python, so on an accelerator they wait for `group_ends`.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from moe_kernels.backends.activation import Activation
from moe_kernels.backends.protocol import Destination, Groups, Plan, Product, sum_dtype
from moe_kernels.backends.reference.fp8 import ReferenceFp8
from moe_kernels.backends.reference.transfers import plan_transfers
from moe_kernels.quant.formats import decode, take


def _widen(x: Tensor) -> Tensor:
    return x.to(sum_dtype(x.dtype))


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return _widen(a) @ _widen(b)


def _row_ranges(groups: Groups) -> list[slice]:
    return [slice(start, end) for start, end in pairwise([0, *groups.table.tolist()])]


class ReferenceBackend:
    """See `Backend` for what each method computes."""

    fp8 = ReferenceFp8()
    routing = None
    plan_transfers = staticmethod(plan_transfers)

    def compile_ahead(self, work: Callable[[], object]) -> None:
        """It has nothing to compile."""

    def replay(self, work: Callable[..., Any], *arguments: Any) -> Any:
        return work(*arguments)

    def sort(self, keys: Tensor, descending: bool, key_bits: int | None) -> tuple[Tensor, Tensor]:
        if not keys.is_floating_point():
            return self._sort(keys, descending, key_bits)
        alike = keys.masked_fill(keys.isnan(), torch.nan)  # on a GPU, torch orders NaNs by their bits
        indices = self._sort(alike, descending, key_bits)[1]
        return keys.gather(-1, indices), indices

    def _sort(self, keys: Tensor, descending: bool, key_bits: int | None) -> tuple[Tensor, Tensor]:
        """`sort` for keys whose NaNs, if they have any, all have the same bits."""
        return torch.sort(keys.contiguous(), dim=-1, descending=descending, stable=True)

    def cat(self, tensors: Sequence[Tensor], dim: int, out: Tensor) -> None:
        for place, tensor in zip(out.split([t.shape[dim] for t in tensors], dim), tensors, strict=True):
            place.copy_(tensor)

    def top_k(self, scores: Tensor, k: int) -> Tensor:
        scores = scores.masked_fill(scores.isnan(), -torch.inf)
        return self._sort(scores, True, None)[1][:, :k].contiguous()

    def plan(self, expert_ids: Tensor, num_experts: int) -> Plan:
        ids = expert_ids.flatten()
        routed = (ids >= 0) & (ids < num_experts)
        keys = torch.where(routed, ids, num_experts)
        keys, order = self.sort(keys, False, num_experts.bit_length())
        rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(ids), device=ids.device))
        experts = torch.arange(num_experts, dtype=keys.dtype, device=ids.device)
        return Plan(
            order=order.int(),
            tokens=torch.where(keys < num_experts, order // max(expert_ids.shape[1], 1), -1).int(),
            inverse=torch.where(routed, rows, -1).int().view(expert_ids.shape),
            group_ends=torch.searchsorted(keys, experts, right=True, out_int32=True),
        )

    def gather(self, x: Tensor, index: Tensor, factors: Tensor | None = None) -> Tensor:
        if len(x) == 0:
            return x.new_zeros(len(index), x.shape[1])
        rows = x.index_select(0, index.clamp(0, len(x) - 1))
        if factors is not None:
            rows = (_widen(rows) * factors[:, None]).to(x.dtype)
        return rows.masked_fill_(((index < 0) | (index >= len(x)))[:, None], 0).contiguous()

    def combine(
        self, rows: Tensor, inverse: Tensor, topk_weights: Tensor | None, add_to: Tensor | None = None
    ) -> Tensor:
        total = _widen(rows.new_zeros(len(inverse), rows.shape[1])) if add_to is None else add_to
        for k, index in enumerate(inverse.unbind(1)):
            term = _widen(self.gather(rows, index))
            if topk_weights is not None:
                term *= torch.where((index >= 0) & (index < len(rows)), topk_weights[:, k], 0)[:, None]
            total += term
        return total.to(rows.dtype) if add_to is None else total

    def groups(self, group_ends: Tensor, rows: int, zero_rest: bool = False) -> Groups:
        return Groups(group_ends.clamp(0, rows).cummax(0).values.cpu(), zero_rest)

    def slice_m(self, product: Product, groups: Groups, out_dtype: torch.dtype | None = None) -> Tensor:
        a, b, tokens, bias, low_a, low_b = product
        a = a if tokens is None else self.gather(a, tokens)
        out = a.new_zeros(len(a), b.shape[2], dtype=out_dtype)
        for g, rows in enumerate(_row_ranges(groups)):
            if rows.start < rows.stop:
                matrix = b[g] if isinstance(b, Tensor) else decode(take(b, slice(g, g + 1)))[0]
                total = _matmul(a[rows], matrix)
                if low_a is not None and low_b is not None:
                    total += _matmul(low_a[rows], low_b[g])
                out[rows] = total if bias is None else total + bias[g]
        return out

    def up(
        self, product: Product, groups: Groups, activation: Activation, keep_pre: bool
    ) -> tuple[Tensor | None, Tensor]:
        pre = self.slice_m(product, groups)
        return pre if keep_pre else None, activation(_widen(pre)).to(pre.dtype)

    def d_act(
        self, product: Product, groups: Groups, activation: Activation, pre: Tensor, row_weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        dtype, pre = pre.dtype, _widen(pre)
        d = self.slice_m(product, groups, pre.dtype)
        act, weights = activation(pre), row_weights.to(pre.dtype)[:, None]
        return activation.backward(weights * d, pre).to(dtype), (weights * act).to(dtype), (d * act).sum(1)

    def slice_k(
        self, a: Tensor, b: Tensor, groups: Groups, to: Destination, tokens: Tensor | None = None
    ) -> None:
        a = a if tokens is None else self.gather(a, tokens)
        for g, rows in enumerate(_row_ranges(groups)):
            total = to.factor * _matmul(a[rows].mT, b[rows])
            to.out[g] = to.out[g] + total if to.add is not None and to.add[g] else total

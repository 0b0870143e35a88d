"""Portable Triton: Ampere and newer, and Triton's interpreter on a CPU."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from moe_kernels.backends.activation import Activation
from moe_kernels.backends.protocol import Destination, Groups, Plan, Product
from moe_kernels.backends.reference import ReferenceBackend
from moe_kernels.backends.triton import cat, replay, rows
from moe_kernels.backends.triton.fp8 import TritonFp8
from moe_kernels.backends.triton.fp8 import matmuls as fp8_matmuls
from moe_kernels.backends.triton.gemm import matmuls as portable_matmuls
from moe_kernels.backends.triton.gemm.scheduler import make_table
from moe_kernels.backends.triton.launch import INTERPRETED, card, compile_ahead
from moe_kernels.backends.triton.quant.matmuls import PackedMatmuls
from moe_kernels.backends.triton.routing import TritonRouting
from moe_kernels.backends.triton.routing.top_k import top_k
from moe_kernels.backends.triton.sort.plan import MAX_EXPERTS, plan
from moe_kernels.backends.triton.sort.rows import sort as sort_rows
from moe_kernels.backends.triton.transfers import plan_transfers


def unsupported_reason(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why this back end cannot compute in `dtype` on `device`, or None if it can."""
    if dtype == torch.float64:
        return "the Triton kernels do not compute in float64"
    if INTERPRETED:
        return None
    if device.type != "cuda" or torch.version.hip is not None:
        return "the Triton kernels need an NVIDIA GPU, or TRITON_INTERPRET=1 in the environment"
    if dtype == torch.float8_e4m3fn and card(device).capability < 89:
        return "the FP8 kernels need an Ada or newer GPU"
    return "the Triton kernels need an Ampere or newer GPU" if card(device).capability < 80 else None


def _with_contiguous_bias(product: Product) -> Product:
    return product if product.bias is None else product._replace(bias=product.bias.contiguous())


class TritonBackend:
    """See `Backend` for what each method computes.

    The matmul methods allocate their results and leave the filling to `matmuls`, which `hopper` replaces.
    """

    matmuls: ModuleType = portable_matmuls
    fp8 = TritonFp8(fp8_matmuls)

    routing = TritonRouting()
    compile_ahead = staticmethod(compile_ahead)
    replay = staticmethod(replay.replay)
    sort = staticmethod(sort_rows)
    cat = staticmethod(cat.cat)
    top_k = staticmethod(top_k)
    plan_transfers = staticmethod(plan_transfers)
    gather = staticmethod(rows.gather)
    combine = staticmethod(rows.combine)

    def plan(self, expert_ids: Tensor, num_experts: int) -> Plan:
        if num_experts <= MAX_EXPERTS:
            return plan(expert_ids, num_experts)
        # The reference's recipe sorts with `self.sort`: the same radix pass, as often as the ids need it.
        return ReferenceBackend.plan(self, expert_ids, num_experts)  # type: ignore[arg-type]

    def groups(self, group_ends: Tensor, rows: int, zero_rest: bool = False) -> Groups:
        return Groups(make_table(group_ends, rows, zero_rest), zero_rest)

    def slice_m(self, product: Product, groups: Groups, out_dtype: torch.dtype | None = None) -> Tensor:
        out = product.a.new_empty(product.rows, product.b.shape[2], dtype=out_dtype)
        self._matmuls(product, groups).slice_m(_with_contiguous_bias(product), groups.table, out)
        return out

    def up(
        self, product: Product, groups: Groups, activation: Activation, keep_pre: bool
    ) -> tuple[Tensor | None, Tensor]:
        count, width = product.rows, product.b.shape[2]
        pre = product.a.new_empty(count, width) if keep_pre else None
        act = product.a.new_empty(count, width // activation.parts)
        self._matmuls(product, groups).up(_with_contiguous_bias(product), groups.table, activation, act, pre)
        return pre, act

    def d_act(
        self, product: Product, groups: Groups, activation: Activation, pre: Tensor, row_weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        d_pre, weighted_act = pre.new_empty(*pre.shape), pre.new_empty(product.rows, product.b.shape[2])
        tensors = weighted_act, d_pre, pre.contiguous(), row_weights.contiguous()
        sums = self._matmuls(product, groups).d_act(product, groups.table, activation, *tensors).T
        return d_pre, weighted_act, sums[0] if len(sums) == 1 else rows.add_up(sums, torch.float32)

    def _matmuls(self, product: Product, groups: Groups) -> Any:
        b = product.b
        return self.matmuls if isinstance(b, Tensor) else PackedMatmuls(self.matmuls, b, groups.zero_rest)

    def slice_k(
        self, a: Tensor, b: Tensor, groups: Groups, to: Destination, tokens: Tensor | None = None
    ) -> None:
        self.matmuls.slice_k(a, b, groups.table, to, tokens)

"""Ascend NPUs, on torch_npu's operators. docs/ascend.md lists each call and the contract it keeps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moe_kernels.backends.activation import Activation
from moe_kernels.backends.ascend import activations, matmuls
from moe_kernels.backends.ascend.layout import row_major
from moe_kernels.backends.ascend.nz import cast_frozen_experts_to_nz
from moe_kernels.backends.protocol import Destination, Groups, Product
from moe_kernels.backends.reference import ReferenceBackend

__all__ = ["cast_frozen_experts_to_nz"]

EXACT_BITS = 24  # float32 holds every integer of this many bits
MAX_TOP_K = 512  # of npu_moe_token_unpermute


def unsupported_reason(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why this back end cannot compute in `dtype` on `device`, or None if it can."""
    if device.type != "npu":  # torch knows that device only once it has loaded torch_npu
        return "the Ascend operators need npu tensors"
    unfit = {torch.float64: "float64", torch.float8_e4m3fn: "FP8"}.get(dtype)
    return unfit and f"the Ascend operators do not compute in {unfit}"


def _matmul_rows(a: Tensor, tokens: Tensor | None) -> Tensor:
    """`a[tokens]`. No matmul reads a row past the last group, so no pass is spent on zeroing those."""
    return a if tokens is None else a.index_select(0, tokens.clamp(min=0))


class AscendBackend(ReferenceBackend):
    """See `Backend` for what each method computes. The plan, top-k and gather are plain torch operators."""

    def _sort(self, keys: Tensor, descending: bool, key_bits: int | None) -> tuple[Tensor, Tensor]:
        if keys.shape[-1] == 1:  # the vendor's sort refuses this in bfloat16
            return keys.new_empty(keys.shape).copy_(keys), keys.new_zeros(keys.shape, dtype=torch.int64)
        keys = row_major(keys)
        if keys.is_floating_point() or (key_bits or 8 * keys.itemsize) > EXACT_BITS:
            return super()._sort(keys, descending, key_bits)
        indices = super()._sort(keys.float(), descending, None)[1]  # integers would go to the slow AI CPU
        return keys.gather(-1, indices), indices

    def cat(self, tensors: Sequence[Tensor], dim: int, out: Tensor) -> None:
        if out.numel():
            torch.cat([tensor.to(out.dtype) for tensor in tensors], dim, out=out)

    def combine(
        self, rows: Tensor, inverse: Tensor, topk_weights: Tensor | None, add_to: Tensor | None = None
    ) -> Tensor:
        if rows.numel() == 0 or inverse.numel() == 0 or inverse.shape[1] > MAX_TOP_K:
            return super().combine(rows, inverse, topk_weights, add_to)
        # The operator would follow a negative index, and may read a row whose factor is 0. It skips this one.
        inside = (inverse >= 0) & (inverse < len(rows))
        index = torch.where(inside, inverse, len(rows))
        factors = inside.float() if topk_weights is None else torch.where(inside, topk_weights.float(), 0)
        total = torch.ops.npu.npu_moe_token_unpermute(
            row_major(rows if add_to is None else rows.float()),  # the sum comes out in the rows' dtype
            row_major(index.int().flatten()),
            row_major(factors),
        )
        return total if add_to is None else add_to.add_(total)

    def groups(self, group_ends: Tensor, rows: int, zero_rest: bool = False) -> Groups:
        return Groups(group_ends.long().clamp(0, rows).cummax(0).values, zero_rest)

    def slice_m(self, product: Product, groups: Groups, out_dtype: torch.dtype | None = None) -> Tensor:
        (a, b, tokens, bias, low_a, low_b), ends = product, groups.table
        rows, dtype = _matmul_rows(a, tokens), out_dtype or a.dtype
        if isinstance(b, Tensor):
            out = matmuls.slice_m(rows, b, ends, bias, dtype)
        else:
            out = matmuls.packed_slice_m(rows, b, ends, bias, dtype)
        if low_a is not None and low_b is not None:
            out += matmuls.slice_m(low_a, low_b, ends, None, out.dtype)
        return (
            out.masked_fill_(matmuls.rows_from(ends[-1], out), 0) if groups.zero_rest and len(ends) else out
        )

    def up(
        self, product: Product, groups: Groups, activation: Activation, keep_pre: bool
    ) -> tuple[Tensor | None, Tensor]:
        pre = self.slice_m(product, groups)
        return pre if keep_pre else None, activations.forward(activation, pre)

    def d_act(
        self, product: Product, groups: Groups, activation: Activation, pre: Tensor, row_weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        d = self.slice_m(product, groups).float()
        act, weights = activations.forward(activation, pre), row_weights.float()[:, None]
        d_pre = activations.backward(activation, weights * d, pre)
        return d_pre, (weights * act).to(pre.dtype), (d * act).sum(1)

    def slice_k(
        self, a: Tensor, b: Tensor, groups: Groups, to: Destination, tokens: Tensor | None = None
    ) -> None:
        a, out = _matmul_rows(a, tokens), to.out
        if out.stride(2) != 1:  # the transposed product goes into a transposed `out` by a straight copy
            a, b, out = b, a, out.mT
        product = matmuls.slice_k(a, b, groups.table, out.dtype)
        if to.add is None:
            torch.mul(product, to.factor, out=out)
        else:
            out.masked_fill_(~to.add[:, None, None], 0).add_(product, alpha=to.factor)

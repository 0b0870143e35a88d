"""The FP8 kernels in plain PyTorch: the same rounded operands, multiplied in float32."""

from itertools import pairwise

import torch
from torch import Tensor

from moe_kernels.backends.activation import IDENTITY, Activation
from moe_kernels.backends.protocol import Destination, Groups, Partners, ScaledProduct
from moe_kernels.quant import e4m3
from moe_kernels.quant.e4m3 import Scaled


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return a.float() @ b.float()


def _by_row(values: Tensor, tokens: Tensor | None) -> Tensor:
    """No matmul reads a row without a token, so any values do for it."""
    return values if tokens is None else values.index_select(0, tokens.clamp(min=0))


def _rows(a: Scaled, tokens: Tensor | None, rows: slice) -> tuple[Tensor, Tensor]:
    """The data and the scales of some rows of `a`, or of `a[tokens]`."""
    index = rows if tokens is None else tokens[rows]
    return a.data[index], a.scales[index]


def _group_rows(groups: Groups) -> list[slice]:
    return [slice(start, end) for start, end in pairwise([0, *groups.table.tolist()])]


class ReferenceFp8:
    """See `Fp8Kernels` for what each method computes."""

    def encode(
        self,
        x: Tensor,
        activation: Activation = IDENTITY,
        partner: Tensor | None = None,
        tokens: Tensor | None = None,
    ) -> Scaled:
        return e4m3.encode(activation(x.float()), None if partner is None else _by_row(partner, tokens))

    def decode(self, x: Scaled, dtype: torch.dtype) -> Tensor:
        return (e4m3.numbers(x.data, x.width) * x.scales).to(dtype)

    def d_act(
        self, d: Tensor, pre: Tensor, row_weights: Tensor, activation: Activation, partners: Partners
    ) -> tuple[Scaled | Tensor, Scaled, Tensor]:
        d, weights = d.float(), row_weights.float()[:, None]
        act, d_pre = activation(pre.float()), activation.backward(weights * d, pre.float())
        weighted_act = self.encode(weights * act, IDENTITY, partners.d_out, partners.tokens)
        if partners.x is None:
            return d_pre.to(pre.dtype), weighted_act, (d * act).sum(1)
        return self.encode(d_pre, IDENTITY, partners.x, partners.tokens), weighted_act, (d * act).sum(1)

    def slice_m(self, product: ScaledProduct, groups: Groups, dtype: torch.dtype) -> Tensor:
        a, b, tokens, bias, low_a, low_b = product
        out = a.data.new_zeros(product.rows, b.data.shape[1], dtype=dtype)
        for g, rows in enumerate(_group_rows(groups)):
            if rows.start < rows.stop:
                data, scales = _rows(a, tokens, rows)
                total = _matmul(e4m3.numbers(data, a.width), e4m3.numbers(b.data[g], b.width).mT)
                total = total * scales * b.scales[g].mT
                if low_a is not None and low_b is not None:
                    total += _matmul(low_a[rows], low_b[g])
                out[rows] = total if bias is None else total + bias[g]
        return out

    def slice_k(
        self, a: Scaled, b: Scaled, groups: Groups, to: Destination, tokens: Tensor | None = None
    ) -> None:
        for g, rows in enumerate(_group_rows(groups)):
            total = a.scales.new_zeros(())
            if rows.start < rows.stop:
                (a_data, a_scales), (b_data, b_scales) = _rows(a, tokens, rows), _rows(b, None, rows)
                scale, a_factors, b_factors = e4m3.balance(a_scales * b_scales)
                left = e4m3.numbers(e4m3.shift(a_data, a_factors), a.width)
                right = e4m3.numbers(e4m3.shift(b_data, b_factors), b.width)
                total = _matmul(left.mT, right) * (scale * to.factor)
            to.out[g] = to.out[g] + total if to.add is not None and to.add[g] else total

"""The FP8 kernels: Ada and newer. The casts serve `hopper` too, which replaces only the two matmuls."""

from types import ModuleType

import torch
from torch import Tensor

from moe_kernels.backends.protocol import Destination, Groups, ScaledProduct
from moe_kernels.backends.triton.fp8 import casts
from moe_kernels.backends.triton.fp8.transpose import transpose_pair
from moe_kernels.quant.e4m3 import Scaled


class TritonFp8:
    """See `Fp8Kernels` for what each method computes. `matmuls` fills the results of the last two."""

    encode = staticmethod(casts.encode)
    decode = staticmethod(casts.decode)
    d_act = staticmethod(casts.d_act)

    def __init__(self, matmuls: ModuleType) -> None:
        self.matmuls = matmuls

    def slice_m(self, product: ScaledProduct, groups: Groups, dtype: torch.dtype) -> Tensor:
        if product.bias is not None:
            product = product._replace(bias=product.bias.contiguous())
        out = product.a.data.new_empty((product.rows, product.b.data.shape[1]), dtype=dtype)
        if out.numel():
            self.matmuls.slice_m(product, groups.table, out)
        return out

    def slice_k(
        self, a: Scaled, b: Scaled, groups: Groups, to: Destination, tokens: Tensor | None = None
    ) -> None:
        out = to.out
        left, right, scales = transpose_pair(a, b, tokens, groups.table, out.shape[0], to.factor)
        if out.stride(2) != 1:  # the operands now lie alike, so swapping them transposes the result
            left, right, out = right, left, out.mT
        self.matmuls.slice_k(left, right, scales, groups.table, out, to.add)

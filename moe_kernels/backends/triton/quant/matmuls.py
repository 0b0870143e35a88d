"""The slice-M matmuls over a packed operand, and the rule for where it is decoded."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_kernels.backends.activation import Activation
from moe_kernels.backends.protocol import Groups, Product
from moe_kernels.backends.triton.gemm import epilogues
from moe_kernels.backends.triton.gemm.scheduler import group_starts
from moe_kernels.backends.triton.gemm.tiles import is_regular
from moe_kernels.backends.triton.launch import card, cdiv
from moe_kernels.backends.triton.quant import fused
from moe_kernels.backends.triton.quant.decoders import decoder_of
from moe_kernels.backends.triton.quant.pieces import in_pieces
from moe_kernels.quant.encoded import Encoded

# The fused kernel decodes a matrix once for each tile of rows. Up to this mean number of rows in a group,
# that costs less than writing the matrix in 16 bits and reading it back.
FUSED_ROWS = 256


class PackedMatmuls(NamedTuple):
    """Stands in for a back end's `matmuls`, which is `dense`, for one product over `stack`."""

    dense: Any
    stack: Encoded
    zero_rest: bool

    def slice_m(self, product: Product, table: Tensor, out: Tensor) -> None:
        if self._fuses(product):
            fused.launch_fused(product, table, epilogues.store, None, out)
            return
        for piece in self._pieces(product, table):
            self.dense.slice_m(*piece, out)

    def up(
        self, product: Product, table: Tensor, activation: Activation, act: Tensor, pre: Tensor | None
    ) -> None:
        if self._fuses(product):
            fused.launch_fused(product, table, epilogues.up, activation, act, pre)
            return
        for piece in self._pieces(product, table):
            self.dense.up(*piece, activation, act, pre)

    def d_act(self, product: Product, table: Tensor, activation: Activation, *tensors: Tensor) -> Tensor:
        if self._fuses(product):
            column_tiles = cdiv(self.stack.shape[2], fused.BLOCK_N.value)
            sums = product.a.new_empty(product.rows, column_tiles, dtype=torch.float32)
            weighted_act, d_pre, pre, row_weights = tensors
            outputs = weighted_act, pre, d_pre, row_weights, sums
            fused.launch_fused(product, table, epilogues.d_act, activation, *outputs)
            return sums
        found = [
            (self.dense.d_act(*piece, activation, *tensors), piece[1])
            for piece in self._pieces(product, table)
        ]
        sums = found[0][0]
        for later, piece_table in found[1:]:  # each piece has written its own rows' sums
            rows = torch.arange(product.rows, device=sums.device)[:, None]
            sums = torch.where(rows >= group_starts(piece_table, 0), later, sums)
        return sums

    def _fuses(self, product: Product) -> bool:
        few_rows = product.rows <= FUSED_ROWS * self.stack.shape[0]
        compiles = not 100 <= card(product.a.device).capability < 120  # Triton 3.6 fails on tensor memory
        return few_rows and compiles and is_regular(product.a) and decoder_of(self.stack) is not None

    def _pieces(self, product: Product, table: Tensor) -> Any:
        return in_pieces(product, self.stack, Groups(table, self.zero_rest))

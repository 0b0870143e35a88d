"""The four matmuls of the `Backend` protocol on the portable kernels, writing into the tensors given."""

import torch
from torch import Tensor

from moe_kernels.backends.activation import Activation
from moe_kernels.backends.protocol import Product
from moe_kernels.backends.triton.gemm import epilogues
from moe_kernels.backends.triton.gemm.slice_k import slice_k
from moe_kernels.backends.triton.gemm.slice_m import launch_slice_m, slice_m_tiles
from moe_kernels.backends.triton.launch import cdiv

__all__ = ["d_act", "slice_k", "slice_m", "up"]


def slice_m(product: Product, table: Tensor, out: Tensor) -> None:
    """Fill `out`."""
    launch_slice_m(product, table, epilogues.store, (out,))


def up(product: Product, table: Tensor, activation: Activation, act: Tensor, pre: Tensor | None) -> None:
    """Fill `act`, and `pre` if given."""
    outputs = (act,) if pre is None else (act, pre)
    launch_slice_m(product, table, epilogues.up, outputs, activation=activation, paired=activation.paired)


def d_act(product: Product, table: Tensor, activation: Activation, *tensors: Tensor) -> Tensor:
    """`tensors` are `weighted_act` and `d_pre` to fill, then `pre` and `row_weights` to read.

    Returns the gradient of `row_weights` as `[R, column tiles]` partial sums.
    """
    assert isinstance(product.b, Tensor)
    column_tiles = cdiv(product.b.shape[2], slice_m_tiles(product.a, product.b, tensors[0]).columns)
    partial_sums = product.a.new_empty(product.rows, column_tiles, dtype=torch.float32)
    launch_slice_m(product, table, epilogues.d_act, (*tensors, partial_sums), activation=activation)
    return partial_sums

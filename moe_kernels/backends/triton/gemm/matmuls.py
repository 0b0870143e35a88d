"""The four matmuls of the `Backend` protocol on the portable kernels, writing into the tensors given."""

import torch
from torch import Tensor

from moe_kernels.backends.activation import Activation
from moe_kernels.backends.protocol import Product
from moe_kernels.backends.triton.gemm import epilogues
from moe_kernels.backends.triton.gemm.epilogues import EpilogueTensors
from moe_kernels.backends.triton.gemm.slice_k import slice_k
from moe_kernels.backends.triton.gemm.slice_m import launch_slice_m, slice_m_tiles
from moe_kernels.backends.triton.launch import cdiv

__all__ = ["d_act", "slice_k", "slice_m", "up"]


def slice_m(product: Product, table: Tensor, out: Tensor) -> None:
    """Fill `out`."""
    launch_slice_m(product, table, epilogues.store, EpilogueTensors(out))


def up(product: Product, table: Tensor, activation: Activation, act: Tensor, pre: Tensor | None) -> None:
    """Fill `act`, and `pre` if given."""
    tensors = EpilogueTensors(act, pre)
    launch_slice_m(product, table, epilogues.up, tensors, activation=activation, paired=activation.paired)


def d_act(
    product: Product,
    table: Tensor,
    activation: Activation,
    weighted_act: Tensor,
    d_pre: Tensor,
    pre: Tensor,
    row_weights: Tensor,
) -> Tensor:
    """Fill `weighted_act` and `d_pre`. Returns the gradient of `row_weights` as `[R, column tiles]` sums."""
    rows, N = weighted_act.shape
    column_tiles = cdiv(N, slice_m_tiles(product, weighted_act).block_n)
    partial_sums = pre.new_empty((rows, column_tiles), dtype=torch.float32)
    tensors = EpilogueTensors(weighted_act, pre, d_pre, row_weights, partial_sums)
    launch_slice_m(product, table, epilogues.d_act, tensors, activation=activation)
    return partial_sums

"""The four matmuls of the `Backend` protocol on the portable kernels, writing into the tensors given."""

import torch
from torch import Tensor

from moe_kernels.backends.activation import Activation
from moe_kernels.backends.protocol import Destination, Product
from moe_kernels.backends.triton.gemm import epilogues, persistent
from moe_kernels.backends.triton.gemm.epilogues import EpilogueTensors
from moe_kernels.backends.triton.gemm.slice_k import launch_slice_k
from moe_kernels.backends.triton.gemm.slice_m import launch_slice_m, slice_m_tiles
from moe_kernels.backends.triton.launch import cdiv
from moe_kernels.backends.triton.rows import gather

_COPY_FROM = 8192  # for a result this wide, a copy of the rows costs less than gathering them in each tile


def _persists(product: Product, out: Tensor) -> bool:
    """With a gather in its loop, the persistent kernel would be the slower one."""
    assert isinstance(product.b, Tensor)
    ungathered = product.tokens is None or product.b.shape[2] >= _COPY_FROM
    return ungathered and persistent.fits(product.a, product.b, out)


def _rows_copied(product: Product) -> Product:
    if product.tokens is None:
        return product
    return product._replace(a=gather(product.a, product.tokens), tokens=None)


def slice_m(product: Product, table: Tensor, out: Tensor) -> None:
    """Fill `out`."""
    if _persists(product, out):
        persistent.slice_m(_rows_copied(product), table, epilogues.store, out)
    else:
        launch_slice_m(product, table, epilogues.store, EpilogueTensors(out))


def up(product: Product, table: Tensor, activation: Activation, act: Tensor, pre: Tensor | None) -> None:
    """Fill `act`, and `pre` if given."""
    tensors, paired = EpilogueTensors(act, pre), activation.paired
    if _persists(product, act) and (not paired or persistent.pairs(product.b)):
        persistent.slice_m(_rows_copied(product), table, epilogues.up, act, pre, activation)
    else:
        launch_slice_m(product, table, epilogues.up, tensors, activation=activation, paired=paired)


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
    partial_sums = pre.new_empty(rows, column_tiles, dtype=torch.float32)
    tensors = EpilogueTensors(weighted_act, pre, d_pre, row_weights, partial_sums)
    launch_slice_m(product, table, epilogues.d_act, tensors, activation=activation)
    return partial_sums


def slice_k(a: Tensor, b: Tensor, table: Tensor, to: Destination, tokens: Tensor | None) -> None:
    """Fill `to.out`, or add to it."""
    if to.add is not None or not persistent.fits(a, b, to.out):
        launch_slice_k(a, b, table, to, tokens)
        return
    if tokens is not None and b.shape[1] >= _COPY_FROM:
        a, tokens = gather(a, tokens), None
    persistent.slice_k(a, b, table, to.out, to.factor, tokens)

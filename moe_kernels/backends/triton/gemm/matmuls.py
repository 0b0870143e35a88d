"""The four matmuls of the `Backend` protocol on the portable kernels, writing into the tensors given."""

import torch
from torch import Tensor

from moe_kernels.backends.activation import Activation
from moe_kernels.backends.triton.gemm import epilogues
from moe_kernels.backends.triton.gemm.slice_k import slice_k
from moe_kernels.backends.triton.gemm.slice_m import launch_slice_m, slice_m_tiles
from moe_kernels.backends.triton.launch import cdiv

__all__ = ["d_act", "slice_k", "slice_m", "up"]


def slice_m(
    a: Tensor, b: Tensor, table: Tensor, tokens: Tensor | None, bias: Tensor | None, out: Tensor
) -> None:
    """Fill `out`."""
    launch_slice_m(a, b, table, tokens, epilogues.store, (out,), bias=bias)


def up(
    x: Tensor,
    weight: Tensor,
    table: Tensor,
    tokens: Tensor,
    bias: Tensor | None,
    activation: Activation,
    act: Tensor,
    pre: Tensor | None,
) -> None:
    """Fill `act`, and `pre` if given."""
    outputs = (act,) if pre is None else (act, pre)
    choices: dict = {"bias": bias, "activation": activation, "paired": activation.paired}
    launch_slice_m(x, weight, table, tokens, epilogues.up, outputs, **choices)


def d_act(
    d_out: Tensor, weight: Tensor, table: Tensor, tokens: Tensor, activation: Activation, *tensors: Tensor
) -> Tensor:
    """`tensors` are `scaled_act` and `d_pre` to fill, then `pre` and `scale` to read.

    Returns the scale's gradient as `[R, column tiles]` partial sums.
    """
    tiles = slice_m_tiles(d_out, weight, tensors[0])
    partial_sums = d_out.new_empty(len(tokens), cdiv(weight.shape[2], tiles.columns), dtype=torch.float32)
    outputs = *tensors, partial_sums
    launch_slice_m(d_out, weight, table, tokens, epilogues.d_act, outputs, activation=activation)
    return partial_sums

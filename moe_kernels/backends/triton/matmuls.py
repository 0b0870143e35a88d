"""The four matmuls of the `Backend` protocol on the portable kernels, writing into the tensors given."""

import torch
from torch import Tensor

from moe_kernels.backends.activation import Activation
from moe_kernels.backends.triton import epilogues
from moe_kernels.backends.triton.launch import cdiv
from moe_kernels.backends.triton.scheduler import Schedule
from moe_kernels.backends.triton.slice_k import slice_k
from moe_kernels.backends.triton.slice_m import launch_slice_m
from moe_kernels.backends.triton.tiles import choose_tiles, is_regular

__all__ = ["d_act", "slice_k", "slice_m", "up"]


def slice_m(
    a: Tensor, b: Tensor, groups: Schedule, out: Tensor, tokens: Tensor | None, bias: Tensor | None
) -> None:
    """Fill `out`."""
    tiles = choose_tiles(a, b.shape[2], a.stride(1) == 1 and is_regular(a, b, out))
    launch_slice_m(a, b, groups, tiles, epilogues.store, (out,), tokens=tokens, bias=bias)


def up(
    x: Tensor,
    weight: Tensor,
    groups: Schedule,
    activation: Activation,
    tokens: Tensor,
    bias: Tensor | None,
    pre: Tensor | None,
    act: Tensor,
) -> None:
    """Fill `act`, and `pre` if given."""
    tiles = choose_tiles(x, weight.shape[2], x.stride(1) == 1 and is_regular(x, weight, act))
    outputs = (act,) if pre is None else (act, pre)
    launch_slice_m(
        x,
        weight,
        groups,
        tiles,
        epilogues.up,
        outputs,
        tokens=tokens,
        bias=bias,
        activation=activation,
        paired=activation.paired,
    )


def d_act(
    d_out: Tensor,
    weight: Tensor,
    groups: Schedule,
    activation: Activation,
    tokens: Tensor,
    saved: tuple[Tensor, Tensor],
    d_pre: Tensor,
    scaled_act: Tensor,
) -> Tensor:
    """Fill `d_pre` and `scaled_act` from the `saved` pre-activations and scale.

    Returns the scale's gradient as `[R, column tiles]` partial sums.
    """
    (pre, scale), width = saved, weight.shape[2]
    tiles = choose_tiles(d_out, width, d_out.stride(1) == 1 and is_regular(d_out, weight, scaled_act))
    partial_sums = scale.new_empty(groups.rows, cdiv(width, tiles.columns), dtype=torch.float32)
    outputs = pre, scale, d_pre, scaled_act, partial_sums
    launch_slice_m(
        d_out, weight, groups, tiles, epilogues.d_act, outputs, tokens=tokens, activation=activation
    )
    return partial_sums

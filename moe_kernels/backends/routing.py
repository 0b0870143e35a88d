"""The routing kernels that a back end may offer. `TopKRouter`'s general path states them in plain PyTorch."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

MAX_EXPERTS, MAX_SLOTS = 1024, 32  # a token's logits stay in registers


class RouterConfig(NamedTuple):
    """`TopKRouter`'s settings for one call."""

    top_k: int
    slots: int  # `top_k`, or more with `round_to`
    sigmoid: bool  # or else softmax
    normalize: bool
    straight_through: bool
    scale: float
    num_groups: int
    top_groups: int
    group_top_k: int
    round_to: int  # 0 for none
    balance_loss: float
    sequence_balance_loss: float
    z_loss: float
    sequences: int  # the tokens are this many of equal length; 1 without the sequence loss


class Routed(NamedTuple):
    """The result of `FusedRouting.route`."""

    expert_ids: Tensor  # [T, slots] int64
    topk_weights: Tensor  # [T, slots]
    counts: Tensor  # [2, E] int64: each expert's slots before and after rounding
    loss: Tensor  # []
    sums: Tensor  # [sequences + 1, 3, E + 2], for the gradient


class FusedRouting(Protocol):
    """`real [T, 1]` is False for padding. All but `logits` take contiguous tensors, with float32 values."""

    def logits(self, x: Tensor, weight: Tensor) -> Tensor:
        """`x [T, H]` times `weight [E, H]` transposed, in float32. A row's bits depend on no other row."""

    def route(
        self, logits: Tensor, selection_bias: Tensor, real: Tensor | None, config: RouterConfig
    ) -> Routed:
        """Score, choose, weigh, count and take the losses."""

    def route_gradient(
        self,
        logits: Tensor,
        real: Tensor | None,
        routed: Routed,
        d_weights: Tensor,
        d_loss: Tensor,
        dtype: torch.dtype,
        config: RouterConfig,
    ) -> Tensor:
        """The gradient of the logits, in `dtype`."""

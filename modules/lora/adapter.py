"""A low-rank adapter (LoRA, arXiv 2106.09685) for each expert."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from moe_kernels.experts import LowRank
from moe_kernels.modules import shards
from moe_kernels.modules.lora.sharding import Sharding, fill_, whole


class Factors(NamedTuple):
    """An adapter's values, whoever holds them. Expert e's weight changes by `scale * b[e] @ a[e]`."""

    a: Tensor  # [E, rank, in]
    b: Tensor  # [E, out, rank]
    alpha: float

    @property
    def rank(self) -> int:
        return self.a.shape[1]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def for_peft(self) -> tuple[Tensor, Tensor]:
        """PEFT's `lora_A [E * rank, in]` and `lora_B [out, rank * E]`."""
        return self.a.flatten(0, 1), self.b.permute(1, 2, 0).flatten(1).contiguous()


def from_peft(lora_a: Tensor, lora_b: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """`a` and `b` as views of PEFT's two matrices."""
    return lora_a.unflatten(0, (num_experts, -1)), lora_b.unflatten(1, (-1, num_experts)).permute(2, 0, 1)


class Adapter(nn.Module):
    """Stands for `alpha / rank * b[e] @ a[e]`, a change to expert e's `[out, in]` weight that is never built.

    Args:
        weight: `[E, out, in]`, for its shape and device. Without `sharding`, `a` and `b` are sharded like it.
    """

    sharding: Sharding | None = None

    def __init__(
        self, weight: Tensor, rank: int, alpha: float, dtype: torch.dtype, sharding: Sharding | None = None
    ) -> None:
        super().__init__()
        self.rank, self.alpha, self.sharding = rank, float(alpha), sharding

        def parameter(*shape: int) -> nn.Parameter:
            held = weight if sharding else shards.local(weight)
            values = torch.empty(len(held), *shape, device=weight.device, dtype=dtype)
            return nn.Parameter(sharding.spread(values) if sharding else shards.like(weight, values))

        self.a, self.b = parameter(rank, weight.shape[2]), parameter(weight.shape[1], rank)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """`a` starts as a linear layer does, and `b` at zero, so that the model starts unchanged."""
        shards.draw_uniform_(self.a, self.a.shape[2] ** -0.5)
        nn.init.zeros_(self.b)

    def low_rank(self) -> LowRank:
        """The adapter as the step takes it."""
        a: Tensor = self.a
        b: Tensor = self.b
        if self.sharding is not None:
            a, b = self.sharding.gather(a), self.sharding.gather(b)
        return LowRank(a, b if self.alpha == self.rank else b * (self.alpha / self.rank))

    def read(self) -> Factors:
        """The whole values. If they are sharded, every rank must call this."""
        return Factors(whole(self.a), whole(self.b), self.alpha)

    def write(self, factors: Factors) -> None:
        """Take whole values of the same shapes."""
        fill_(self.a, factors.a)
        fill_(self.b, factors.b)
        self.alpha = float(factors.alpha)

    def extra_repr(self) -> str:
        return f"rank={self.rank}, alpha={self.alpha}"

"""A low-rank adapter (LoRA, arXiv 2106.09685) for each expert."""

import torch
from torch import Tensor, nn

from moe_kernels.experts import LowRank


class Adapter(nn.Module):
    """Stands for `alpha / rank * b[e] @ a[e]`, a change to expert e's `[out, in]` weight that is never built.

    Args:
        weight: `[E, out, in]`, for its shape and device.
    """

    def __init__(self, weight: Tensor, rank: int, alpha: float, dtype: torch.dtype) -> None:
        super().__init__()
        num_experts, out_features, in_features = weight.shape
        self.rank, self.alpha = rank, float(alpha)
        self.a = nn.Parameter(torch.empty(num_experts, rank, in_features, device=weight.device, dtype=dtype))
        self.b = nn.Parameter(torch.empty(num_experts, out_features, rank, device=weight.device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """`a` starts as a linear layer does, and `b` at zero, so that the model starts unchanged."""
        bound = self.a.shape[2] ** -0.5
        nn.init.uniform_(self.a, -bound, bound)
        nn.init.zeros_(self.b)

    def low_rank(self) -> LowRank:
        """The adapter as the step takes it."""
        return LowRank(self.a, self.b if self.alpha == self.rank else self.b * (self.alpha / self.rank))

    @torch.no_grad()
    def add_to(self, weight: Tensor) -> None:
        """Add the change to `weight [E, out, in]` in place, an expert at a time and with one rounding."""
        wide = torch.promote_types(weight.dtype, torch.float32)
        with torch.autocast(weight.device.type, enabled=False):
            for matrix, a, b in zip(weight, *self.low_rank(), strict=True):
                matrix.copy_(torch.addmm(matrix.to(wide), b.to(wide), a.to(wide)))

    def extra_repr(self) -> str:
        return f"rank={self.rank}, alpha={self.alpha}"

"""A low-rank adapter (LoRA, arXiv 2106.09685) for each expert."""

import torch
from torch import Tensor, nn

from moe_kernels import grouped_matmul_slice_m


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

    def factors(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """`a`, and `b` with the scale in it."""
        return self.a.to(dtype), (self.b * (self.alpha / self.rank)).to(dtype)

    def forward(self, rows: Tensor, group_ends: Tensor) -> Tensor:
        """What the change adds to the product of `rows [R, in]`, which are in expert order."""
        a, b = self.factors(rows.dtype)
        return grouped_matmul_slice_m(grouped_matmul_slice_m(rows, a.mT, group_ends), b.mT, group_ends)

    @torch.no_grad()
    def add_to(self, weight: Tensor) -> None:
        """Add the change to `weight [E, out, in]` in place, an expert at a time and with one rounding."""
        wide = torch.promote_types(weight.dtype, torch.float32)
        with torch.autocast(weight.device.type, enabled=False):
            for matrix, a, b in zip(weight, *self.factors(wide), strict=True):
                matrix.copy_(torch.addmm(matrix.to(wide), b, a))

    def extra_repr(self) -> str:
        return f"rank={self.rank}, alpha={self.alpha}"

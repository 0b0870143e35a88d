"""A low-rank adapter (LoRA, arXiv 2106.09685) for each expert, and our experts module with two of them."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moe_kernels import grouped_matmul_slice_m
from moe_kernels.activations import resolve_activation
from moe_kernels.modules.experts import GroupedExpertFFN
from moe_kernels.modules.unfused import Projection, unfused_ffn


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

    def forward(self, rows: Tensor, group_ends: Tensor) -> Tensor:
        """What the change adds to the product of `rows [R, in]`, which are in expert order."""
        low = grouped_matmul_slice_m(rows, self.a.to(rows.dtype).mT, group_ends)
        return grouped_matmul_slice_m(low * (self.alpha / self.rank), self.b.to(rows.dtype).mT, group_ends)

    @torch.no_grad()
    def add_to(self, weight: Tensor) -> None:
        """Add the change to `weight [E, out, in]` in place, an expert at a time and with one rounding."""
        wide = torch.promote_types(weight.dtype, torch.float32)
        with torch.autocast(weight.device.type, enabled=False):
            for matrix, a, b in zip(weight, self.a.to(wide), self.b.to(wide), strict=True):
                matrix.copy_(torch.addmm(matrix.to(wide), b, a, alpha=self.alpha / self.rank))

    def extra_repr(self) -> str:
        return f"rank={self.rank}, alpha={self.alpha}"


class AdaptedExpertFFN(GroupedExpertFFN):
    """The class that a `GroupedExpertFFN` has while it holds adapters."""

    lora_up: Adapter
    lora_down: Adapter

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        up, down = self._projections()
        arguments = x, expert_ids, weights, up, resolve_activation(self.activation), down
        if self.low_memory and torch.is_grad_enabled():
            return checkpoint(unfused_ffn, *arguments, use_reentrant=False, preserve_rng_state=False)
        return unfused_ffn(*arguments)

    def on_sorted(self, rows: Tensor, group_ends: Tensor) -> Tensor:
        up, down = self._projections()
        return down(resolve_activation(self.activation)(up(rows, group_ends)), group_ends)

    def _projections(self) -> tuple[Projection, Projection]:
        gate_up, down, gate_up_bias, down_bias = self.tensors()
        return Projection(gate_up, gate_up_bias, self.lora_up), Projection(down, down_bias, self.lora_down)

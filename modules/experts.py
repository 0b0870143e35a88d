"""The feed-forward networks of a layer: the routed experts, and the one that every token shares."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moe_kernels import ClampedSwiGLU
from moe_kernels.experts import Experts, Projection
from moe_kernels.experts.activations import activate, resolve_activation
from moe_kernels.experts.fp8 import check_precision
from moe_kernels.modules.settings import check_sizes
from moe_kernels.modules.shards import draw_uniform_
from moe_kernels.ops.linear import batch_invariant_linear


def read_projection(module: nn.Module, weight: Tensor, bias: Tensor | None, adapter: str) -> Projection:
    """A projection of an experts module, with the adapter that the module may hold under that name."""
    child = getattr(module, adapter, None)
    return Projection(weight, bias, None if child is None else child.low_rank())


def run_experts(
    module: nn.Module,
    experts: Experts,
    x: Tensor,
    expert_ids: Tensor,
    topk_weights: Tensor,
    shared: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """The forward pass of an experts module, ours or a host's: through its dispatcher, if it has one."""
    if (dispatcher := getattr(module, "dispatcher", None)) is not None:
        return dispatcher(experts, x, expert_ids, topk_weights, shared)
    out = experts.routed(x, expert_ids, topk_weights)
    return out if shared is None else out + shared(x)


class GroupedExpertFFN(nn.Module):
    """E feed-forward networks, whose weights are named and shaped as in transformers' checkpoints.

    Attributes:
        gate_up_proj: `[E, 2I, H]`, gate rows first; `[E, I, H]` if the activation is not gated.
        down_proj: `[E, H, I]`.
        gate_up_proj_bias: `[E, 2I]` or `[E, I]`; None without `bias`.
        down_proj_bias: `[E, H]`; None without `bias`.
        activation, low_memory, precision: as in `expert_ffn`.
        dispatcher: set by `expert_parallel`; None while all experts are here.
    """

    dispatcher: Any = None
    precision: str | None = None

    def __init__(
        self,
        hidden_size: int,
        ffn_size: int,
        num_experts: int,
        *,
        activation: str | ClampedSwiGLU = "swiglu",
        bias: bool = False,
        low_memory: bool = False,
        precision: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(hidden_size=hidden_size, ffn_size=ffn_size, num_experts=num_experts)
        self.hidden_size, self.ffn_size, self.num_experts = hidden_size, ffn_size, num_experts
        check_precision(precision)
        self.activation, self.low_memory, self.precision = activation, low_memory, precision

        def per_expert(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(num_experts, *shape, device=device, dtype=dtype))

        pre_size = resolve_activation(activation).parts * ffn_size
        self.gate_up_proj = per_expert(pre_size, hidden_size)
        self.down_proj = per_expert(hidden_size, ffn_size)
        self.gate_up_proj_bias = per_expert(pre_size) if bias else None
        self.down_proj_bias = per_expert(hidden_size) if bias else None
        self.reset_parameters()

    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """The two weights and their biases, read anew at each call, since adapters and sharding swap them."""
        return self.gate_up_proj, self.down_proj, self.gate_up_proj_bias, self.down_proj_bias

    @torch.no_grad()
    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Draw each expert's weights as `nn.Linear` does, and zero the biases."""
        gate_up, down, *biases = self.tensors()
        for weight in (gate_up, down):
            draw_uniform_(weight, weight.shape[2] ** -0.5, generator)
        for bias in biases:
            if bias is not None:
                nn.init.zeros_(bias)

    def read(self) -> Experts:
        """The experts as the step takes them."""
        gate_up, down, gate_up_bias, down_bias = self.tensors()
        return Experts(
            read_projection(self, gate_up, gate_up_bias, "lora_up"),
            read_projection(self, down, down_bias, "lora_down"),
            resolve_activation(self.activation),
            low_memory=self.low_memory,
            precision=self.precision,
        )

    def forward(
        self, x: Tensor, expert_ids: Tensor, weights: Tensor, shared: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """`x [..., H]` through the experts `expert_ids [..., K]`, summed by `weights`, plus `shared(x)`."""
        return run_experts(self, self.read(), x, expert_ids, weights, shared)

    def on_sorted(self, rows: Tensor, group_ends: Tensor) -> Tensor:
        """Each expert on its part of `rows [R, H]`, as `group_ends [E]` marks it. Later rows give zeros."""
        if self.dispatcher is not None:  # sorted rows have no way to other ranks
            raise TypeError(
                "on_sorted does not work after expert_parallel: call experts(x, expert_ids, weights)"
            )
        return self.read().sorted(rows, group_ends)

    def extra_repr(self) -> str:
        return (
            f"{self.hidden_size}, {self.ffn_size}, num_experts={self.num_experts}, "
            f"activation={self.activation!r}, bias={self.down_proj_bias is not None}"
            + ("" if self.precision is None else f", precision={self.precision!r}")
        )


class BatchInvariantLinear(nn.Linear):
    """On a GPU, a token's result has the same bits whatever else is in the batch."""

    def forward(self, input: Tensor) -> Tensor:
        return batch_invariant_linear(input, self.weight, self.bias)


class SharedExpert(nn.Module):
    """A dense feed-forward network. With `gate`, its result is scaled by a sigmoid of the token."""

    def __init__(
        self,
        hidden_size: int,
        ffn_size: int,
        *,
        activation: str | ClampedSwiGLU,
        bias: bool,
        gate: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.activation = activation
        pre_size = resolve_activation(activation).parts * ffn_size
        self.gate_up_proj = BatchInvariantLinear(hidden_size, pre_size, bias, device, dtype)
        self.down_proj = BatchInvariantLinear(ffn_size, hidden_size, bias, device, dtype)
        self.gate = BatchInvariantLinear(hidden_size, 1, False, device, dtype) if gate else None

    def reset_parameters(self) -> None:
        """As `nn.Linear` does, which on a CPU would give all shards of a DTensor the same values."""
        for linear in filter(None, (self.gate_up_proj, self.down_proj, self.gate)):
            for parameter in linear.parameters():
                draw_uniform_(parameter, linear.in_features**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        out = self.down_proj(activate(self.activation, self.gate_up_proj(x)))
        return out if self.gate is None else out * self.gate(x).sigmoid()

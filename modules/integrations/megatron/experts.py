"""The experts module of a Megatron-Core `MoELayer`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from moe_kernels import ClampedSwiGLU
from moe_kernels.backends.activation import Activation
from moe_kernels.experts.activations import resolve_activation
from moe_kernels.experts.experts import Experts
from moe_kernels.experts.fp8 import check_precision
from moe_kernels.modules.integrations.megatron.checkpoint import sharded_linear
from moe_kernels.modules.integrations.megatron.linear import StackedLinear

_GATED = {F.silu: "swiglu", F.gelu: "geglu", F.relu: "reglu"}
_UNGATED = {F.silu: "silu", F.gelu: "gelu", F.relu: "relu", squared_relu: "relu2"}
_SIGMOID_SLOPES = {F.silu: 1.0, quick_gelu: 1.702}  # these are x * sigmoid(slope * x)
_UNSUPPORTED = ("fp4", "moe_mlp_glu_interleave_size", "activation_func_tanh_clamp_scale")


class FusedExperts(MegatronModule):
    """Stands where `TEGroupedMLP` or `SequentialMLP` stood, and shares their distributed checkpoints.

    Args:
        low_memory, precision: as in `expert_ffn`. Bind them with `functools.partial`.
    """

    def __init__(
        self,
        num_local_experts: int,
        config: Any,
        *,
        pg_collection: Any,
        name: str | None = None,
        low_memory: bool = False,
        precision: str | None = None,
    ) -> None:
        super().__init__(config=config)
        _check(config, precision)
        self.precision = precision
        self.activation, self.low_memory, self.groups = _activation(config), low_memory, pg_collection
        self.tp_group = pg_collection.expt_tp
        hidden, ffn = config.moe_latent_size or config.hidden_size, config.moe_ffn_hidden_size
        parts = 2 if config.gated_linear_unit else 1
        self.linear_fc1 = StackedLinear(
            config, self.tp_group, (num_local_experts, parts * ffn, hidden), 1, parts
        )
        self.linear_fc2 = StackedLinear(config, self.tp_group, (num_local_experts, hidden, ffn), 2)
        if config.perform_initialization:
            for expert in range(num_local_experts):  # in the order of `SequentialMLP`, for the same values
                self.linear_fc1.initialize(expert, config.init_method)
                self.linear_fc2.initialize(expert, config.output_layer_init_method)

    def forward(self, rows: Tensor, tokens_per_expert: Tensor, permuted_probs: Tensor) -> tuple[Tensor, None]:
        """The weighted results for `rows [R, H]`, and no bias, since that is in them."""
        group_ends = tokens_per_expert.cumsum(0, dtype=torch.int32).to(rows.device, non_blocking=True)
        up, down = self.linear_fc1.read(), self.linear_fc2.read()
        experts = Experts(up, down, self.activation, low_memory=self.low_memory, precision=self.precision)
        if self.config.moe_apply_probs_on_input:
            return experts.sorted((permuted_probs[:, None] * rows).to(rows.dtype), group_ends), None
        return experts.sorted(rows, group_ends, permuted_probs), None

    def backward_dw(self) -> None:
        """Compute the weight gradients that backward has put off."""
        self.linear_fc2.backward_dw()
        self.linear_fc1.backward_dw()

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple = (), metadata: dict | None = None
    ) -> dict:
        """With the keys and the global shapes of Megatron's own experts."""
        by_expert = (metadata or {}).get("singleton_local_shards", False)
        entries: dict[str, Any] = {}
        for name in ("linear_fc1", "linear_fc2"):
            entries |= sharded_linear(
                getattr(self, name), prefix, name, sharded_offsets, self.groups, by_expert
            )
        return entries


def _check(config: Any, precision: str | None) -> None:
    check_precision(precision)
    if config.fp8 and precision is None:
        raise ValueError(
            "the config's fp8 is TransformerEngine's: give FusedExperts precision='fp8' for ours"
        )
    for name in _UNSUPPORTED:
        if getattr(config, name):
            raise ValueError(f"FusedExperts does not support {name}={getattr(config, name)!r}")
    if config.expert_gtp_weight_remat_size > 1:
        raise ValueError("FusedExperts does not support expert_gtp_weight_remat_size above 1")
    if config.add_bias_linear and config.expert_tensor_parallel_size > 1:
        raise ValueError(
            "FusedExperts does not support add_bias_linear with expert_tensor_parallel_size above 1"
        )
    if config.moe_apply_probs_on_input and config.moe_router_topk != 1:
        raise ValueError(f"moe_apply_probs_on_input needs moe_router_topk=1, got {config.moe_router_topk}")


def _activation(config: Any) -> Activation | Callable[[Tensor], Tensor]:
    """The fused activation that is the config's, or else the config's function, which runs unfused."""
    function, limit, offset = (
        config.activation_func,
        config.activation_func_clamp_value,
        config.glu_linear_offset,
    )
    if not config.gated_linear_unit:
        return resolve_activation(_UNGATED[function]) if function in _UNGATED else function
    if limit is None and not offset and function in _GATED:
        return resolve_activation(_GATED[function])
    limit = torch.inf if limit is None else limit
    if function in _SIGMOID_SLOPES:
        return resolve_activation(
            ClampedSwiGLU(limit=limit, alpha=_SIGMOID_SLOPES[function], up_offset=offset)
        )

    def gate(pre: Tensor) -> Tensor:
        gate, up = pre.chunk(2, dim=1)
        return function(gate.clamp(max=limit)) * (up.clamp(-limit, limit) + offset)

    return gate

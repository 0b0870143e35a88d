"""`experts_implementation="moe_kernels"` for transformers, through its own experts interface."""

import inspect
from typing import Any

import torch
from torch import Tensor

from moe_kernels import expert_ffn
from moe_kernels.backends import warn_once
from moe_kernels.experts.activations import resolve_activation
from moe_kernels.modules.lora.ffn import adapted_ffn
from moe_kernels.modules.lora.unfused import Projection, unfused_ffn

try:
    from transformers.integrations.moe import ExpertsInterface, use_experts_implementation
except ImportError as error:
    raise ImportError(
        "moe_kernels.modules.hf needs transformers: pip install 'moe-training-kernels[transformers]'"
    ) from error

from moe_kernels.modules.integrations.transformers.gates import fused_activation

NAME = "moe_kernels"

_KNOWN_OPTIONS = (
    "experts_class",
    "experts_interface",
    "is_concatenated",
    "is_transposed",
    "has_bias",
    "has_gate",
    "has_post_expert_norm",
)
# What a later transformers lets an experts class declare, with the defaults. Ignoring one would be silent.
_UNKNOWN_OPTIONS = {
    name: option.default
    for name, option in inspect.signature(use_experts_implementation).parameters.items()
    if name not in _KNOWN_OPTIONS
}


def register() -> None:
    """Let transformers take `experts_implementation="moe_kernels"`. Calling it again changes nothing."""
    ExpertsInterface.register(NAME, experts_forward)


def _projections(experts: Any) -> tuple[Projection, Projection]:
    """The module's two linear maps as views. They are read anew at each call: PEFT and FSDP swap them."""

    def read(name: str, adapter: str) -> Projection:
        weight = getattr(experts, name)
        return Projection(
            weight.mT if experts.is_transposed else weight,
            getattr(experts, f"{name}_bias") if experts.has_bias else None,
            getattr(experts, adapter, None),
        )

    return read("gate_up_proj" if experts.has_gate else "up_proj", "lora_up"), read("down_proj", "lora_down")


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Stands in for the `forward` of a transformers experts module, whose argument names it keeps."""
    for name, default in _UNKNOWN_OPTIONS.items():
        if getattr(experts, name, default) != default:
            raise ValueError(
                f"{type(experts).__name__} sets {name}, which moe_kernels does not know: "
                "use another experts_implementation"
            )
    up, down = _projections(experts)
    x = hidden_states
    if x.is_meta or not torch.is_autocast_enabled(x.device.type):
        x = x.to(up.weight.dtype)  # as transformers' grouped_mm does: some models keep float32 norms
    post_norm = experts._apply_post_expert_norm if getattr(experts, "has_post_expert_norm", False) else None
    fused, routing = fused_activation(experts), (top_k_index, top_k_weights)
    if fused is None or post_norm is not None:
        if not torch.compiler.is_compiling():
            warn_once(f"{type(experts).__name__} runs unfused: no fused kernel matches its gate or norm")
        gate = experts._apply_gate if experts.has_gate else experts.act_fn
        out = unfused_ffn(x, *routing, up, gate, down, post_norm)
    elif up.adapter is not None:
        out = adapted_ffn(x, *routing, up, resolve_activation(*fused), down)
    else:
        out = expert_ffn(
            x,
            up.weight,
            down.weight,
            *routing,
            activation=fused[0],
            interleaved=fused[1],
            gate_up_bias=up.bias,
            down_bias=down.bias,
        )
    return out.to(hidden_states.dtype)

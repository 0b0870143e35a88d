"""`experts_implementation="moe_kernels"` for transformers, through its own experts interface."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_kernels.backends import warn_once
from moe_kernels.experts import Experts, Projection
from moe_kernels.experts.activations import resolve_activation
from moe_kernels.modules.experts import read_projection, run_experts

try:
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
    from transformers.integrations.moe import ExpertsInterface, use_experts_implementation
except ImportError as error:
    raise ImportError(
        "moe_kernels.modules.hf needs transformers: pip install 'moe-training-kernels[transformers]'"
    ) from error

from moe_kernels.modules.integrations.transformers.fp8_checkpoints import is_scaled, scaled_weight
from moe_kernels.modules.integrations.transformers.gates import fused_activation

NAME, FP8_NAME = "moe_kernels", "moe_kernels_fp8"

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
    """Let transformers take `experts_implementation="moe_kernels"`, and "moe_kernels_fp8"."""
    for interface in (ExpertsInterface, ALL_FP8_EXPERTS_FUNCTIONS):  # FP8 checkpoints have their own
        interface.register(NAME, experts_forward)
        interface.register(FP8_NAME, experts_forward)


def _projection(module: Any, name: str, adapter: str, dtype: torch.dtype) -> Projection:
    weight = scaled_weight(module, name, dtype) if is_scaled(module) else getattr(module, name)
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    return read_projection(module, weight.mT if module.is_transposed else weight, bias, adapter)


def _post_norm(module: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    if not getattr(module, "has_post_expert_norm", False):
        return None
    if hasattr(module, "_apply_post_expert_norm"):
        return module._apply_post_expert_norm
    return lambda rows, expert_ids: module.post_expert_norm(rows)  # transformers 5.20 to 5.25


def read(module: Any, dtype: torch.dtype) -> Experts:
    """A transformers experts module as the step takes it. PEFT and FSDP swap its weights between calls.

    Args:
        dtype: what the weights of an FP8 checkpoint are decoded to.
    """
    for name, default in _UNKNOWN_OPTIONS.items():
        if getattr(module, name, default) != default:
            raise ValueError(
                f"{type(module).__name__} sets {name}, which moe_kernels does not know: "
                "use another experts_implementation"
            )
    if (fused := fused_activation(module)) is not None:
        activation: Any = resolve_activation(*fused)
    else:
        activation = module._apply_gate if module.has_gate else module.act_fn
        if not torch.compiler.is_compiling():
            warn_once(f"{type(module).__name__} runs unfused: no fused kernel matches its gate")
    implementation = getattr(getattr(module, "config", None), "_experts_implementation", NAME)
    return Experts(
        _projection(module, "gate_up_proj" if module.has_gate else "up_proj", "lora_up", dtype),
        _projection(module, "down_proj", "lora_down", dtype),
        activation,
        _post_norm(module),
        precision="fp8" if implementation == FP8_NAME else None,
    )


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Stands in for the `forward` of a transformers experts module, whose argument names it keeps."""
    if is_scaled(module) and not module.down_proj.is_floating_point():
        warn_once("this checkpoint's FP4 experts run on transformers' own kernels")
        return ALL_FP8_EXPERTS_FUNCTIONS["grouped_mm"](module, hidden_states, top_k_index, top_k_weights)
    experts, x = read(module, hidden_states.dtype), hidden_states
    if x.is_meta or not torch.is_autocast_enabled(x.device.type):
        x = x.to(experts.up.weight.dtype)  # as transformers' grouped_mm does: some models keep float32 norms
    return run_experts(module, experts, x, top_k_index, top_k_weights).to(hidden_states.dtype)

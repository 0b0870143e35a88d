"""Which of transformers' architectures computes what a recipe does, and its configuration."""

from collections.abc import Callable
from typing import Any, NamedTuple

from moe_kernels.recipes.config.recipe import Recipe
from moe_kernels.recipes.config.settings import Settings, to_settings
from moe_kernels.recipes.decoder import NORM_EPS
from moe_kernels.recipes.errors import InputError

# Gated activations → transformers' names. It has no feed-forward network without a gate in these models.
_GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_pytorch_tanh", "reglu": "relu"}

# Setting → the values that an architecture can express. The others act only in training, or not at all.
Limits = dict[str, tuple]
_GATED: Limits = {"moe.activation": tuple(_GATES)}
_DROPLESS: Limits = {"router.selection": ("top_k", "sinkhorn"), "router.capacity_factor": (0,)}
_NO_BIASES: Limits = {"moe.bias": (False,), "router.bias": (False,)}
_SOFTMAX: Limits = {"router.score": ("softmax",), "router.bias_step": (0,), "router.num_groups": (1,)}
_ONLY_EXPERTS: Limits = {"moe.shared_ffn_size": (0,), "model.dense_layers": (0,), "model.moe_every": (1,)}
_NORMALIZED: Limits = {"router.normalize": (True,)}
_CLAMPED: Limits = {
    "moe.activation": ("clamped_swiglu",),
    "moe.swiglu_limit": (7.0,),
    "moe.swiglu_alpha": (1.702,),
    "moe.swiglu_up_offset": (1.0,),
}
_DEEPSEEK: Limits = {
    "router.score": ("sigmoid",),
    "router.group_top_k": (2,),
    "moe.shared_gate": (False,),
    "model.moe_every": (1,),
}


def _dense_width(recipe: Recipe) -> dict[str, Any]:
    """One width serves all blocks, and a narrower network is padded with zeros."""
    model, moe = recipe.model, recipe.moe
    others = model.dense_ffn_size if len(model.moe_blocks) < model.layers else 0
    return {"intermediate_size": max(moe.top_k * moe.ffn_size + moe.shared_ffn_size, others)}


def _llama(recipe: Recipe) -> dict[str, Any]:
    return _dense_width(recipe) | {"mlp_bias": recipe.moe.bias}


def _mistral(recipe: Recipe) -> dict[str, Any]:
    return _dense_width(recipe) | {"sliding_window": None}


def _mixtral(recipe: Recipe) -> dict[str, Any]:
    moe = recipe.moe
    return {
        "intermediate_size": moe.ffn_size,
        "num_local_experts": moe.num_experts,
        "num_experts_per_tok": moe.top_k,
    }


def _gpt_oss(recipe: Recipe) -> dict[str, Any]:
    return _mixtral(recipe) | {"layer_types": ["full_attention"] * recipe.model.layers}


def _with_dense_blocks(recipe: Recipe) -> dict[str, Any]:
    return {
        "intermediate_size": recipe.model.dense_ffn_size,
        "moe_intermediate_size": recipe.moe.ffn_size,
        "num_experts_per_tok": recipe.moe.top_k,
        "norm_topk_prob": recipe.router.normalize,
    }


def _qwen2_moe(recipe: Recipe) -> dict[str, Any]:
    return _with_dense_blocks(recipe) | {
        "num_experts": recipe.moe.num_experts,
        "shared_expert_intermediate_size": recipe.moe.shared_ffn_size
        or 8,  # of zeros, if the recipe has none
        "mlp_only_layers": [n for n in range(recipe.model.layers) if n not in recipe.model.moe_blocks],
        "qkv_bias": False,
    }


def _glm4_moe(recipe: Recipe) -> dict[str, Any]:
    moe, router = recipe.moe, recipe.router
    grouped = router.top_groups < router.num_groups
    return _with_dense_blocks(recipe) | {
        "n_routed_experts": moe.num_experts,
        "n_shared_experts": max(-(-moe.shared_ffn_size // moe.ffn_size), 1),
        "first_k_dense_replace": recipe.model.dense_layers,
        "n_group": router.num_groups if grouped else 1,
        "topk_group": router.top_groups if grouped else 1,
        "partial_rotary_factor": 1.0,
        "num_mtp_layers": 0,
    }


class Architecture(NamedTuple):
    """A `model_type` of transformers, the settings that it needs, and its own part of the configuration."""

    model_type: str
    limits: Limits
    configure: Callable[[Recipe], dict[str, Any]]


_DENSE = (
    Architecture("mistral", _GATED | {"moe.bias": (False,)}, _mistral),
    Architecture("llama", _GATED, _llama),
)
_SPARSE = (
    Architecture(
        "mixtral", _GATED | _DROPLESS | _NO_BIASES | _SOFTMAX | _ONLY_EXPERTS | _NORMALIZED, _mixtral
    ),
    Architecture("qwen2_moe", _GATED | _DROPLESS | _NO_BIASES | _SOFTMAX, _qwen2_moe),
    Architecture("glm4_moe", _GATED | _DROPLESS | _NO_BIASES | _DEEPSEEK, _glm4_moe),
    Architecture("gpt_oss", _CLAMPED | _DROPLESS | _SOFTMAX | _ONLY_EXPERTS | _NORMALIZED, _gpt_oss),
)


def configuration(recipe: Recipe) -> dict[str, Any]:
    """Arguments for `AutoConfig.for_model`, of the first architecture that can express the recipe."""
    settings, model = to_settings(recipe), recipe.model
    if recipe.router.top_groups == recipe.router.num_groups:  # such groups limit nothing
        settings |= {"router.num_groups": 1, "router.group_top_k": 2}
    closest = min(_DENSE if model.dense else _SPARSE, key=lambda one: len(_obstacles(one, settings)))
    if obstacles := _obstacles(closest, settings):
        named = " or ".join(f"{key} = {settings[key]!r}" for key in obstacles)
        raise InputError(
            f"no architecture of transformers computes this recipe: the nearest, {closest.model_type}, "
            f"cannot express {named}"
        )
    return {
        "model_type": closest.model_type,
        "vocab_size": model.vocab_size,
        "hidden_size": model.hidden_size,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads or model.heads,
        "head_dim": model.head_size,
        "hidden_act": _GATES.get(recipe.moe.activation, "silu"),
        "max_position_embeddings": recipe.train.seq_len,
        "rope_parameters": {"rope_type": "default", "rope_theta": model.rope_base},
        "rms_norm_eps": NORM_EPS,
        "tie_word_embeddings": False,
        **closest.configure(recipe),
    }


def _obstacles(architecture: Architecture, settings: Settings) -> list[str]:
    return [key for key, values in architecture.limits.items() if settings[key] not in values]

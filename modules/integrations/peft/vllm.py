"""Adapters under the names that vLLM 0.36 looks for.

vLLM names its modules as the published checkpoints do, where transformers renames and fuses many of them.
"""

import re
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig
from torch import Tensor

from moe_kernels.modules.integrations.peft.layers import other_layers
from moe_kernels.modules.integrations.transformers.published import published
from moe_kernels.modules.lora.adapter import Factors
from moe_kernels.modules.lora.sharding import whole
from moe_kernels.modules.lora.sites import Site, active_names, find_sites, is_from, only_active

# vLLM reads the experts of these as PEFT stacks them (its `is_3d_moe_weight`), and all others one by one.
STACKED = (
    "Gemma4ForCausalLM",
    "Gemma4ForConditionalGeneration",
    "GptOssForCausalLM",
    "Qwen3_5MoeForConditionalGeneration",
    "Qwen3OmniMoeThinkerForConditionalGeneration",
    "Qwen3VLMoeForConditionalGeneration",
)

Pairs = dict[str, tuple[Tensor, Tensor]]  # a module's name -> its lora_A, and its lora_B with the scale in it


def vllm_adapter(model: Any) -> tuple[LoraConfig, dict[str, Tensor]]:
    """The active adapters with one rank, which zeros fill up, and a scale of 1."""
    if not is_from(model, "transformers"):
        raise TypeError(f'layout="vllm" needs a transformers model, got {type(model).__name__}')
    _check_plain_lora(model)
    dense, sites = (
        dict(_dense(model, name, layer) for name, layer in other_layers(model).items()),
        find_sites(model),
    )
    rank = max([*(len(a) for a, _ in dense.values()), *(site.rank for site in sites if site.is_adapted)])
    pairs = {name: _padded(a, b, rank) for name, (a, b) in dense.items()}
    for up, down in zip(sites[::2], sites[1::2], strict=True):
        if up.is_adapted or down.is_adapted:
            pairs |= _experts(model, up, down, rank)
    targets = sorted({re.sub(r"\.base_layer$", "", name).rpartition(".")[2] for name in pairs})
    tensors = {
        f"{name}.lora_{x}.weight": t for name, pair in pairs.items() for x, t in zip("AB", pair, strict=True)
    }
    return LoraConfig(r=rank, lora_alpha=rank, target_modules=targets), tensors


def _check_plain_lora(model: Any) -> None:
    layers = [module for module in model.modules() if is_from(module, "peft") and hasattr(module, "lora_A")]
    for config in (model.peft_config[name] for name in {n for layer in layers for n in active_names(layer)}):
        start = config.init_lora_weights
        for option, is_set in {
            "modules_to_save": config.modules_to_save,
            "trainable_token_indices": config.trainable_token_indices,
            "layer_replication": config.layer_replication,
            "bias": config.bias != "none",
            "init_lora_weights": start not in (True, False, "gaussian", "eva", "orthogonal"),  # they change W
        }.items():
            if is_set:
                raise ValueError(f'vLLM does not serve an adapter with this {option}: use layout="merged"')


def _dense(model: Any, name: str, layer: Any) -> tuple[str, tuple[Tensor, Tensor]]:
    adapter, weight = only_active(layer), _placeholder(layer.out_features, layer.in_features)
    stored = published(model, {name: weight})
    if (
        adapter not in layer.lora_A
        or not name.endswith(".weight")
        or next(iter(stored.values())) is not weight
    ):
        raise ValueError(f'{name} is no linear layer of the published checkpoint: use layout="merged"')
    a, b = whole(layer.lora_A[adapter].weight), whole(layer.lora_B[adapter].weight)
    return next(iter(stored)).removesuffix(".weight"), (a, b * layer.scaling[adapter])


def _experts(model: Any, up: Site, down: Site, rank: int) -> Pairs:
    (up_a, up_b), (down_a, down_b) = _factors(up, rank), _factors(down, rank)
    if any(cls.__name__ in STACKED for cls in type(model).__mro__):
        return {
            f"{up.prefix}base_layer": Factors(up_a, up_b, rank).for_peft(),
            down.prefix.rstrip("."): Factors(down_a, down_b, rank).for_peft(),
        }
    # A checkpoint that stores each expert apart gives the names. For any other they are vLLM's defaults.
    prefix, names = down.prefix, ("gate_proj", "up_proj", "down_proj")
    stored = next(iter(published(model, {down.target: _placeholder(*down.stored.shape)})))
    if match := re.fullmatch(r"(.*\.)\d+\.(\w+)\.weight", stored):
        prefix, names = match[1], ("w1", "w3", "w2") if match[2] == "w2" else names
    parts = {names[1]: (up_a, up_b), names[2]: (down_a, down_b)}
    if up.experts.has_gate:  # the two halves share `a`
        halves = up_b.chunk(2, 1) if up.experts.is_concatenated else (up_b[:, ::2], up_b[:, 1::2])
        parts |= {name: (up_a, half) for name, half in zip(names[:2], halves, strict=True)}
    return {f"{prefix}{e}.{name}": (a[e], b[e]) for name, (a, b) in parts.items() for e in range(len(a))}


def _factors(site: Site, rank: int) -> tuple[Tensor, Tensor]:
    """vLLM wants an adapter on both weights, so one that is missing is written as zeros."""
    if not site.is_adapted:
        experts, rows, columns = site.weight.shape
        return torch.zeros(experts, rank, columns), torch.zeros(experts, rows, rank)
    factors = site.read()
    return _padded(factors.a.cpu(), factors.b.cpu() * factors.scale, rank)


def _padded(a: Tensor, b: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    missing = rank - b.shape[-1]
    return F.pad(a, (0, 0, 0, missing)), F.pad(b, (0, missing))


def _placeholder(*shape: int) -> Tensor:
    return torch.empty(shape, device="meta")

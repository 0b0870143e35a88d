"""PEFT's adapters outside the experts' weights, for the exports that must understand every one of them."""

from typing import Any

from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from moe_kernels.modules.lora.sites import active_names, find_sites, only_active, plain_name


def other_layers(model: nn.Module) -> dict[str, Any]:
    """The layers with an active adapter, by the plain name of the parameter that it is added to."""
    on_experts = {site.wrapper for site in find_sites(model)}
    layers = {}
    for path, layer in model.named_modules():
        if not isinstance(layer, BaseTunerLayer) or layer in on_experts:
            continue
        if not isinstance(layer, LoraLayer):
            raise ValueError(f"{path} is a {type(layer).__name__} and no LoRA layer: use PEFT's own calls")
        if active_names(layer):
            name = only_active(layer)
            if name in layer.lora_variant or layer.lora_bias[name]:
                raise ValueError(f"{path} has a variant of LoRA, such as DoRA: use PEFT's own calls")
            if layer.merged:
                raise ValueError(f"PEFT has merged {path} already: call unmerge_adapter first")
            layers[f"{plain_name(model, path)}.{vars(layer).get('parameter_name', 'weight')}"] = layer
    return layers

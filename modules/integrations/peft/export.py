"""Adapters as a folder with `adapter_config.json` and `adapter_model.safetensors`, for PEFT or vLLM."""

import copy
import os
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model_state_dict
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import save_file
from torch import Tensor, nn

from moe_kernels.modules.integrations.peft import handover
from moe_kernels.modules.integrations.peft.keys import PREFIX, stored_prefix
from moe_kernels.modules.integrations.peft.vllm import vllm_adapter
from moe_kernels.modules.lora.adapter import Factors
from moe_kernels.modules.lora.sites import Site, adapted_sites, find_sites, plain_model
from moe_kernels.modules.lora.state import trained_state
from moe_kernels.modules.shards import is_sharded


def write_adapter(model: nn.Module, host: Any, folder: str | os.PathLike, for_vllm: bool) -> None:
    """Export the active adapter of PEFT's `host`, or without one the adapters that the experts hold."""
    if host is None and (others := trained_state(model)):
        raise ValueError(
            f"{next(iter(others))} was trained too, and an adapter's folder has no place for it: use "
            'layout="merged", save_pretrained or lora.save, or freeze it if it has not changed'
        )
    model = host or plain_model(model)
    if for_vllm:
        config, tensors = vllm_adapter(model)
    elif host is None:
        config, tensors = peft_adapter(model, {site: site.read() for site in adapted_sites(model)})
    elif any(site.adapter for site in find_sites(host)):  # release 0.1.0 pickled such models
        raise ValueError("the experts' adapters are not part of PEFT's: lora.save them, and lora.load anew")
    else:
        name = handover.active_adapter(host)
        config = copy.deepcopy(host.peft_config[name])
        tensors = get_peft_model_state_dict(host, adapter_name=name)
    config.base_model_name_or_path = vars(model).get("name_or_path") or None
    if not any(map(is_sharded, model.parameters())) or torch.distributed.get_rank() == 0:
        write_folder(config, tensors, folder)


def peft_adapter(model: nn.Module, factors: dict[Site, Factors]) -> tuple[LoraConfig, dict[str, Tensor]]:
    """What PEFT would save, had it made these adapters with `target_parameters`."""
    first = next(iter(factors.values()))
    config = LoraConfig(r=first.rank, lora_alpha=first.alpha, target_modules=[])
    tensors = {}
    for site, found in factors.items():
        inner = "base_layer." if site.side == "lora_up" else ""  # down's wrapper holds up's
        path = stored_prefix(model, site) + inner
        tensors[f"{path}lora_A.weight"], tensors[f"{path}lora_B.weight"] = found.for_peft()
    return handover.with_targets(config, {site.target: found for site, found in factors.items()}), tensors


def write_folder(config: LoraConfig, tensors: dict[str, Tensor], folder: str | os.PathLike) -> None:
    """Write the two files. safetensors takes no tensors that share memory, so each is copied."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    copies = {
        PREFIX + name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    save_file(copies, Path(folder, SAFETENSORS_WEIGHTS_NAME), metadata={"format": "pt"})
    config.inference_mode = True
    config.save_pretrained(os.fspath(folder))

"""A dense checkpoint with all adapters added in, written a layer at a time. The model is left as it is."""

import copy
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.integrations import dequantize_module_weight
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from safetensors.torch import save_file
from torch import Tensor, nn

from moe_kernels.modules.integrations.peft.layers import other_layers
from moe_kernels.modules.integrations.transformers.published import published
from moe_kernels.modules.lora import merging
from moe_kernels.modules.lora.adapter import Adapter
from moe_kernels.modules.lora.sites import WRAPPED, Site, find_sites, is_from, only_active, plain_model
from moe_kernels.modules.shards import is_sharded


class Place(NamedTuple):
    """Where one tensor of the plain model is now."""

    module: nn.Module
    attribute: str


@torch.no_grad()
def write_merged(model: Any, folder: str | os.PathLike, max_loss: float) -> None:
    """Write the checkpoint into a new or empty folder, which appears whole or not at all."""
    model, folder = plain_model(model), Path(folder).resolve()
    if not is_from(model, "transformers"):
        raise TypeError(
            f'layout="merged" needs a transformers model, got {type(model).__name__}: use lora.merge'
        )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} is not an empty folder: its files would mix with the checkpoint's")
    weights = Weights(model)
    merging.check_rounding((change for name in weights.adapted for change in weights.changes(name)), max_loss)
    layers: dict[str, list[str]] = {}
    for name in weights.places:
        layers.setdefault(layer[0] if (layer := re.match(r".*?\.\d+\.", name)) else "", []).append(name)

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as scratch:
        partial = Path(scratch, "checkpoint")
        _write_configs(model, partial)
        index: dict[str, Any] = {"metadata": {"total_size": 0}, "weight_map": {}}
        for number, names in enumerate(layers.values(), 1):
            file = f"model-{number:05}-of-{len(layers):05}.safetensors"
            sizes = _write_layer(
                published(model, {name: weights.merged(name) for name in names}), partial / file
            )
            index["weight_map"] |= dict.fromkeys(sizes, file)
            index["metadata"]["total_size"] += sum(sizes.values())
        (partial / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        partial.replace(folder)


def _write_layer(tensors: dict[str, Tensor], path: Path) -> dict[str, int]:
    save_file(
        {name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata={"format": "pt"}
    )
    return {name: tensor.nbytes for name, tensor in tensors.items()}


def _write_configs(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


class Weights:
    """The plain model's tensors, each made dense and merged when it is asked for."""

    def __init__(self, model: nn.Module) -> None:
        self.adapted: dict[str, Any] = other_layers(model)
        for site in find_sites(model):
            if site.is_adapted:
                merging.check_whole(site)
                self.adapted[site.target] = site
        self.places: dict[str, Place] = {}
        first_names: dict[int, str] = {}
        for name, place in _places(model, ""):
            stored = (place.module._parameters | place.module._buffers).get(place.attribute, place)
            if is_sharded(stored) or getattr(stored, "is_meta", False):
                raise ValueError(f"{name} must be whole and in memory, not sharded or on meta")
            if (first := first_names.setdefault(id(stored), name)) == name:
                self.places[name] = place
            elif self.adapted.keys() & {first, name}:
                raise ValueError(f"{first} and {name} are one tied weight, and an adapter changes only one")

    def dense(self, name: str) -> Tensor:
        module, attribute = self.places[name]
        if attribute == "weight" and is_from(module, "bitsandbytes"):
            return dequantize_module_weight(module)
        tensor = merging.unpacked(getattr(module, attribute))
        if attribute in module._parameters and tensor.element_size() < 2:
            raise ValueError(f"{name} is quantised as {tensor.dtype}: open the model with hf.load_packed")
        return tensor.detach()

    def changes(self, name: str) -> Iterator[merging.Change]:
        """The tensor's matrices, with what its adapter adds to each."""
        if isinstance(adapter := self.adapted[name], Site):
            yield from merging.changes(adapter.weight, adapter.read())
        else:
            yield self.dense(name), adapter.get_delta_weight(only_active(adapter)).float()

    def merged(self, name: str) -> Tensor:
        """On the CPU."""
        if name not in self.adapted:
            return self.dense(name).cpu()
        if not isinstance(site := self.adapted[name], Site):
            ((matrix, change),) = self.changes(name)
            return (matrix + change).to("cpu", matrix.dtype)
        sums = torch.empty(site.stored.shape, dtype=site.stored.dtype)
        matrices = sums.mT if getattr(site.experts, "is_transposed", False) else sums
        for place, (matrix, change) in zip(matrices, self.changes(name), strict=True):
            place.copy_(matrix + change)
        return sums


def _places(module: Any, prefix: str) -> Iterator[tuple[str, Place]]:
    """The parameters and persistent buffers of the model that `merge_and_unload` would leave."""
    if isinstance(module, BaseTunerLayer):
        yield from _places(module.base_layer, prefix)
    elif isinstance(module, ModulesToSaveWrapper):
        copies = [module.modules_to_save[n] for n in module.active_adapters if n in module.modules_to_save]
        yield from _places(copies[0] if copies else module.original_module, prefix)
    elif isinstance(module, AuxiliaryTrainingWrapper):
        raise ValueError(f"{prefix.rstrip('.')} is a {type(module).__name__}: use PEFT's merge_and_unload")
    elif not isinstance(module, Adapter):
        stored = [
            name for name, tensor in (module._parameters | module._buffers).items() if tensor is not None
        ]
        for name in [*stored, *getattr(module, "parametrizations", ())]:
            if name not in module._non_persistent_buffers_set:
                yield prefix + name, Place(module, name)
        for name, child in module._modules.items():
            if child is not None and name != "parametrizations":
                yield from _places(child, prefix if name in WRAPPED else f"{prefix}{name}.")

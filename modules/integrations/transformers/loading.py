"""`load_packed`: `from_pretrained` on a state dict whose entries are read, and packed, one at a time.

A quantizer of our own lasts only as long as the loading. It tells transformers how small the experts will be,
and makes it read in order, where its threads would run layers ahead.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter
from transformers.quantizers import AutoHfQuantizer, HfQuantizer, register_quantizer

from moe_kernels.modules import lora
from moe_kernels.modules.integrations.transformers.checkpoint import Checkpoint, Stored
from moe_kernels.modules.integrations.transformers.experts import FP8_NAME, NAME, register
from moe_kernels.modules.integrations.transformers.schemes import schemes_of
from moe_kernels.modules.integrations.transformers.stacks import Stack, take_stacks
from moe_kernels.modules.packing import expert_weights, set_packed
from moe_kernels.modules.shards import from_local, local
from moe_kernels.quant.formats import check_format
from moe_kernels.quant.packed import DTYPES, PackedWeight

_METHOD = "moe_kernels_loader"
_HUB_OPTIONS = "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"
_UNSUPPORTED = "distributed_config", "tp_plan", "gguf_file", "state_dict", "variant"


def load_packed(
    path: str | os.PathLike, format: str | None = None, *, mesh: Any = None, **kwargs: Any
) -> Any:
    """Open a transformers checkpoint with its experts packed, frozen and on our kernels.

    Args:
        path: a folder or a name on the hub, with safetensors files.
        format: how to pack experts that are stored dense. Those stored packed are kept bit for bit.
        mesh: a device mesh with one axis. Each rank reads only its own experts, for `expert_parallel`.
        kwargs: as for `from_pretrained`. `quantization_config` may be a `BitsAndBytesConfig` for the dense
            layers, which are otherwise decoded to `dtype`.
    """
    return _load(path, format, mesh, True, kwargs)


def load_sharded(path: str | os.PathLike, mesh: Any, **kwargs: Any) -> Any:
    """Open a transformers checkpoint for `expert_parallel`: each rank of `mesh` reads only its own experts.

    They stay as they are stored: dense ones train, and packed ones are frozen. `kwargs` are `load_packed`'s.
    """
    return _load(path, None, mesh, False, kwargs)


def _load(path: str | os.PathLike, format: str | None, mesh: Any, packed: bool, kwargs: dict) -> Any:
    _check_arguments(format, kwargs)
    register()
    checkpoint = Checkpoint(path, {name: kwargs.pop(name) for name in _HUB_OPTIONS if name in kwargs})
    dense, wants_report = kwargs.pop("quantization_config", None), kwargs.pop("output_loading_info", False)
    dtype = kwargs.pop("dtype", None) or kwargs.pop("torch_dtype", None) or "auto"
    model_class, config, settings, kwargs = _configure(checkpoint, kwargs)
    job = _Job(
        checkpoint,
        checkpoint.weights(schemes_of(settings)),
        format,
        packed,
        mesh,
        dense,
        kwargs.get("key_mapping"),
    )
    if generation := checkpoint.read_json("generation_config.json"):
        kwargs.setdefault("generation_config", transformers.GenerationConfig.from_dict(generation))
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=job.state,
        dtype=(config.dtype or torch.bfloat16) if dtype == "auto" else dtype,
        quantization_config=job,
        output_loading_info=True,
        **{"experts_implementation": NAME} | kwargs,
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"{checkpoint.path} lacks {len(missing)} of the model's weights, such as {missing[0]}"
        )
    model.name_or_path = model.config.name_or_path = checkpoint.path
    if checkpoint.find("adapter_config.json"):  # as `from_pretrained` does, which was given no path
        _load_adapter(model, checkpoint)
    return (model, report) if wants_report else model


def _load_adapter(model: Any, checkpoint: Checkpoint) -> None:
    """Apply the PEFT adapter that lies beside the weights, as after `lora.attach` and `save_pretrained`."""
    conversions = model._weight_conversions
    model.load_adapter(checkpoint.path, adapter_kwargs=checkpoint.hub)
    model._weight_conversions = conversions
    lora.accelerate(model)


def adopt(model: nn.Module) -> None:
    """Set the transformers models in `model`, whose experts were just packed, to run and save them so."""
    register()
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            # `save_pretrained` undoes these, and would cut the records as it cuts matrices.
            names = [name for name, _, _ in expert_weights(module)]
            used = getattr(module, "_weight_conversions", None) or []
            module._weight_conversions = [
                rule for rule in used if not _converts(rule.reverse_transform(), names)
            ]
    for _, experts, _ in expert_weights(model):
        config = getattr(experts, "config", None)
        if config is not None and config._experts_implementation not in (NAME, FP8_NAME):
            config._experts_implementation = NAME


def _converts(rule: Any, names: Any) -> bool:
    return isinstance(rule, WeightConverter) and any(rule.rename_source_key(name)[1] for name in names)


def _check_arguments(format: str | None, kwargs: dict[str, Any]) -> None:
    if format is not None:
        check_format(format)
    for name in _UNSUPPORTED:
        if kwargs.get(name) is not None:
            raise ValueError(f"load_packed does not take {name}")
    if not isinstance(kwargs.get("quantization_config"), transformers.BitsAndBytesConfig | None):
        raise TypeError("quantization_config is for the dense layers, and must be a BitsAndBytesConfig")


def _configure(
    checkpoint: Checkpoint, kwargs: dict[str, Any]
) -> tuple[Any, Any, dict | None, dict[str, Any]]:
    """The model's class, its config without quantisation, that quantisation, and the arguments left over."""
    stored = transformers.PreTrainedConfig.get_config_dict(checkpoint.path, **checkpoint.hub)[0]
    if not stored:
        raise FileNotFoundError(f"{checkpoint.path} has no config.json")
    settings = _pop_quantization(stored)
    if settings is None and (modelopt := checkpoint.read_json("hf_quant_config.json")):
        settings = {"quant_method": "modelopt", **modelopt["quantization"]}
    # By architecture first: Kimi-K2 has a model type of its own, and DeepSeek-V3's architecture.
    model_type = stored.pop("model_type", None)
    model_class = getattr(transformers, (stored.get("architectures") or [""])[0], None)
    if model_class is None:
        if model_type not in transformers.CONFIG_MAPPING:
            raise ValueError(f"transformers has no model of type {model_type!r}, and remote code is not run")
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[model_type]]
    if (given := kwargs.pop("config", None)) is not None:
        stored = given.to_dict()
        _pop_quantization(stored)
    implementations = {name: kwargs.pop(name) for name in list(kwargs) if name.endswith("_implementation")}
    config, kwargs = model_class.config_class.from_dict(stored, return_unused_kwargs=True, **kwargs)
    return model_class, config, settings, kwargs | implementations


def _pop_quantization(config: dict[str, Any]) -> dict | None:
    of_text = (config.get("text_config") or {}).pop("quantization_config", None)
    return config.pop("quantization_config", None) or of_text


@dataclass
class _Entry:
    """Stands in a state dict for a tensor, which transformers takes as `entry[...].to(device=, dtype=)`."""

    to: Callable[..., Tensor]

    def __getitem__(self, everything: Any) -> "_Entry":
        return self


@dataclass
class _Job:
    """One loading. It reaches the quantizer as its configuration."""

    checkpoint: Checkpoint
    weights: dict[str, Stored]
    format: str | None
    packed: bool  # the caller asked for packed experts
    mesh: Any
    dense: Any  # the dense layers' `BitsAndBytesConfig`, or None
    key_mapping: dict | None
    state: dict[str, _Entry] = field(default_factory=dict)
    quant_method: str = _METHOD

    def __deepcopy__(self, memo: dict) -> "_Job":
        return self

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}

    def fill_state(self, model: nn.Module) -> dict[str, Stack]:
        """Give `state` an entry for each weight, now that the model says which are the experts'."""
        stacks = take_stacks(model, self.weights, self.format, self.key_mapping)
        if not stacks:
            raise ValueError(
                f"{type(model).__name__} has no experts that use transformers' experts interface"
            )
        formats = {stack.stored_format() for stack in stacks.values()} - {None}
        if self.packed and self.format is None and not formats:
            raise ValueError(
                f"the experts in {self.checkpoint.path} are not packed: name a format, such as 'nf4'"
            )
        if self.format is not None and (others := formats - {self.format}):
            raise ValueError(
                f"the experts are stored as {others.pop()}, and {self.format} would round them again"
            )
        self.state |= {key: _Entry(partial(self._read_dense, key)) for key in self.weights}
        self.state |= {name: _Entry(partial(self._read_experts, stack)) for name, stack in stacks.items()}
        return stacks

    def _read_dense(self, key: str, device: Any, dtype: torch.dtype) -> Tensor:
        weight = self.weights[key].read()
        if isinstance(weight, PackedWeight):
            return weight.with_records(weight.records.to(device)).dequantize(dtype)
        if dtype.is_floating_point and weight.dtype not in DTYPES and weight.dim() > 1:
            raise ValueError(f"{key} is stored as {weight.dtype}, in a layout that is not supported")
        return weight.to(device, dtype, copy=True)  # or it would keep its whole file mapped

    def _read_experts(self, stack: Stack, device: Any, dtype: torch.dtype) -> Tensor:
        ranks, rank = (1, 0) if self.mesh is None else (self.mesh.size(), self.mesh.get_local_rank())
        each, rest = divmod(stack.shape[0], ranks)
        if rest:
            raise ValueError(f"{stack.shape[0]} experts cannot be shared evenly among {ranks} ranks")
        weight = stack.read(range(rank * each, (rank + 1) * each), device).to(dtype)
        self.checkpoint.close()
        trains = not isinstance(weight, PackedWeight)
        return nn.Parameter(weight if self.mesh is None else from_local(weight, self.mesh), trains)


class _Unquantized(HfQuantizer):
    """For dense layers that stay as they are."""

    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def postprocess_model(self, model: Any, **kwargs: Any) -> None:
        del (
            model.hf_quantizer,
            model.quantization_method,
            model.is_quantized,
            model.config.quantization_config,
        )


@register_quantizer(_METHOD)
class _Loader(_Unquantized):
    """Answers for the experts, and passes the rest on to the dense layers' quantizer."""

    def __init__(self, job: _Job, **kwargs: Any) -> None:
        super().__init__(job, **kwargs)
        self.job, self.sizes = job, {}  # type: ignore[var-annotated]
        quantizer = _Unquantized if job.dense is None else AutoHfQuantizer.from_config
        self.dense = quantizer(job.dense or job, pre_quantized=False)
        for name in (
            "update_dtype",
            "update_device_map",
            "adjust_max_memory",
            "param_needs_quantization",
            "get_quantize_ops",
        ):
            setattr(self, name, getattr(self.dense, name))

    def validate_environment(self, device_map: Any = None, **kwargs: Any) -> None:
        places = {str(place) for place in device_map.values()} if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                "the device_map offloads to the CPU or the disk, where a packed model cannot train: "
                "give it more GPU memory, or a 4-bit quantization_config for the dense layers"
            )
        self.dense.validate_environment(device_map=device_map, **kwargs)

    def preprocess_model(self, model: Any, **kwargs: Any) -> None:
        self.sizes = {name: stack.element_size() for name, stack in self.job.fill_state(model).items()}
        self.dense.preprocess_model(model, **kwargs)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self.sizes.get(param_name) or self.dense.param_element_size(model, param_name, param)

    def update_weight_conversions(self, rules: list, *args: Any, **kwargs: Any) -> list:
        return [rule for rule in rules if not _converts(rule, self.sizes)]  # the stacks come converted

    def postprocess_model(self, model: Any, **kwargs: Any) -> None:
        self.job.checkpoint.close()
        for _, experts, name in expert_weights(model):
            if isinstance(local(getattr(experts, name)), PackedWeight):
                set_packed(experts, name, getattr(experts, name))
        model.hf_quantizer = self.dense
        self.dense.postprocess_model(model, **kwargs)

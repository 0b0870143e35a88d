"""LoRA on the experts, of a `MoELayer` or of a transformers model: attach, save, load and merge."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from moe_kernels.modules.experts import GroupedExpertFFN
from moe_kernels.modules.lora import file as lora_file
from moe_kernels.modules.lora.adapter import Adapter
from moe_kernels.modules.settings import check_factors, check_model, check_sizes
from moe_kernels.ops.checks import FLOATS, check_dtype

__all__ = ["attach", "load", "merge", "save"]

_SIDES = ("lora_up", "lora_down")  # the children that an experts module gains


def attach(
    model: nn.Module,
    rank: int,
    *,
    alpha: float | None = None,
    dtype: torch.dtype = torch.float32,
    freeze_rest: bool = True,
) -> None:
    """Give both weights of every expert in `model` an adapter, and freeze the experts' own parameters.

    A transformers model is switched to `experts_implementation="moe_kernels"`.

    Args:
        rank: of each expert's adapters.
        alpha: the adapters are scaled by `alpha / rank`; by default, by 1.
        dtype: of the adapters' parameters. Their matmuls run in the dtype of the experts'.
        freeze_rest: freeze every other parameter of `model` too.
    """
    check_sizes(rank=rank)
    alpha = rank if alpha is None else alpha
    check_factors(alpha=alpha, positive=True)
    check_dtype("dtype", dtype, FLOATS)
    weights = _adaptable_weights(model)
    _install(model, {name: Adapter(w, rank, alpha, dtype) for name, w in weights.items()}, freeze_rest)


def save(model: nn.Module, path: str | os.PathLike) -> None:
    """Write the adapters, and nothing else, to one file. Under FSDP, call it on every rank."""
    adapters = _required_adapters(model)
    lora_file.write({lora_file.stored_name(model, name): adapter for name, adapter in adapters.items()}, path)


def load(model: nn.Module, path: str | os.PathLike, *, freeze_rest: bool = True) -> None:
    """Read saved adapters into those of `model`. If it has none, attach them as `attach` does."""
    stored, present = lora_file.read(path), _adapters(model)
    weights = _weights(model) if present else _adaptable_weights(model)
    places = {lora_file.stored_name(model, name): name for name in weights}
    stored = {places.get(name, name): adapter for name, adapter in stored.items()}
    if differ := sorted(stored.keys() ^ weights.keys()):
        where = "the model" if differ[0] in weights else "the file"
        raise ValueError(f"{path} is for another model: only {where} has a place for {differ[0]}")
    for name, (a, b, _) in stored.items():
        _check_whole(name, weights[name])
        if (a.shape[0], b.shape[1], a.shape[2]) != weights[name].shape:
            raise ValueError(
                f"{path} is for another model: {name} fits a weight of shape "
                f"{[a.shape[0], b.shape[1], a.shape[2]]}, not {list(weights[name].shape)}"
            )
        if present and present[name].rank != a.shape[1]:
            raise ValueError(f"{name} has rank {a.shape[1]} in {path}, but {present[name].rank} in the model")
    if not present:
        present = {n: Adapter(weights[n], a.shape[1], alpha, a.dtype) for n, (a, _, alpha) in stored.items()}
        _install(model, present, freeze_rest)
    for name, (a, b, alpha) in stored.items():
        present[name].load_state_dict({"a": a, "b": b})
        present[name].alpha = alpha


def merge(model: nn.Module) -> None:
    """Add the adapters to the experts' weights in place, and remove them. What was frozen stays frozen."""
    adapters, weights = _required_adapters(model), _weights(model)
    owners: dict[tuple[torch.device, int], str] = {}
    for name, adapter in adapters.items():
        _check_whole(name, weights[name])
        if not (adapter.a.isfinite().all() and adapter.b.isfinite().all()):
            raise ValueError(f"{name} holds NaN or infinity, which merging would spread to the weights")
        if (first := owners.setdefault((weights[name].device, weights[name].data_ptr()), name)) != name:
            raise ValueError(f"{first} and {name} adapt one tied weight, which cannot take both")
    for name, adapter in adapters.items():
        adapter.add_to(weights[name])
        parent, _, side = name.rpartition(".")
        delattr(model.get_submodule(parent), side)
    for experts in _experts(model).values():
        for key in [key for key, hook in experts._forward_pre_hooks.items() if hook is _require_our_forward]:
            del experts._forward_pre_hooks[key]


def _experts(model: nn.Module) -> dict[str, Any]:
    """Our experts modules, and those that transformers' experts interface has marked."""
    check_model(model)
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, GroupedExpertFFN) or {"has_gate", "is_transposed"} <= vars(module).keys()
    }


def _weights(model: nn.Module) -> dict[str, Tensor]:
    """The place of an adapter -> the weight that it adapts, seen as `[E, out, in]`."""
    weights = {}
    with torch.no_grad():
        for name, experts in _experts(model).items():
            up = experts.gate_up_proj if getattr(experts, "has_gate", True) else experts.up_proj
            for side, weight in zip(_SIDES, (up, experts.down_proj), strict=True):
                place = f"{name}.{side}" if name else side
                weights[place] = weight.mT if getattr(experts, "is_transposed", False) else weight
    return weights


def _adaptable_weights(model: nn.Module) -> dict[str, Tensor]:
    if _adapters(model):
        raise ValueError("model has adapters already: merge them first")
    for name, experts in _experts(model).items():
        if isinstance(experts, GroupedExpertFFN) and type(experts) is not GroupedExpertFFN:
            raise TypeError(f"{name or 'model'} is a {type(experts).__name__}, which cannot take adapters")
    weights = _weights(model)
    if not weights:
        raise ValueError("model has no GroupedExpertFFN, and no experts that use transformers' interface")
    for name, weight in weights.items():
        check_dtype(f"the weight under {name}", weight.dtype, FLOATS)
        if lora_file.is_sharded(weight):
            raise ValueError(f"the weight under {name} is sharded: attach adapters before sharding")
    return weights


def _adapters(model: nn.Module) -> dict[str, Adapter]:
    check_model(model)
    return {name: module for name, module in model.named_modules() if isinstance(module, Adapter)}


def _required_adapters(model: nn.Module) -> dict[str, Adapter]:
    if adapters := _adapters(model):
        return adapters
    raise ValueError("model has no adapters: call lora.attach or lora.load first")


def _check_whole(name: str, weight: Tensor) -> None:
    if weight.is_meta or lora_file.is_sharded(weight) or lora_file.is_flattened(weight):
        raise ValueError(f"the weight under {name} must be whole and in memory, not sharded or on meta")


def _install(model: nn.Module, adapters: dict[str, Adapter], freeze_rest: bool) -> None:
    for experts in _experts(model).values():
        experts.requires_grad_(False)
        if not isinstance(experts, GroupedExpertFFN):
            from moe_kernels.modules.integrations.transformers import experts as hf  # an optional library

            hf.register()
            experts.config._experts_implementation = hf.NAME
            experts.register_forward_pre_hook(_require_our_forward)
    if freeze_rest:
        model.requires_grad_(False)
    for name, adapter in adapters.items():
        parent, _, side = name.rpartition(".")
        model.get_submodule(parent).add_module(side, adapter)


def _require_our_forward(experts: Any, arguments: tuple) -> None:
    """Any other implementation would run without the adapters, and not say so."""
    if (name := experts.config._experts_implementation) != "moe_kernels":
        raise ValueError(f"experts_implementation must be 'moe_kernels' until lora.merge, got {name!r}")

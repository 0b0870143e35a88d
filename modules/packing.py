"""Packed weights in modules: putting them there, and their place in a state dict."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from moe_kernels.modules.experts import GroupedExpertFFN
from moe_kernels.modules.shards import like, local
from moe_kernels.quant.formats import check_format
from moe_kernels.quant.layout import read_layout
from moe_kernels.quant.packed import PackedWeight, pack


def pack_experts(model: nn.Module, format: str) -> None:
    """Pack and freeze the weights of all routed experts in `model`, in place and one at a time.

    A transformers model is also switched to `experts_implementation="moe_kernels"`.

    Args:
        format: "fp8", "mxfp4", "nvfp4", "int4" or "nf4".
    """
    check_format(format)
    if any(hasattr(module, "set_reshard_after_backward") for module in model.modules()):
        raise ValueError("the model is under fully_shard already: call pack_experts before it")
    places = list(expert_weights(model))
    if not places:
        raise ValueError(
            f"{type(model).__name__} has no GroupedExpertFFN, and no experts of transformers' interface"
        )
    for path, experts, name in places:  # all are checked first, so that a refusal changes nothing
        _check_packable(path, experts, name, format)
    for _, experts, name in places:
        weight = getattr(experts, name)
        if not isinstance(local(weight), PackedWeight):
            part = local(weight.detach())
            transposed = getattr(experts, "is_transposed", False)
            weight = like(weight, pack(part.mT, format).mT if transposed else pack(part, format))
        set_packed(experts, name, weight)
    if not all(isinstance(experts, GroupedExpertFFN) for _, experts, _ in places):
        from moe_kernels.modules.integrations.transformers.loading import adopt

        adopt(model)


def expert_weights(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Each stack of expert matrices: its full name, its module, and its name there."""
    for path, module in model.named_modules():
        if isinstance(module, GroupedExpertFFN) or "is_concatenated" in vars(module):
            for name in ("gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"):
                yield f"{path}.{name}".removeprefix("."), module, name


@torch.no_grad()
def _check_packable(path: str, experts: nn.Module, name: str, format: str) -> None:
    if parametrize.is_parametrized(experts, name):
        raise ValueError(f"{path} is parametrized: remove the parametrization before packing it")
    weight = local(getattr(experts, name))
    if isinstance(weight, PackedWeight):
        if weight.format != format:
            raise ValueError(
                f"{path} is packed as {weight.format} already, and {format} would round it again"
            )
    elif not weight.is_floating_point() or weight.element_size() < 2:
        raise ValueError(f"{path} is quantised already, as {weight.dtype}: open it with hf.load_packed")
    elif not weight.is_meta and weight.numel() and not torch.stack(weight.aminmax()).isfinite().all():
        raise ValueError(f"{path} holds NaN or infinity, which a packed format cannot")


def set_packed(module: nn.Module, name: str, weight: Tensor) -> None:
    """Make `weight` a frozen parameter of `module`, which its state dict holds as plain uint8 records."""
    setattr(module, name, nn.Parameter(weight, requires_grad=False))
    if save_records not in module._state_dict_hooks.values():
        module.register_state_dict_post_hook(save_records)
        module.register_load_state_dict_pre_hook(load_records)


def _packed_parameters(module: nn.Module, state: dict, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, parameter in module.named_parameters(recurse=False):
        if prefix + name in state and isinstance(local(parameter), PackedWeight):
            yield prefix + name, parameter


# Pickled modules name these two hooks, so they keep their place.


def save_records(module: nn.Module, state: dict, prefix: str, metadata: dict) -> None:
    """Put each packed weight's records in its place. They share its memory."""
    for key, weight in _packed_parameters(module, state, prefix):
        if isinstance(state[key], nn.Parameter):  # `keep_vars`
            continue
        state[key] = like(weight, local(weight).records)  # type: ignore[attr-defined]


def load_records(module: nn.Module, state: dict, prefix: str, *others: Any) -> None:
    """Turn stored records back into packed weights, which `load_state_dict` then copies or assigns."""
    for key, parameter in _packed_parameters(module, state, prefix):
        weight: Any = local(parameter)
        stored = local(state[key])
        if isinstance(stored, PackedWeight):
            continue
        if stored.dtype != torch.uint8:
            raise ValueError(f"{key} is dense, and the model's is packed: load it before pack_experts")
        try:
            layout = weight.packing if stored.is_meta or not stored.numel() else read_layout(stored)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
        if layout != weight.packing:
            raise ValueError(f"{key} holds {layout}, and the model has {weight.packing}")
        loaded = weight.with_records(stored.contiguous())
        state[key] = like(state[key], loaded)

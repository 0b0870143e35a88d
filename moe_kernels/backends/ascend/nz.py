"""Frozen expert weights in FRACTAL_NZ, the layout in which the NPU's matrix unit reads them."""

import torch
from torch import nn

from moe_kernels import backends
from moe_kernels.backends.ascend.layout import FRACTAL_NZ, NZ_TILE, fits_nz, row_major

WEIGHT_NAMES = {"gate_up_proj", "up_proj", "down_proj"}


def cast_frozen_experts_to_nz(model: nn.Module) -> list[str]:
    """Store every frozen expert weight of `model` in FRACTAL_NZ, in place. Shapes and values stay.

    Call it once the model has its device, dtype and weights. It turns on
    `torch.npu.config.allow_internal_format`, without which torch_npu keeps every tensor plain.

    Returns:
        The names of the parameters that were cast.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    weights = {
        name: weight
        for name, weight in model.named_parameters()
        if weight.dim() == 3 and not weight.requires_grad and name.rpartition(".")[2] in WEIGHT_NAMES
    }
    if not weights:
        raise ValueError(
            "model has no frozen expert weights: call requires_grad_(False) on the experts first"
        )
    for name, weight in weights.items():
        _check(name, weight)

    import torch_npu

    torch_npu.npu.config.allow_internal_format = True
    for name, weight in weights.items():
        # The cast takes a whole storage, so a weight that is part of a larger buffer needs one of its own.
        tiled = torch.ops.npu.npu_format_cast(row_major(weight).clone(), FRACTAL_NZ)
        if torch.ops.npu.get_npu_format(tiled) != FRACTAL_NZ:
            raise RuntimeError(f"{name} is unchanged: torch_npu does not offer FRACTAL_NZ on this device")
        weight.data = tiled
    return list(weights)


def _check(name: str, weight: nn.Parameter) -> None:
    if type(weight) is not nn.Parameter:
        raise TypeError(f"{name} must be a plain, unsharded parameter, got a {type(weight).__name__}")
    if reason := backends.unsupported_reason("ascend", weight.device, weight.dtype):
        raise ValueError(f"{name} is {weight.dtype} on {weight.device}: {reason}")
    if not fits_nz(weight):
        raise ValueError(
            f"{name} must be bfloat16 or float16 with widths that are multiples of {NZ_TILE}, "
            f"got {weight.dtype} {list(weight.shape)}"
        )

"""The weights of transformers' `FP8Experts`, which a plain `from_pretrained` makes of an FP8 checkpoint."""

from typing import Any

import torch
from torch import Tensor

from moe_kernels.quant.packed import from_parts

BLOCK = 128


def is_scaled(module: Any) -> bool:
    """Whether the module's weights are codes with scales beside them."""
    return "down_proj_scale_inv" in module._parameters and module.down_proj.element_size() == 1


def scaled_weight(module: Any, name: str, dtype: torch.dtype) -> Tensor:
    """The frozen weight `[E, out, in]` that FP8 codes and their scales stand for."""
    codes, scales = getattr(module, name).detach(), getattr(module, f"{name}_scale_inv").detach().float()
    _, rows, columns = codes.shape
    block_rows, block_columns = module.block_size or (rows, columns)
    if scales.shape[1] > -(-rows // block_rows):  # the gate's rows and the up's have scales of their own
        halves = scales.unflatten(1, (2, -1)).repeat_interleave(block_rows, 2)
        scales, block_rows = halves[:, :, : rows // 2].flatten(1, 2), 1
    if block_columns == BLOCK and block_rows in (1, BLOCK):
        return from_parts((codes.view(torch.uint8), scales), "fp8", rows, columns, dtype)
    scales = scales.repeat_interleave(block_rows, 1).repeat_interleave(block_columns, 2)
    return (codes.float() * scales[:, :rows, :columns]).to(dtype)

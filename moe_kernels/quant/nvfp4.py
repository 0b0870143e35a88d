"""NVFP4 (ModelOpt, compressed-tensors): E2M1 codes, low nibble first, and two levels of scales.

Each 16 of a row have an E4M3 scale, and each matrix a float32 one. ModelOpt multiplies by the second and
compressed-tensors divides by it, which round differently, and gate and up each have their own. So the third
part holds a factor and a divisor for each row.
"""

import torch
from torch import Tensor

from moe_kernels.quant.format import (
    Format,
    Part,
    Parts,
    count_blocks,
    divide_blocks,
    from_bytes,
    look_up,
    scale_blocks,
    to_blocks,
    to_bytes,
)
from moe_kernels.quant.minifloats import E2M1, E2M1_MAX, E4M3, E4M3_MAX, to_e2m1, to_e4m3

BLOCK = 16


class NVFP4(Format):
    def variants(self, rows: int, columns: int) -> list[tuple[Part, ...]]:
        blocks = count_blocks(columns, BLOCK)
        codes, scales = Part(torch.uint8, (rows, blocks * BLOCK // 2)), Part(torch.uint8, (rows, blocks))
        return [(codes, scales, Part(torch.float32, (rows, 2)))]

    def encode(self, weight: Tensor) -> Parts:
        blocks = to_blocks(weight, BLOCK)
        largest = blocks.abs().amax(-1)
        factor = (largest.amax((1, 2), keepdim=True) / (E2M1_MAX * E4M3_MAX)).clamp(min=2.0**-126)
        scales = to_e4m3(largest / (E2M1_MAX * factor))
        outer = torch.cat([factor, torch.ones_like(factor)], 2).expand(-1, weight.shape[1], -1)
        return to_bytes(to_e2m1(divide_blocks(blocks, _block_scales(scales, outer)))), scales, outer

    def decode(self, parts: Parts, rows: int, columns: int) -> Tensor:
        codes, scales, outer = parts
        return scale_blocks(from_bytes(codes, E2M1), _block_scales(scales, outer), columns)


def _block_scales(scales: Tensor, outer: Tensor) -> Tensor:
    return look_up(scales, E4M3) * outer[..., :1] / outer[..., 1:]

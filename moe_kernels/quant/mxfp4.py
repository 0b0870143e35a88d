"""MXFP4 (gpt-oss): E2M1 codes, low nibble first, times 2^(s - 127) with a byte s for each 32 of a row."""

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
from moe_kernels.quant.minifloats import E2M1, E2M1_MAX, to_e2m1

BLOCK = 32
_POWERS = [2.0 ** (s - 127) for s in range(255)] + [torch.nan]


class MXFP4(Format):
    """`encode` rounds the scales up, so that no value is clipped."""

    def variants(self, rows: int, columns: int) -> list[tuple[Part, ...]]:
        blocks = count_blocks(columns, BLOCK)
        return [(Part(torch.uint8, (rows, blocks * BLOCK // 2)), Part(torch.uint8, (rows, blocks)))]

    def encode(self, weight: Tensor) -> Parts:
        blocks = to_blocks(weight, BLOCK)
        bits = (blocks.abs().amax(-1) / E2M1_MAX).view(torch.int32)
        exponents = ((bits + 0x7FFFFF) >> 23).clamp(min=1).to(torch.uint8)  # any mantissa bit carries
        return to_bytes(to_e2m1(divide_blocks(blocks, look_up(exponents, _POWERS)))), exponents

    def decode(self, parts: Parts, rows: int, columns: int) -> Tensor:
        codes, exponents = parts
        return scale_blocks(from_bytes(codes, E2M1), look_up(exponents, _POWERS), columns)

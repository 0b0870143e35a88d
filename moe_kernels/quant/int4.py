"""int4 (Kimi-K2, compressed-tensors): q + 8, low nibble first, times a scale for each 32 of a row."""

import torch
from torch import Tensor

from moe_kernels.quant.format import (
    Format,
    Part,
    Parts,
    count_blocks,
    divide_blocks,
    from_bytes,
    scale_blocks,
    to_blocks,
    to_bytes,
)

BLOCK = 32


class Int4(Format):
    """A checkpoint's scales keep their dtype, each of which is a variant."""

    def variants(self, rows: int, columns: int) -> list[tuple[Part, ...]]:
        blocks = count_blocks(columns, BLOCK)
        codes = Part(torch.uint8, (rows, blocks * BLOCK // 2))
        return [(codes, Part(d, (rows, blocks))) for d in (torch.bfloat16, torch.float16, torch.float32)]

    def encode(self, weight: Tensor) -> Parts:
        blocks = to_blocks(weight, BLOCK)
        scales = (blocks.abs().amax(-1) / 7.5).bfloat16()  # the 16 levels span the block's range
        return to_bytes(divide_blocks(blocks, scales.float()).round().clamp(-8, 7) + 8), scales

    def decode(self, parts: Parts, rows: int, columns: int) -> Tensor:
        codes, scales = parts
        return scale_blocks(from_bytes(codes, range(-8, 8)), scales.float(), columns)

"""Block FP8 (DeepSeek-V3, Qwen3-FP8): E4M3 codes, times a float32 scale for each 128 x 128 block."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moe_kernels.quant.format import Format, Part, Parts, count_blocks, look_up, scale_blocks, to_blocks
from moe_kernels.quant.minifloats import E4M3, E4M3_MAX, to_e4m3

BLOCK = 128


class BlockFP8(Format):
    """The second variant repeats the scales for each row, for an up matrix that starts inside a block."""

    def variants(self, rows: int, columns: int) -> list[tuple[Part, ...]]:
        codes, across = Part(torch.uint8, (rows, columns)), count_blocks(columns, BLOCK)
        return [(codes, Part(torch.float32, (down, across))) for down in (count_blocks(rows, BLOCK), rows)]

    def encode(self, weight: Tensor) -> Parts:
        rows, columns = weight.shape[1:]
        blocks = to_blocks(weight, BLOCK)
        largest = to_blocks(blocks.abs().amax(-1).mT, BLOCK).amax(-1).mT
        factors = torch.where(largest > 0, E4M3_MAX / largest.clamp(min=2.0**-110), 1.0)
        return to_e4m3(scale_blocks(blocks.flatten(-2), _for_each_row(factors, rows), columns)), 1 / factors

    def decode(self, parts: Parts, rows: int, columns: int) -> Tensor:
        codes, scales = parts
        values = look_up(to_blocks(codes, BLOCK).flatten(-2), E4M3)
        return scale_blocks(values, _for_each_row(scales, rows), columns)

    def stack_rows(self, pieces: Sequence[Parts], rows: Sequence[int], columns: int) -> Parts:
        by_block = all(p[1].shape[1] == count_blocks(n, BLOCK) for p, n in zip(pieces, rows, strict=True))
        if not by_block or any(n % BLOCK for n in rows[:-1]):
            pieces = [(p[0], _for_each_row(p[1], n)) for p, n in zip(pieces, rows, strict=True)]
        return super().stack_rows(pieces, rows, columns)


def _for_each_row(scales: Tensor, rows: int) -> Tensor:
    return scales if scales.shape[1] == rows else scales.repeat_interleave(BLOCK, 1)[:, :rows]

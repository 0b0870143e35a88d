"""NF4 (QLoRA, bitsandbytes): an index into 16 quantiles, high nibble first, times the largest of each 64.

The blocks run through the whole matrix, so one may hold the end of a row and the start of the next.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from moe_kernels.quant.format import (
    Format,
    Part,
    Parts,
    count_blocks,
    from_bytes,
    scale_blocks,
    to_blocks,
    to_bytes,
)

BLOCK = 64
# Dettmers et al., arXiv 2305.14314, appendix E.
# fmt: off
QUANTILES = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)
# fmt: on


class NF4(Format):
    def variants(self, rows: int, columns: int) -> list[tuple[Part, ...]]:
        blocks = count_blocks(rows * columns, BLOCK)
        return [(Part(torch.uint8, (blocks * BLOCK // 2,)), Part(torch.float32, (blocks,)))]

    def encode(self, weight: Tensor) -> Parts:
        blocks = to_blocks(weight.flatten(1), BLOCK)
        largest, quantiles = blocks.abs().amax(-1), weight.new_tensor(QUANTILES)
        scaled = blocks * (1 / largest.clamp(min=1e-38))[..., None]
        codes = torch.bucketize(scaled, (quantiles[:-1] + quantiles[1:]) / 2, out_int32=True)
        return to_bytes(codes.flatten(1), high_first=True), largest

    def decode(self, parts: Parts, rows: int, columns: int) -> Tensor:
        codes, largest = parts
        values = scale_blocks(from_bytes(codes, QUANTILES, high_first=True), largest, rows * columns)
        return values.unflatten(1, (rows, columns))

    def stack_rows(self, pieces: Sequence[Parts], rows: Sequence[int], columns: int) -> Parts:
        if any(n * columns % BLOCK for n in rows[:-1]):
            raise ValueError(
                f"nf4 matrices of {rows[0]} x {columns} end inside a block, and cannot be joined"
            )
        return super().stack_rows(pieces, rows, columns)

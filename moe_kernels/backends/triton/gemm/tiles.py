"""The rule that gives the portable matmuls their tiles."""

from typing import NamedTuple

import torch

from moe_kernels.backends.triton.gemm.scheduler import TILE_ROWS
from moe_kernels.backends.triton.launch import card, power_of_two


class Tiles(NamedTuple):
    """A `TILE_ROWS x columns` tile, `depth` deep in each of `stages` buffers, for 8 warps."""

    columns: int
    depth: int
    precision: str
    stages: int


def choose_tiles(a: torch.Tensor, columns: int, regular: bool) -> Tiles:
    """Tiles for a result `columns` wide.

    Args:
        regular: the operands load in 16-byte pieces. Otherwise each element needs an address of its own,
            and only small tiles fit the registers.
    """
    limits, single = card(a.device), a.dtype == torch.float32
    # Warp-group instructions keep a 128 x 256 sum in registers with room to spare; older ones do not.
    widest, depth = (256, 64) if limits.capability // 10 == 9 else (128, 64)
    if single or not regular:
        widest, depth = 64, 16 if single else 32
    columns = min(max(power_of_two(columns), 32), widest)
    stage_bytes = (TILE_ROWS + columns) * depth * a.element_size()
    precision = "tf32" if single and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
    return Tiles(columns, depth, precision, min(limits.shared_memory // stage_bytes, 4))


def is_regular(*operands: torch.Tensor) -> bool:
    """Triton can prove that these load in 16-byte pieces: all it knows is what 16 divides."""
    for x in operands:
        strides = x.stride()
        inner = -1 if strides[-1] == 1 else -2
        aligned = x.shape[inner] % 16 == x.data_ptr() % 16 == 0 and sum(s % 16 != 0 for s in strides) <= 1
        if strides[inner] != 1 or not aligned:
            return False
    return True

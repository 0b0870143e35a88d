"""The rule that gives the portable matmuls their tiles."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.triton.gemm.scheduler import BLOCK_M
from moe_kernels.backends.triton.launch import INTERPRETED, card, power_of_two
from moe_kernels.backends.triton.views import Matrix, Stack

NARROW = 64  # a result with no more columns, such as an adapter's, is bound by memory and not by arithmetic
_ODD_EIGHTS = {n: n if INTERPRETED else tl.constexpr(n) for n in range(8, 256, 16)}


class Tiles(NamedTuple):
    """A `BLOCK_M x block_n` tile, `block_k` deep in each of `stages` buffers."""

    block_n: int
    block_k: int
    precision: str
    stages: int
    warps: int = 8
    halves: bool = False  # a group's last tile of slice-M has half the rows, if those hold it


def choose_tiles(a: Tensor, N: int, regular: bool, slice_k: bool = False) -> Tiles:
    """Tiles for a result `N` wide.

    Args:
        regular: the operands load in 16-byte pieces. Otherwise each element needs an address of its own,
            and only small tiles fit the registers.
    """
    limits, single = card(a.device), a.dtype == torch.float32
    if N <= NARROW and regular and not single:  # several programs to a multiprocessor keep the memory busy
        return Tiles(max(power_of_two(N), 16), 64, "ieee", stages=2 if slice_k else 3, warps=4)
    if limits.capability < 90 and regular and not single:  # each warp takes 64 x 64, to load least per MMA
        block_n = 256 if slice_k and N > 128 else 128
        return Tiles(block_n, 32, "ieee", stages=4, warps=block_n // 32, halves=True)
    # Warp-group instructions keep a 128 x 256 accumulator in registers with room to spare; others do not.
    widest, block_k = (256, 64) if limits.capability // 10 == 9 else (128, 64)
    if single or not regular:
        widest, block_k = 64, 16 if single else 32
    block_n = min(max(power_of_two(N), 32), widest)
    stage_bytes = (BLOCK_M.value + block_n) * block_k * a.element_size()
    precision = "tf32" if single and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
    return Tiles(block_n, block_k, precision, min(limits.shared_memory // stage_bytes, 4))


def hinted(n: int) -> Any:
    """A size or a stride as an argument.

    Of a number, Triton notes only whether 16 divides it. So those of ranks 8, 24 and so on go as constants.
    """
    return _ODD_EIGHTS.get(n, n)


def operand(x: Tensor) -> Matrix | Stack:
    """`view` with hinted strides. A matrix's column stride may be a token count, so it gets no hint."""
    first, *others = x.stride()
    return Matrix(x, hinted(first), *others) if len(others) == 1 else Stack(x, *map(hinted, (first, *others)))


def is_regular(*operands: Tensor) -> bool:
    """With hinted sizes and strides, Triton can prove that these load in 16-byte pieces."""
    for x in operands:
        *outer, rows, columns = x.stride()
        unit, pitch, width = (columns, rows, x.shape[-1]) if columns == 1 else (rows, columns, x.shape[-2])
        if unit != 1 or x.data_ptr() % 16:
            return False
        for n in (*outer, pitch, width):
            if n % 16 and n not in _ODD_EIGHTS:
                return False
    return True

"""The format in which FP8 training multiplies: E4M3, with one float32 scale for each row.

A row runs along the sum, so its scale multiplies a finished sum and never enters a matmul's main loop.

A weight's gradient sums over the rows instead. There each pair of rows brings the product of its two scales,
which `balance` moves into the numbers. That rounds nothing if the product is a power of two, so backward
casts a row to suit its `partner`.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

DTYPE = torch.float8_e4m3fn
LARGEST = 448.0
LEAST_SCALE = 2.0**-126  # of a row of zeros: it has an inverse, and outweighs no other row
ALIGNMENT = 16  # bytes: the piece in which kernels load a row
EXPONENT_BITS, MANTISSA_BITS, ONE_BITS = 0x7F800000, 0x007FFFFF, 0x3F800000  # of a float32


class Scaled(NamedTuple):
    """Matrices `[..., rows, width]` as `data * scales`. Both are contiguous."""

    data: Tensor  # uint8 [..., rows, padded(width)]: E4M3's bits, and then zeros
    scales: Tensor  # float32 [..., rows, 1]
    width: int


def padded(width: int) -> int:
    """The bytes of a row."""
    return width + -width % ALIGNMENT


def _power_above(x: Tensor) -> Tensor:
    """The least power of two that is at least `x`."""
    return ((x.view(torch.int32) + MANTISSA_BITS) & EXPONENT_BITS).view(torch.float32)


def encode(x: Tensor, partner: Tensor | None = None) -> Scaled:
    """Round each row, with its largest magnitude at E4M3's.

    Args:
        partner: `[..., rows, 1]`. Each scale is raised until its product with this one is a power of two.
    """
    width = x.shape[-1]
    x = F.pad(x.float(), (0, padded(width) - width))
    largest = x.abs().amax(-1, keepdim=True) if width else x.sum(-1, keepdim=True)
    scales = (largest * (1 / LARGEST)).clamp(min=LEAST_SCALE)
    if partner is not None:
        mantissas = (partner.view(torch.int32) & MANTISSA_BITS | ONE_BITS).view(torch.float32)
        scales = _power_above(scales * mantissas) / mantissas
    data = (x * scales.reciprocal()).to(DTYPE).view(torch.uint8)
    return Scaled(data.contiguous(), scales.contiguous(), width)


def numbers(data: Tensor, width: int) -> Tensor:
    """Rows of `Scaled.data` in float32, without their scales."""
    return data[..., :width].view(DTYPE).float()


def balance(products: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The products of scales in one sum -> one scale for that sum, and two factors of at most 1 for each row.

    The two operands share the shift, so that a small row can fall twice as far before it rounds to zero.
    """
    scale = products.amax().clamp(min=LEAST_SCALE)
    shifts = (products / scale).clamp(min=LEAST_SCALE)
    first = _power_above(shifts.sqrt())
    return scale, first.half(), (shifts / first).half()


def shift(data: Tensor, factors: Tensor) -> Tensor:
    """Rows of `Scaled.data` times their factors from `balance`."""
    return (data.view(DTYPE).half() * factors).to(DTYPE).view(torch.uint8)

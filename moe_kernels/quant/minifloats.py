"""E2M1 and E4M3, the 4-bit and 8-bit floats of the Open Compute Project, as bytes."""

import math

import torch
from torch import Tensor


def _values(exponent_bits: int, mantissa_bits: int) -> list[float]:
    """The value of each code: the positive ones, from 0 up, and then their negatives."""
    bias, steps = 2 ** (exponent_bits - 1) - 1, 2**mantissa_bits
    fields = (divmod(code, steps) for code in range(steps << exponent_bits))
    positive = [((e > 0) + m / steps) * 2.0 ** (max(e, 1) - bias) for e, m in fields]
    return positive + [-value for value in positive]


E2M1, E2M1_MAX = _values(2, 1), 6.0
E4M3, E4M3_MAX = [math.nan if abs(value) > 448 else value for value in _values(4, 3)], 448.0


def to_e2m1(x: Tensor) -> Tensor:
    """The code of the nearest value. A tie goes to the even code."""
    size = x.abs()
    # The values are 0.5 apart up to 2, 1 apart up to 4, and then 2 apart.
    codes = (2 * size.clamp(max=2)).round() + size.clamp(2, 4).round() + (size.clamp(4, 6) / 2).round() - 4
    return codes.to(torch.uint8) + 8 * x.signbit().to(torch.uint8)


def to_e4m3(x: Tensor) -> Tensor:
    """The code of the nearest value. A tie goes to the even code."""
    return x.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)

"""E4M3 and its scales inside a kernel, bit for bit as `quant.e4m3` has them."""

import triton
import triton.language as tl

from moe_kernels.backends.triton.numerics import INTERPRETED
from moe_kernels.quant import e4m3

LEAST_SCALE = tl.constexpr(e4m3.LEAST_SCALE)
_INVERSE_LARGEST = tl.constexpr(1 / e4m3.LARGEST)
_EXPONENT, _MANTISSA, _ONE = map(tl.constexpr, (e4m3.EXPONENT_BITS, e4m3.MANTISSA_BITS, e4m3.ONE_BITS))


@triton.jit
def to_bits(x: tl.tensor) -> tl.tensor:
    """Round numbers within E4M3's range to its bits."""
    if INTERPRETED:  # its own conversion rounds wrongly, and loses NaN
        size, word = tl.abs(x.to(tl.float32)), x.to(tl.float32).to(tl.int32, bitcast=True)
        normal = ((word & 0x7FFFFFFF) + 0x7FFFF + (word >> 20 & 1) >> 20) - (120 << 3)
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # that sum's last bit is worth 2^-9
        bits = tl.where(size <= 464, tl.where(size < 0.015625, subnormal, normal), 127)
        result = (bits | word >> 24 & 128).to(tl.uint8)
    else:
        result = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    return result


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    """E4M3's bits as float16, which holds them exactly."""
    if INTERPRETED:
        word = bits.to(tl.uint16)
        word = tl.where(word & 127 == 127, 0x7E00, (word & 127) << 7 | (word & 128) << 8)
        result = word.to(tl.uint16).to(tl.float16, bitcast=True) * 256
    else:
        result = bits.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    return result


@triton.jit
def power_above(x: tl.tensor) -> tl.tensor:
    """The least power of two that is at least `x`."""
    return (x.to(tl.int32, bitcast=True) + _MANTISSA & _EXPONENT).to(tl.float32, bitcast=True)


@triton.jit
def choose_scales(largest: tl.tensor, partner: tl.tensor) -> tl.tensor:
    """The scales of rows with those largest magnitudes. `partner` may be None."""
    scales = tl.maximum(largest * _INVERSE_LARGEST, tl.full([], LEAST_SCALE, tl.float32))
    if partner is not None:
        mantissas = (partner.to(tl.int32, bitcast=True) & _MANTISSA | _ONE).to(tl.float32, bitcast=True)
        scales = tl.div_rn(power_above(scales * mantissas), mantissas)
    return scales


@triton.jit
def promoted_add(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """`acc + a @ b` for E4M3's bits. The tensor cores' sum keeps about 14 bits, so `acc` stays out."""
    if INTERPRETED:
        partial = tl.dot(from_bits(a).to(tl.float32), from_bits(b).to(tl.float32))
    else:
        partial = tl.dot(a.to(tl.float8e4nv, bitcast=True), b.to(tl.float8e4nv, bitcast=True))
    return tl.fma(partial, 1.0, acc)  # Triton would fold a plain addition back into the dot

"""4-bit codes -> 16-bit floats, by a table in registers.

The 16 values that a block's codes can stand for are scaled and rounded once, just as the format's plain
decoder rounds them. `prmt`, which picks four bytes out of eight, then looks up four codes at a time. That
takes about three instructions a value, whatever the format, and no shared memory.
"""

import triton
import triton.language as tl

from moe_kernels.backends.triton.numerics import INTERPRETED, narrow


@triton.jit
def _pick_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Byte i of the result is the byte of (high, low) that nibble i of `selector`, from 0 to 7, names."""
    if INTERPRETED:
        both = (high.to(tl.uint64) << 32) | low.to(tl.uint64)
        result = tl.zeros_like(low)
        for i in tl.static_range(4):
            result |= ((both >> 8 * (selector >> 4 * i & 7)) & 255).to(tl.uint32) << 8 * i
    else:
        code: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
        result = tl.inline_asm_elementwise(code, "=r,r,r,r", [low, high, selector], tl.uint32, True, 1)
    return result


@triton.jit
def round_pair(first: tl.tensor, second: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Two float32 values, rounded, in the low and the high half of a word."""
    if INTERPRETED:
        low, high = narrow(first, dtype), narrow(second, dtype)
        result = high.to(tl.uint16, bitcast=True).to(tl.uint32) << 16 | low.to(tl.uint16, bitcast=True)
    else:
        code: tl.constexpr = (
            "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype == tl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
        )
        result = tl.inline_asm_elementwise(code, "=r,r,r", [first, second], tl.uint32, True, 1)
    return result


@triton.jit
def split_pairs(pairs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The two values in each word, along a new axis."""
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(dtype, bitcast=True)


@triton.jit
def _four_entries(
    scale: tl.tensor, DECODER: tl.constexpr, FIRST: tl.constexpr, dtype: tl.constexpr
) -> tl.tuple:
    """The low bytes and the high bytes of four entries of the table."""
    a = round_pair(scale * DECODER.levels[FIRST], scale * DECODER.levels[FIRST + 1], dtype)
    b = round_pair(scale * DECODER.levels[FIRST + 2], scale * DECODER.levels[FIRST + 3], dtype)
    return _pick_bytes(a, b, 0x6420), _pick_bytes(a, b, 0x7531)


@triton.jit
def _four_codes(table: tl.tuple, index: tl.tensor, half: tl.tensor, HIGH_FIRST: tl.constexpr) -> tl.tuple:
    """The values of the low four nibbles, two to a word. `half` chooses between entries 0-7 and 8-15."""
    a, b, c, d = table
    low = _pick_bytes(_pick_bytes(a[0], b[0], index), _pick_bytes(c[0], d[0], index), half)
    high = _pick_bytes(_pick_bytes(a[1], b[1], index), _pick_bytes(c[1], d[1], index), half)
    FIRST: tl.constexpr = 0x4051 if HIGH_FIRST else 0x5140
    return _pick_bytes(low, high, FIRST), _pick_bytes(low, high, FIRST + 0x2222)


@triton.jit
def look_up(words: tl.tensor, scale: tl.tensor, DECODER: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Each word's 8 values, along three new axes of 2. `scale` is float32."""
    table = (
        _four_entries(scale, DECODER, 0, dtype),
        _four_entries(scale, DECODER, 4, dtype),
        _four_entries(scale, DECODER, 8, dtype),
        _four_entries(scale, DECODER, 12, dtype),
    )
    index, half = words & 0x77777777, (words >> 1 & 0x44444444) | 0x32103210
    first, second = _four_codes(table, index, half, DECODER.high_first)
    third, fourth = _four_codes(table, index >> 16, half >> 16, DECODER.high_first)
    return split_pairs(tl.join(tl.join(first, third), tl.join(second, fourth)), dtype)

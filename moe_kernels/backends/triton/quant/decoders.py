"""Each format's Triton twin: a tile of one stored matrix, with the bits of its plain decoder.

A format that is not in `DECODERS` still works: it is decoded in pieces by plain PyTorch.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from moe_kernels.backends.triton.numerics import INTERPRETED
from moe_kernels.backends.triton.quant.lookup import look_up, round_pair, split_pairs
from moe_kernels.quant import nf4
from moe_kernels.quant.encoded import Encoded
from moe_kernels.quant.minifloats import E2M1

CHUNK = 32  # the kernels take matrices whose columns are a multiple of this


class Decoder(NamedTuple):
    """A format, for the kernels.

    Attributes:
        load_scales: `(matrix, rows, columns, mask)` -> the stored scales of the blocks that start there.
        widen_scales: those -> float32. It is a step of its own so that the load can be issued a tile ahead.
        block: columns that a thread decodes with one scale.
        levels: what each 4-bit code stands for; None for E4M3 codes.
    """

    load_scales: Any
    widen_scales: Any
    block: int
    levels: tuple[float, ...] | None
    high_first: bool = False


class Packed(NamedTuple):
    """A kernel's view of a packed stack, or of one matrix in it."""

    parts: Any  # a pointer for each
    strides: Any  # of each part, from one matrix to the next
    rows: Any
    columns: Any
    scale_shift: Any  # block FP8's row r has the scales of row r >> this


def as_argument(stack: Encoded) -> Packed:
    """The stack as a kernel's argument."""
    _, rows, columns = stack.stored_shape
    shift = 7 if stack.format == "fp8" and stack.parts[1].shape[1] != rows else 0
    return Packed(stack.parts, tuple([part.stride(0) for part in stack.parts]), rows, columns, shift)


def decoder_of(stack: Encoded) -> Decoder | None:
    """The decoder, if the kernels can decode this stack."""
    fits = stack.dtype in (torch.bfloat16, torch.float16) and stack.stored_shape[2] % CHUNK == 0
    return DECODERS.get(stack.format) if fits else None


@triton.jit
def matrix_of(stack: Packed, group: tl.tensor) -> Packed:
    """One matrix of the stack."""
    parts = ()  # type: tuple
    for i in tl.static_range(len(stack.parts)):
        parts += (stack.parts[i] + group.to(tl.int64) * stack.strides[i],)
    return Packed(parts, stack.strides, stack.rows, stack.columns, stack.scale_shift)


@triton.jit
def load_scales(matrix: Packed, place: tl.tuple, COLUMNS: tl.constexpr, DECODER: tl.constexpr) -> tl.tuple:
    """What `decode_tile` takes as `scales` for the same tile."""
    rows, live, first = place
    columns = first + DECODER.block * tl.arange(0, COLUMNS // DECODER.block)[None, :]
    mask = live[:, None] & (columns < matrix.columns)
    rows, columns = tl.broadcast(rows[:, None], columns)
    # Loaded as a list, each scale arrives in the thread that has its codes.
    return DECODER.load_scales(
        matrix, rows.reshape([mask.numel]), columns.reshape([mask.numel]), mask.reshape([mask.numel])
    )


@triton.jit
def decode_tile(
    matrix: Packed,
    scales: tl.tuple,
    place: tl.tuple,
    COLUMNS: tl.constexpr,
    DECODER: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """A tile `COLUMNS` wide, with zeros outside the matrix.

    `place` is the tile's rows, which of them to read, and its first column.
    """
    rows, live, first = place
    BLOCKS: tl.constexpr = COLUMNS // DECODER.block
    factors = DECODER.widen_scales(scales).reshape([rows.shape[0], BLOCKS, 1])
    PER_WORD: tl.constexpr = 4 if DECODER.levels is None else 8
    across = first // 32 * (32 // PER_WORD) + tl.arange(0, COLUMNS // PER_WORD)[None, :]
    pitch = matrix.columns // 32 * (32 // PER_WORD)
    at = matrix.parts[0].to(tl.pointer_type(tl.uint32)) + rows[:, None] * pitch + across
    words = tl.load(at, live[:, None] & (across < pitch), 0)
    words = words.reshape([rows.shape[0], BLOCKS, DECODER.block // PER_WORD])
    if DECODER.levels is None:
        tile = _scale_e4m3(words, factors, dtype)
    else:
        tile = look_up(words, factors, DECODER, dtype)
    return tile.reshape([rows.shape[0], COLUMNS])


@triton.jit
def _scale_e4m3(words: tl.tensor, scale: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Each word's 4 values, along two new axes of 2."""
    values = ()  # type: tuple
    for i in tl.static_range(2):
        if not INTERPRETED and cuda_capability_geq(8, 9):
            codes = (words >> 16 * i).to(tl.uint16)
            pair = tl.inline_asm_elementwise(
                "cvt.rn.f16x2.e4m3x2 $0, $1;", "=r,h", [codes], tl.uint32, True, 1
            )
            first = pair.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
            second = (pair >> 16).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        else:
            first, second = _e4m3((words >> 16 * i).to(tl.uint8)), _e4m3((words >> 16 * i + 8).to(tl.uint8))
        values += (round_pair(first * scale, second * scale, dtype),)
    return split_pairs(tl.join(values[0], values[1]), dtype)


@triton.jit
def _e4m3(codes: tl.tensor) -> tl.tensor:
    """Bytes -> float32."""
    if not INTERPRETED and cuda_capability_geq(8, 9):
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:  # Ampere has no 8-bit floats, so the bits go into a float16
        bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000
        bits |= (bits & 0x3F80) + 0x80 & 0x4000  # all ones is NaN: the carry fills the exponent
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return values


@triton.jit
def _by_32(matrix: Packed, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tuple:
    return (tl.load(matrix.parts[1] + rows * (matrix.columns // 32) + columns // 32, mask, 0),)


@triton.jit
def _by_64_of_matrix(matrix: Packed, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tuple:
    return (tl.load(matrix.parts[1] + ((rows * matrix.columns + columns) >> 6), mask, 0),)


@triton.jit
def _by_128_square(matrix: Packed, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tuple:
    row_starts = (rows >> matrix.scale_shift) * tl.cdiv(matrix.columns, 128)
    return (tl.load(matrix.parts[1] + row_starts + (columns >> 7), mask, 0),)


@triton.jit
def _by_16_and_row(matrix: Packed, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tuple:
    outer = matrix.parts[2] + 2 * rows
    scales = tl.load(matrix.parts[1] + rows * (matrix.columns // 16) + columns // 16, mask, 0)
    return scales, tl.load(outer, mask, 0), tl.load(outer + 1, mask, 1)


@triton.jit
def _floats(scales: tl.tuple) -> tl.tensor:
    return scales[0].to(tl.float32)


@triton.jit
def _powers_of_two(scales: tl.tuple) -> tl.tensor:
    exponents = scales[0].to(tl.int32)
    at_an_end = (exponents == 0) | (exponents == 255)  # 2^-127 and NaN both have the top mantissa bit
    return (exponents << 23 | at_an_end.to(tl.int32) << 22).to(tl.float32, bitcast=True)


@triton.jit
def _two_levels(scales: tl.tuple) -> tl.tensor:
    codes, factor, divisor = scales
    return tl.div_rn(_e4m3(codes) * factor, divisor)


DECODERS = {
    "fp8": Decoder(_by_128_square, _floats, 32, None),
    "mxfp4": Decoder(_by_32, _powers_of_two, 32, tuple(E2M1)),
    "nvfp4": Decoder(_by_16_and_row, _two_levels, 16, tuple(E2M1)),
    "int4": Decoder(_by_32, _floats, 32, tuple(map(float, range(-8, 8)))),
    "nf4": Decoder(_by_64_of_matrix, _floats, 32, nf4.QUANTILES, high_first=True),
}

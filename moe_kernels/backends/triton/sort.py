"""The general sort, least significant digit first.

A long row takes one radix pass for each byte of its keys. Rows that fit a tile take all their passes in one
kernel and need no table, so their digits can be much wider.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.triton.bitonic import WARPS, sort_digits
from moe_kernels.backends.triton.launch import INTERPRETED, cdiv, launch
from moe_kernels.backends.triton.radix import (
    MAX_BITS,
    MIN_BITS,
    count_ahead,
    count_tile,
    place_tile,
    scan_table,
)

_LOG_TILE = 6 if INTERPRETED else 11
_LOG_SHORT_TILES = range(5, 7) if INTERPRETED else range(10, 13)
_AHEAD_TILES = 5 if INTERPRETED else 1024  # up to here, a launch costs more than counting with atomics
_RUN_TIME = ["rows", "length", "key_bits", "signed", "descending", "shift", "ahead"]


@triton.jit
def _ordinal(keys: tl.tensor, signed: tl.tensor, descending: tl.tensor) -> tl.tensor:
    """Integers whose low bits, read without a sign, rise in the order wanted."""
    width: tl.constexpr = keys.dtype.primitive_bitwidth
    wide: tl.constexpr = tl.int64 if width == 64 else tl.int32
    ordinal = keys.to(tl.core.get_int_dtype(width, True), bitcast=True).to(wide)
    if keys.dtype.is_floating():  # both zeros become 0, and every NaN one more than infinity
        largest: tl.constexpr = (1 << width - 1) - 1
        infinity: tl.constexpr = largest >> keys.dtype.fp_mantissa_width << keys.dtype.fp_mantissa_width
        size = ordinal & largest
        ordinal = tl.where(size > infinity, infinity + 1, tl.where(ordinal < 0, -size, size))
    return ordinal ^ (signed.to(wide) << width - 1 ^ -descending)


@triton.jit
def _digit(
    ordinal: tl.tensor, live: tl.tensor, key_bits: tl.tensor, shift: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """`BITS` bits from `shift` on. Lanes past the row's end get the highest digit, and so stay last."""
    return tl.where(live, (ordinal >> shift).to(tl.int32), -1) & (1 << tl.minimum(key_bits - shift, BITS)) - 1


@triton.jit(do_not_specialize=_RUN_TIME)
def sort_short_kernel(
    keys: tl.tensor,
    length: tl.tensor,
    key_bits: tl.tensor,
    signed: tl.tensor,
    descending: tl.tensor,
    rows: tl.tensor,
    values: tl.tensor,
    indices: tl.tensor,
    LOG_RUN: tl.constexpr,
    LOG_TILE: tl.constexpr,
) -> None:
    first_row = tl.program_id(0).to(tl.int64) << LOG_TILE - LOG_RUN
    origins = tl.arange(0, 1 << LOG_TILE)
    row, column = origins >> LOG_RUN, origins % (1 << LOG_RUN)
    start, offsets = first_row * length, row * length + column
    live = (row < rows - first_row) & (column < length)
    found = tl.load(keys + start + offsets, live, 0)
    for shift in range(0, key_bits, 30 - LOG_RUN):
        digits = _digit(_ordinal(found, signed, descending), live, key_bits, shift, 30 - LOG_RUN)
        lanes = sort_digits(digits, LOG_RUN)[1]
        found, origins = tl.gather(found, lanes, 0), tl.gather(origins, lanes, 0)
    tl.store(values + start + offsets, found, live)
    tl.store(indices + start + offsets, origins & (1 << LOG_RUN) - 1, live)


@triton.jit
def _find_tile(length: tl.tensor, LOG_TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tiles in a row, the offset of this program's row, and its tile's first column."""
    tiles = tl.cdiv(length, 1 << LOG_TILE)
    return tiles, (tl.program_id(0) // tiles).to(tl.int64) * length, tl.program_id(0) % tiles << LOG_TILE


@triton.jit(do_not_specialize=_RUN_TIME)
def sort_count_kernel(
    keys: tl.tensor,
    length: tl.tensor,
    key_bits: tl.tensor,
    signed: tl.tensor,
    descending: tl.tensor,
    shift: tl.tensor,
    table: tl.tensor,
    BITS: tl.constexpr,
    LOG_TILE: tl.constexpr,
) -> None:
    _, start, first = _find_tile(length, LOG_TILE)
    lane = tl.arange(0, 1 << LOG_TILE)
    live = lane < length - first
    ordinal = _ordinal(tl.load(keys + (start + first) + lane, live), signed, descending)
    count_tile(_digit(ordinal, live, key_bits, shift, BITS), table, 1 << BITS)


@triton.jit(do_not_specialize=_RUN_TIME)
def sort_place_kernel(
    keys: tl.tensor,
    length: tl.tensor,
    key_bits: tl.tensor,
    signed: tl.tensor,
    descending: tl.tensor,
    shift: tl.tensor,
    table: tl.tensor,
    ahead: tl.tensor,
    indices: tl.tensor,
    new_keys: tl.tensor,
    new_indices: tl.tensor,
    BITS: tl.constexpr,
    LOG_TILE: tl.constexpr,
) -> None:
    tiles, start, first = _find_tile(length, LOG_TILE)
    lane = tl.arange(0, 1 << LOG_TILE)
    live = lane < length - first
    found = tl.load(keys + (start + first) + lane, live)
    digits = _digit(_ordinal(found, signed, descending), live, key_bits, shift, BITS)
    _, lanes, places, _ = place_tile(digits, table, tiles, 1 << BITS, LOG_TILE)
    found = tl.gather(found, lanes, 0)
    tl.store(new_keys + start + places, found, live)
    if ahead:
        digits = _digit(_ordinal(found, signed, descending), live, key_bits, shift + BITS, BITS)
        count_ahead(digits, places, live, table + (tl.num_programs(0) << BITS), tiles, 1 << BITS, LOG_TILE)
    # Between passes the indices are int32, in the front half of their buffers.
    narrow: tl.constexpr = tl.pointer_type(tl.int32)
    if shift == 0:
        origins = first + lanes
    else:
        origins = tl.gather(tl.load(indices.to(narrow) + (start + first) + lane, live), lanes, 0)
    if shift + BITS < key_bits:
        tl.store(new_indices.to(narrow) + start + places, origins, live)
    else:
        tl.store(new_indices + start + places, origins, live)


def _sort_long(keys: Tensor, order: tuple[int, ...], values: Tensor, indices: Tensor) -> None:
    (rows, length), device, key_bits = keys.shape, keys.device, order[1]
    bits = max(key_bits, MIN_BITS) if key_bits <= MAX_BITS else 8
    passes, tiles = cdiv(key_bits, bits) or 1, cdiv(length, 1 << _LOG_TILE)
    programs, constants = rows * tiles, (bits, _LOG_TILE)
    ahead = passes > 1 and programs <= _AHEAD_TILES
    if ahead:
        tables = keys.new_zeros(passes, programs << bits, dtype=torch.int32).unbind()
    else:
        tables = (keys.new_empty(programs << bits, dtype=torch.int32),) * passes
    buffers = [(values, indices)]  # the passes write to these in turn, and the last one to the result
    if passes > 1:
        buffers.append((torch.empty_like(keys), indices.new_empty(cdiv(rows * length, 2))))
    for done, table in enumerate(tables):
        left, arguments = passes - 1 - done, (keys, *order, done * bits, table)
        if done == 0 or not ahead:
            launch(sort_count_kernel, device, programs, arguments, constants, num_warps=WARPS)
        scan_table(table, rows, tiles, 1 << bits)
        arguments += int(ahead and left > 0), indices, *buffers[left % 2]
        launch(sort_place_kernel, device, programs, arguments, constants, num_warps=WARPS)
        keys, indices = buffers[left % 2]


def sort(keys: Tensor, descending: bool, key_bits: int | None) -> tuple[Tensor, Tensor]:
    """`Backend.sort`."""
    dtype = keys.dtype
    if dtype == torch.bool:
        values, indices = sort(keys.view(torch.uint8), descending, 1)
        return values.view(dtype), indices
    keys, (rows, length) = keys.contiguous(), keys.shape
    values, indices = keys.new_empty(rows, length), keys.new_empty(rows, length, dtype=torch.int64)
    signed = key_bits is None and dtype.is_signed
    order = length, 8 * dtype.itemsize if key_bits is None else key_bits, int(signed), int(descending)
    if length > 1 << _LOG_SHORT_TILES[-1] and rows:
        _sort_long(keys, order, values, indices)
    elif length:
        log_run = (length - 1).bit_length()
        log_tile = max(log_run, _LOG_SHORT_TILES[0])
        programs, arguments = cdiv(rows, 1 << log_tile - log_run), (keys, *order, rows, values, indices)
        launch(sort_short_kernel, keys.device, programs, arguments, (log_run, log_tile), num_warps=WARPS)
    return values, indices

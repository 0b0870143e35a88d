"""The general sort, least significant digit first.

A long row takes one radix pass for each byte of its keys. Rows that fit a tile take all their passes in one
kernel and need no table, so their digits can be much wider.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.triton.launch import INTERPRETED, cdiv, launch, rehearsal
from moe_kernels.backends.triton.replay import replayed
from moe_kernels.backends.triton.sort.bitonic import LOG_THREADS, WARPS, sort_digits
from moe_kernels.backends.triton.sort.radix import (
    MAX_BITS,
    MIN_BITS,
    count_ahead,
    count_tile,
    place_tile,
    scan_table,
)

_LOG_SHORT_TILE, _LOG_TILE = (5, 6) if INTERPRETED else (10, 12)
_FEW_KEYS = 256 if INTERPRETED else 2**21  # up to here, tiles of half the size keep more of the card busy
_AHEAD_TILES = 5 if INTERPRETED else 64  # up to here, counting with atomics costs less than a launch
_RUN_TIME = ["keys", "length", "key_bits", "signed", "descending", "rows", "shift", "scanned"]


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
    rows: tl.int64,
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


@triton.jit
def _load_tile(start: tl.tensor, count: tl.tensor, LOG_TILE: tl.constexpr) -> tl.tensor:
    """Up to `count` elements. Loaded in rows, those of a thread share one address register."""
    thread = tl.arange(0, 2**LOG_THREADS)[None, :]
    first = 2**LOG_THREADS * tl.arange(0, 2 ** (LOG_TILE - LOG_THREADS))[:, None]
    return tl.load(start + thread + first, count - thread > first).reshape(1 << LOG_TILE)


@triton.jit(do_not_specialize=_RUN_TIME[2:])  # memory bounds it, so aligned keys are worth a compilation
def sort_count_kernel(
    keys: tl.tensor,
    length: tl.tensor,
    key_bits: tl.tensor,
    signed: tl.tensor,
    descending: tl.tensor,
    shift: tl.tensor,
    table: tl.tensor,
    AHEAD: tl.constexpr,
    BITS: tl.constexpr,
    LOG_TILE: tl.constexpr,
) -> None:
    _, start, first = _find_tile(length, LOG_TILE)
    lane = tl.arange(0, 1 << LOG_TILE)
    live = lane < length - first
    ordinal = _ordinal(tl.load(keys + (start + first) + lane, live), signed, descending)
    count_tile(_digit(ordinal, live, key_bits, shift, BITS), table, 1 << BITS)
    if AHEAD:  # every later pass has a table of its own
        for later in range(1, tl.cdiv(key_bits, BITS)):
            line = later * tl.num_programs(0) + tl.program_id(0)
            tl.store(table + (line << BITS) + tl.arange(0, 1 << BITS), 0)


@triton.jit(do_not_specialize=_RUN_TIME)
def sort_place_kernel(
    keys: tl.tensor,
    length: tl.tensor,
    key_bits: tl.tensor,
    signed: tl.tensor,
    descending: tl.tensor,
    shift: tl.tensor,
    table: tl.tensor,
    scanned: tl.tensor,
    indices: tl.tensor,
    new_keys: tl.tensor,
    new_indices: tl.tensor,
    AHEAD: tl.constexpr,
    BITS: tl.constexpr,
    LOG_TILE: tl.constexpr,
) -> None:
    tiles, start, first = _find_tile(length, LOG_TILE)
    lane = tl.arange(0, 1 << LOG_TILE)
    live = lane < length - first
    found = _load_tile(keys + (start + first), length - first, LOG_TILE)
    digits = _digit(_ordinal(found, signed, descending), live, key_bits, shift, BITS)
    if AHEAD:
        table += shift // BITS * tl.num_programs(0) << BITS
    _, lanes, places, _ = place_tile(digits, table, scanned, tiles, 1 << BITS, LOG_TILE)
    # The keys and the masks are made anew, in other forms: kept through the sort, they would spill.
    live = places < length
    found = _load_tile(keys + (start + first), tl.minimum(length - first, 1 << LOG_TILE), LOG_TILE)
    # Between passes the indices are int32, in the front half of their buffers.
    narrow: tl.constexpr = tl.pointer_type(tl.int32)
    known = tl.where(shift > 0, length - first, 0)
    origins = _load_tile(indices.to(narrow) + (start + first), known, LOG_TILE)
    found = tl.gather(found, lanes, 0)
    tl.store(new_keys + start + places, found, live)
    last = shift + BITS >= key_bits
    if AHEAD and not last:
        digits = _digit(_ordinal(found, signed, descending), live, key_bits, shift + BITS, BITS)
        count_ahead(digits, places, live, table + (tl.num_programs(0) << BITS), tiles, 1 << BITS, LOG_TILE)
    origins = first + lanes if shift == 0 else tl.gather(origins, lanes, 0)
    if last:
        tl.store(new_indices + start + places, origins, live)
    else:
        tl.store(new_indices.to(narrow) + start + places, origins, live)


def _sort_long(keys: Tensor, rows: int, settings: tuple[int, ...], values: Tensor, indices: Tensor) -> None:
    """`settings` are the kernels' `length`, `key_bits`, `signed` and `descending`."""
    length, key_bits = settings[:2]
    bits = max(key_bits, MIN_BITS) if key_bits <= MAX_BITS else 8
    log_tile = _LOG_TILE - (rows * length <= _FEW_KEYS)
    passes, tiles = cdiv(key_bits, bits) or 1, cdiv(length, 1 << log_tile)
    programs = rows * tiles
    ahead = passes > 1 and programs <= _AHEAD_TILES  # each pass counts for the next
    table = keys.new_empty((passes if ahead else 1) * programs << bits, dtype=torch.int32)
    buffers = [(values, indices)]  # the passes write to these in turn, and the last one to the result
    if passes > 1:
        buffers.append((torch.empty_like(keys), indices.new_empty(cdiv(rows * length, 2))))
    device, constants = keys.device, (ahead, bits, log_tile)
    limits: dict = {
        "num_warps": WARPS,
        "maxnreg": 80 if log_tile == _LOG_TILE else 64,
    }  # three or four to an SM
    for done in range(passes):
        arguments, target = (keys, *settings, done * bits, table), buffers[(passes - 1 - done) % 2]
        if done == 0 or not ahead:
            launch(sort_count_kernel, device, programs, arguments, constants, num_warps=WARPS)
        scanned = scan_table(table, done * programs if ahead else 0, rows, tiles, 1 << bits, passes)
        launch(
            sort_place_kernel, device, programs, (*arguments, scanned, indices, *target), constants, **limits
        )
        keys, indices = target


@replayed
def sort(keys: Tensor, descending: bool, key_bits: int | None) -> tuple[Tensor, Tensor]:
    """`Backend.sort`."""
    dtype = keys.dtype
    if dtype == torch.bool:
        values, indices = sort(keys.view(torch.uint8), descending, 1)
        return values.view(dtype), indices
    keys, rows, length = keys.contiguous(), keys.shape[:-1].numel(), keys.shape[-1]
    values, indices = keys.new_empty(keys.shape), keys.new_empty(keys.shape, dtype=torch.int64)
    if rehearsal.get() is not None:  # no kernel will write them, and torch may index by them
        indices.zero_()
    signed = key_bits is None and dtype.is_signed
    settings = length, 8 * dtype.itemsize if key_bits is None else key_bits, int(signed), int(descending)
    if rows and length > 1 << _LOG_TILE:
        _sort_long(keys, rows, settings, values, indices)
    elif rows and length:
        log_run = (length - 1).bit_length()
        log_tile = max(log_run, _LOG_SHORT_TILE)
        programs = cdiv(rows, 1 << log_tile - log_run)
        arguments = keys, *settings, rows, values, indices
        launch(sort_short_kernel, keys.device, programs, arguments, (log_run, log_tile), num_warps=WARPS)
    return values, indices

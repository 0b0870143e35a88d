"""One stable radix pass, shared by the routing plan and the general sort.

A row of keys is cut into tiles. A first kernel counts each tile's digits into a table `[tiles, bins]`, and a
second puts each key after all lower digits and after its equals in earlier tiles. No program waits for
another.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.triton.histogram import histogram
from moe_kernels.backends.triton.launch import INTERPRETED, launch
from moe_kernels.backends.triton.sort.bitonic import sort_digits

MIN_BITS, MAX_BITS = 5, 10  # of a digit
_IN_FLIGHT = tl.constexpr(2 if INTERPRETED else 16)  # lines of the table that a program loads at once
_SCAN_TILES, _SCAN_BINS = (4, 32) if INTERPRETED else (1024, 4)


@triton.jit
def count_tile(digits: tl.tensor, table: tl.tensor, BINS: tl.constexpr) -> None:
    """Fill this program's line of the table. Lanes past the row's end must hold the highest digit."""
    tl.store(table + tl.program_id(0).to(tl.int64) * BINS + tl.arange(0, BINS), histogram(digits, BINS))


@triton.jit
def count_ahead(
    digits: tl.tensor,
    places: tl.tensor,
    live: tl.tensor,
    table: tl.tensor,
    tiles: tl.tensor,
    BINS: tl.constexpr,
    LOG_TILE: tl.constexpr,
) -> None:
    """Add the next pass's digits of keys that go to `places` to that pass's table, which starts as zeros."""
    table += (tl.program_id(0) // tiles * tiles).to(tl.int64) * BINS
    tl.atomic_add(table + (places >> LOG_TILE) * BINS + digits, 1, live, sem="relaxed")


@triton.jit(do_not_specialize=["first_line", "tiles"])
def scan_kernel(
    table: tl.tensor,
    first_line: tl.tensor,
    tiles: tl.tensor,
    bins: tl.tensor,
    TILES: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    row, part = tl.program_id(0) // (bins // BINS), tl.program_id(0) % (bins // BINS)
    table += (first_line + row.to(tl.int64) * tiles) * bins + part * BINS + tl.arange(0, BINS)[None, :]
    total = tl.zeros([BINS], tl.int32)
    for first in range(0, tiles, TILES):
        tile = first + tl.arange(0, TILES)[:, None]
        counts = tl.load(table + tile * bins, tile < tiles, 0)
        tl.store(table + tile * bins, total[None, :] + tl.cumsum(counts, 0), tile < tiles)
        total += tl.sum(counts, 0)


def _scan(table: Tensor, programs: int, first_line: int, tiles: int, bins: int) -> None:
    arguments = table, first_line, tiles, bins
    launch(scan_kernel, table.device, programs, arguments, (_SCAN_TILES, _SCAN_BINS), num_warps=8)


@cache
def _compile_scan(device: torch.device) -> None:
    """Compile on the first call, so that a longer row does not stall a later one."""
    _scan(torch.empty(0, dtype=torch.int32, device=device), 1, 0, 0, 1 << MIN_BITS)


def scan_table(table: Tensor, first_line: int, rows: int, tiles: int, bins: int, passes: int = 1) -> int:
    """Between the two kernels: turn a big table's counts into running totals. Returns 1 if it did, else 0.

    Each program sums a small table for itself. That grows as the square of the tiles, but saves a launch.
    """
    most_unscanned = 4 if INTERPRETED else 256 if rows * bins * passes <= 512 else 64
    if tiles <= most_unscanned:
        _compile_scan(table.device)
        return 0
    _scan(table, rows * bins // _SCAN_BINS, first_line, tiles, bins)
    return 1


@triton.jit
def _read_table(
    table: tl.tensor, scanned: tl.tensor, tiles: tl.tensor, BINS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each digit's count before this program's tile, in it, and in the whole row."""
    tile = tl.program_id(0) % tiles
    table += (tl.program_id(0) - tile).to(tl.int64) * BINS + tl.arange(0, BINS)
    own = tl.load(table + tile * BINS)
    if scanned:
        before, total = tl.load(table + (tile - 1) * BINS, tile > 0, 0), tl.load(table + (tiles - 1) * BINS)
        own -= before
    else:
        before, total = tl.zeros([BINS], tl.int32), tl.zeros([BINS], tl.int32)
        for first in range(0, tiles, _IN_FLIGHT):
            for i in tl.static_range(_IN_FLIGHT):
                counts = tl.load(table + (first + i) * BINS, first + i < tiles, 0)
                before += tl.where(first + i < tile, counts, 0)
                total += counts
    return before, own, total


@triton.jit
def place_tile(
    digits: tl.tensor,
    table: tl.tensor,
    scanned: tl.tensor,
    tiles: tl.tensor,
    BINS: tl.constexpr,
    LOG_TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Sort this program's tile, so that neighbouring lanes store side by side.

    Returns the sorted digits, their old lanes, their places in the sorted row, and where each bin ends there.
    """
    before, own, total = _read_table(table, scanned, tiles, BINS)
    offsets = tl.cumsum(total - own, 0) - (total - own) + before
    digits, lanes = sort_digits(digits, LOG_TILE)
    places = tl.gather(offsets, digits, 0) + tl.arange(0, 1 << LOG_TILE)
    return digits, lanes, places, tl.cumsum(total, 0)

"""One stable radix pass, shared by the routing plan and the general sort.

A row of keys is cut into tiles. A first kernel counts each tile's digits into a table `[rows, bins, tiles]`,
and a second puts each key after everything that the table lists before it. No program waits for another.
"""

import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.triton.launch import INTERPRETED

# Up to this many tiles in a row, each program sums the table for itself, which saves a launch.
FEW_TILES = tl.constexpr(4 if INTERPRETED else 128)


def scan_table(table: Tensor, tiles: int) -> None:
    """Between the two kernels: turn the flat table of long rows into running totals."""
    if tiles > FEW_TILES.value:
        table.cumsum_(0)


@triton.jit
def sort_runs(x: tl.tensor, LOG_RUN: tl.constexpr) -> tl.tensor:
    """Sort every run of `2^LOG_RUN` integers in `x` with Batcher's bitonic network."""
    size: tl.constexpr = x.shape[0]
    lane = tl.arange(0, size)
    for level in tl.static_range(1, LOG_RUN + 1):
        # Every other run must fall. Inverting its bits lets all the comparisons point one way.
        falling = -(lane >> level & 1) if level < LOG_RUN else 0
        x ^= falling
        for bit in tl.static_range(level - 1, -1, -1):
            pairs = x.reshape(size >> bit + 1, 2, 1 << bit)
            other = tl.sum(pairs, 1, keep_dims=True) - pairs
            first = tl.arange(0, 2)[None, :, None] == 0
            x = tl.where(first, tl.minimum(pairs, other), tl.maximum(pairs, other)).reshape(size)
        x ^= falling
    return x


@triton.jit
def count_tile(
    digits: tl.tensor, table: tl.tensor, tile: tl.tensor, tiles: tl.tensor, BINS: tl.constexpr
) -> None:
    """Enter a tile in its row's table. Lanes past the row's end must hold the highest digit."""
    tl.store(table + tl.arange(0, BINS) * tiles + tile, tl.histogram(digits, BINS))


@triton.jit
def read_table(
    table: tl.tensor, tile: tl.tensor, tiles: tl.tensor, BINS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For each digit, where this tile's keys start and end in the sorted row."""
    bins = tl.arange(0, BINS)
    own = table + bins * tiles + tile
    if tiles > FEW_TILES:
        ends, starts = tl.load(own), tl.load(own - 1, bins + tile > 0, 0)
    else:
        STEP: tl.constexpr = 8
        total, before = tl.zeros([BINS, STEP], tl.int32), tl.zeros([BINS, STEP], tl.int32)
        first = 0
        while first < tiles:
            others = first + tl.arange(0, STEP)[None, :]
            counts = tl.load(table + bins[:, None] * tiles + others, others < tiles, 0)
            total += counts
            before += tl.where(others < tile, counts, 0)
            first += STEP
        sizes = tl.sum(total, 1)
        starts = tl.cumsum(sizes, 0) - sizes + tl.sum(before, 1)
        ends = starts + tl.load(own)
    return starts, ends


@triton.jit
def place_tile(
    digits: tl.tensor, starts: tl.tensor, ends: tl.tensor, LOG_TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Sort a tile, so that neighbours store side by side: its digits, their old lanes and new places."""
    lane = tl.arange(0, 1 << LOG_TILE)
    packed = sort_runs(digits << LOG_TILE | lane, LOG_TILE)
    digits = packed >> LOG_TILE
    places = tl.gather(ends - tl.cumsum(ends - starts, 0), digits, 0) + lane
    return digits, packed & (1 << LOG_TILE) - 1, places

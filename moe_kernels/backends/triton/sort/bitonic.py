"""Sorting within one program, with Batcher's bitonic network.

Of a lane's number, the low five bits pick a thread of a warp, the next the warp, and the top ones a register.
Comparing across a register bit is cheapest and across a warp bit dearest, and that shapes the code. Only its
speed depends on this layout.
"""

import triton
import triton.language as tl

from moe_kernels.backends.triton.launch import INTERPRETED

WARPS = 8
_LOG_WARP = tl.constexpr(1 if INTERPRETED else 5)
_LOG_THREADS = tl.constexpr(_LOG_WARP.value + WARPS.bit_length() - 1)


@triton.jit
def _order_pairs(x: tl.tensor, BIT: tl.constexpr) -> tl.tensor:
    """Of each two lanes whose numbers differ in `BIT` alone, give the first the lesser value."""
    size: tl.constexpr = x.shape[0]
    if BIT >= _LOG_WARP and BIT < _LOG_THREADS:  # a sum across warps would be full of bank conflicts
        lane = tl.arange(0, size)
        other, first = tl.gather(x, lane ^ 2**BIT, 0), lane & 2**BIT == 0
    else:
        x = x.reshape(size >> BIT + 1, 2, 2**BIT)
        other, first = tl.sum(x, 1, keep_dims=True) - x, tl.arange(0, 2)[None, :, None] == 0
    return tl.where(first, tl.minimum(x, other), tl.maximum(x, other)).reshape(size)


@triton.jit
def _sort_runs(x: tl.tensor, LOG_RUN: tl.constexpr, TURN: tl.constexpr) -> tl.tensor:
    """Sort each run of `2^LOG_RUN` lanes. Bit b of a rank is bit `(b + TURN) % LOG_RUN` of its lane."""
    lane = tl.arange(0, x.shape[0])
    for level in tl.static_range(1, LOG_RUN + 1):
        # Every other stretch must fall. Inverting its bits lets all the comparisons point one way.
        falling = -(lane >> (level + TURN) % LOG_RUN & 1) if level < LOG_RUN else 0
        x ^= falling
        for bit in tl.static_range(level - 1, -1, -1):
            x = _order_pairs(x, (bit + TURN) % LOG_RUN)
        x ^= falling
    return x


@triton.jit
def _spread(x: tl.tensor) -> tl.tensor:
    """From consecutive ranks in each thread to consecutive ranks in consecutive lanes."""
    each: tl.constexpr = x.shape[0] >> _LOG_THREADS
    lane = tl.arange(0, x.shape[0])
    # One gather would read a single bank many times over. Skewing each register's row first avoids that.
    skewed = tl.gather(x, lane ^ (lane >> _LOG_THREADS << _LOG_WARP) // each, 0)
    register, thread = lane % each, lane // each
    return tl.gather(skewed, (register << _LOG_THREADS) + (thread ^ (register << _LOG_WARP) // each), 0)


@triton.jit
def sort_digits(digits: tl.tensor, LOG_RUN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Sort each run of `2^LOG_RUN` digits, `30 - LOG_RUN` bits at most, stably: digits and old lanes."""
    run: tl.constexpr = 1 << LOG_RUN
    lane = tl.arange(0, digits.shape[0])
    packed = digits << LOG_RUN | lane % run
    if run == digits.shape[0]:  # a rank's low bits are compared most often, so they go in the registers
        packed = _spread(_sort_runs(packed, LOG_RUN, _LOG_THREADS))
    else:
        packed = _sort_runs(packed, LOG_RUN, 0)
    return packed >> LOG_RUN, lane // run * run + (packed & run - 1)

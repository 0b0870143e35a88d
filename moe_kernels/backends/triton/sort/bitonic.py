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
LOG_THREADS = tl.constexpr(_LOG_WARP.value + WARPS.bit_length() - 1)
_LEAST_NORMAL = tl.constexpr(1 << 23)  # that float32's bits: with them added, no key is zero or subnormal


@triton.jit
def _partners(x: tl.tensor, BIT: tl.constexpr) -> tl.tensor:
    """Swap each two lanes whose numbers differ in `BIT` alone."""
    size: tl.constexpr = x.shape[0]
    if BIT >= _LOG_WARP and BIT < LOG_THREADS:  # a sum across warps would be full of bank conflicts
        x = tl.gather(x, tl.arange(0, size) ^ 2**BIT, 0)
    else:
        pairs = x.to(tl.int32, bitcast=True).reshape(size >> BIT + 1, 2, 2**BIT)
        x = (tl.sum(pairs, 1, keep_dims=True) - pairs).reshape(size).to(tl.float32, bitcast=True)
    return x


@triton.jit
def _sort_runs(keys: tl.tensor, LOG_RUN: tl.constexpr, TURN: tl.constexpr) -> tl.tensor:
    """Sort each run of `2^LOG_RUN` lanes. Bit b of a rank is bit `(b + TURN) % LOG_RUN` of its lane.

    The keys, which are below 2^30, are read as floats. The lane that is to keep the greater of a pair holds
    its key negated. Every lane then takes one minimum, and the multiplier, which is less busy, turns signs.
    """
    lane, signs = tl.arange(0, keys.shape[0]), ()
    for bit in tl.static_range(LOG_RUN):
        signs += (tl.where(lane & 2 ** ((bit + TURN) % LOG_RUN) == 0, 1.0, -1.0),)  # type: ignore
    signs += (1.0,)  # type: ignore
    x = (keys + _LEAST_NORMAL).to(tl.float32, bitcast=True)
    for level in tl.static_range(1, LOG_RUN + 1):
        for bit in tl.static_range(level - 1, -1, -1):
            x *= signs[bit + 1] * signs[0 if bit + 1 == level else bit]  # now signs[level] * signs[bit]
            # min(x, -partner), but it would take an instruction to negate what a shuffle gives
            x = tl.maximum(x * -1.0, _partners(x, (bit + TURN) % LOG_RUN)) * -1.0
    return tl.abs(x).to(tl.int32, bitcast=True) - _LEAST_NORMAL


@triton.jit
def _spread(x: tl.tensor) -> tl.tensor:
    """From consecutive ranks in each thread to consecutive ranks in consecutive lanes."""
    each: tl.constexpr = x.shape[0] >> LOG_THREADS
    lane = tl.arange(0, x.shape[0])
    # One gather would read a single bank many times over. Skewing each register's row first avoids that.
    skewed = tl.gather(x, lane ^ (lane >> LOG_THREADS << _LOG_WARP) // each, 0)
    register, thread = lane % each, lane // each
    return tl.gather(skewed, (register << LOG_THREADS) + (thread ^ (register << _LOG_WARP) // each), 0)


@triton.jit
def sort_digits(digits: tl.tensor, LOG_RUN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Sort each run of `2^LOG_RUN` digits, `30 - LOG_RUN` bits at most, stably: digits and old lanes."""
    run: tl.constexpr = 1 << LOG_RUN
    lane = tl.arange(0, digits.shape[0])
    packed = digits << LOG_RUN | lane % run
    if run == digits.shape[0]:  # a rank's low bits are compared most often, so they go in the registers
        packed = _spread(_sort_runs(packed, LOG_RUN, LOG_THREADS))
    else:
        packed = _sort_runs(packed, LOG_RUN, 0)
    return packed >> LOG_RUN, lane // run * run + (packed & run - 1)

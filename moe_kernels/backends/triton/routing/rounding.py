"""Token rounding: each expert sheds or takes tokens, and then each token fills its slots.

Both work on a table `[E, T]` of the probabilities' bits, which are inverted where the expert has the token.
"""

import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.routing import Routed, RouterConfig
from moe_kernels.backends.triton.histogram import histogram
from moe_kernels.backends.triton.launch import cdiv, launch, power_of_two
from moe_kernels.backends.triton.routing.scores import load_logits, softmax, tile_shape, weigh
from moe_kernels.backends.triton.routing.top_k import take_best

_BLOCK = 8192
_PADDING = tl.constexpr(0x7FFFFFFF)  # the bits of no probability


@triton.jit
def entries(probs: tl.tensor, chosen: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The table's entries for a tile."""
    bits = tl.where(probs > 0, probs, 0.0).to(tl.int32, bitcast=True)
    return tl.where(live, tl.where(chosen, ~bits, bits), _PADDING)


@triton.jit
def _urgency(
    line: tl.tensor, token: tl.tensor, tokens: tl.tensor, takes: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The entries, and a key that is highest for the best tokens to take or shed, and -1 for the others."""
    found = tl.load(line + token, token < tokens, _PADDING)
    return found, tl.where(((found >= 0) == takes) & (found != _PADDING), found & 0x7FFFFFFF, -1)


@triton.jit(do_not_specialize=["tokens", "tile"])
def _move_kernel(
    table: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    tile: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program finds, byte by byte, the key of the last token that its expert must move."""
    expert, column, offsets = tl.program_id(0), tl.arange(0, COLUMNS), tl.arange(0, BLOCK)
    line, count = table + expert.to(tl.int64) * tokens, tl.load(counts + expert)
    quota = (count + tile // 2) // tile * tile
    quota = tl.where(quota * K > tl.sum(tl.load(counts + column, column < E, 0)), quota - tile, quota)
    takes, moves = quota > count, tl.abs(quota - count).to(tl.int32)
    tl.store(counts + E + expert, 0)
    threshold, above = 0, 0  # its leading bytes, and the keys that are higher than any with those
    digit = tl.arange(0, 256)
    for byte in range(4):
        shift, sizes = 24 - 8 * byte, tl.zeros([256], tl.int32)
        for first in range(0, tokens, BLOCK):
            leading = _urgency(line, first + offsets, tokens, takes)[1] >> shift
            sizes += histogram(tl.where(leading >> 8 == threshold, leading & 255, -1), 256)
        reached = above + tl.cumsum(sizes, 0, reverse=True)
        chosen = tl.max(tl.where((reached >= moves) & (sizes > 0), digit, 0))
        threshold, above = threshold << 8 | chosen, above + tl.sum(tl.where(digit > chosen, sizes, 0))
    for first in range(0, tokens, BLOCK):
        found, keys = _urgency(line, first + offsets, tokens, takes)
        tied = (keys == threshold).to(tl.int32)
        moved = (keys > threshold) | ((tied == 1) & (above + tl.cumsum(tied, 0) <= moves))
        tl.store(line + first + offsets, ~found, moved)
        above += tl.sum(tied)


@triton.jit(do_not_specialize=["tokens"])
def _slots_kernel(
    logits: tl.tensor,
    table: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Each token keeps the K best of the experts that have it."""
    expert, slot = tl.arange(0, COLUMNS)[None, :], tl.arange(0, SLOTS)[None, :]
    load = tl.zeros([ROWS, COLUMNS], tl.int32)
    for first in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        row = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        inside = row < tokens
        taken = tl.load(table + expert.to(tl.int64) * tokens + row, inside & (expert < E), 0) < 0
        values = load_logits(logits, row, expert, inside, E)
        free, chosen = taken, tl.full([ROWS, SLOTS], E, tl.int32)
        for k in range(K):
            winner, free = take_best(values, free, expert)
            chosen = tl.where(slot == k, winner, chosen)
        routed = chosen < E
        picked = tl.load(logits + row * E + chosen, routed, 0.0)
        shares = weigh(picked, routed, softmax(values)[1], SIGMOID, NORMALIZE)
        tl.store(ids + row * K + slot, tl.where(routed, chosen, -1), inside & (slot < K))
        tl.store(weights + row * K + slot, shares * scale, inside & (slot < K))
        load += (taken & ~free).to(tl.int32)
    tl.atomic_add(counts + E + expert, tl.sum(load, 0)[None, :].to(tl.int64), expert < E, sem="relaxed")


def round_rows(logits: Tensor, table: Tensor, out: Routed, config: RouterConfig) -> None:
    """Write the ids, the weights and the second row of the counts."""
    (tokens, experts), device, slots = logits.shape, logits.device, config.slots
    height, width = tile_shape(experts)
    arguments: tuple = table, out.counts, tokens, config.round_to
    launch(_move_kernel, device, experts, arguments, (experts, config.top_k, width, _BLOCK), num_warps=16)
    arguments = logits, table, out.expert_ids, out.topk_weights, out.counts, tokens, config.scale
    constants = experts, slots, config.sigmoid, config.normalize, height, width, power_of_two(slots)
    launch(_slots_kernel, device, min(cdiv(tokens, height), 1024), arguments, constants)

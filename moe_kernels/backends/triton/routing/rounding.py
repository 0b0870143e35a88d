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
from moe_kernels.backends.triton.routing.top_k import is_free, ranked, take_best

_BLOCK = 8192
_SPAN = tl.constexpr(1 << 30)  # a probability's bits are below this
_PADDING = _SPAN


@triton.jit
def entries(probs: tl.tensor, chosen: tl.tensor, live: tl.tensor) -> tl.tensor:
    """The table's entries for a tile."""
    bits = tl.where(probs > 0, probs, 0.0).to(tl.int32, bitcast=True)
    return tl.where(live, tl.where(chosen, ~bits, bits), _PADDING)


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
    """A program finds, ten bits at a time, the entry of the last token that its expert must move."""
    expert, column, offsets = tl.program_id(0), tl.arange(0, COLUMNS), tl.arange(0, BLOCK)
    line, count = table + expert.to(tl.int64) * tokens, tl.load(counts + expert)
    quota = (count + tile // 2) // tile * tile
    quota = tl.where(quota * K > tl.sum(tl.load(counts + column, column < E, 0)), quota - tile, quota)
    takes, moves = quota > count, tl.abs(quota - count).to(tl.int32)
    tl.store(counts + E + expert, quota)
    floor = tl.where(takes, 0, -_SPAN)  # of the entries that can move, of which the highest move first
    threshold, above, tied, digit = floor, 0, 0, tl.arange(0, 1024)
    for shift in range(20, -1, -10):
        sizes = tl.zeros([1024], tl.int32)
        for first in range(0, tokens, BLOCK):
            found = tl.load(line + first + offsets, offsets < tokens - first, _PADDING)
            # Only the entries with the threshold's leading bits give a digit below 1,024.
            sizes += histogram((found ^ threshold) >> shift, 1024)
        reached = above + tl.cumsum(sizes, 0, reverse=True)
        chosen = tl.max(tl.where((reached >= moves) & (sizes > 0), digit, 0))
        above += tl.sum(tl.where(digit > chosen, sizes, 0))
        threshold, tied = threshold + (chosen << shift), tl.sum(tl.where(digit == chosen, sizes, 0))
    all_tied_move = above + tied == moves
    for first in range(0, tokens, BLOCK):
        found = tl.load(line + first + offsets, offsets < tokens - first, _PADDING)
        moved = (found >= threshold) & (found < floor + _SPAN)
        if not all_tied_move:  # then the earliest of them do
            ties = (found == threshold).to(tl.int32)
            moved &= (ties == 0) | (above + tl.cumsum(ties, 0) <= moves)
            above += tl.sum(ties)
        tl.store(line + first + offsets, ~found, moved)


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
    """Each token keeps the K best of the experts that have it, and leaves the others' counts."""
    expert, slot = tl.arange(0, COLUMNS)[None, :], tl.arange(0, SLOTS)[None, :]
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = row < tokens
    taken = tl.load(table + expert.to(tl.int64) * tokens + row, inside & (expert < E), 0) < 0
    values, chosen = load_logits(logits, row, expert, inside, E), tl.full([ROWS, SLOTS], E, tl.int32)
    keys = ranked(values, taken)
    for k in range(K):
        winner, keys = take_best(keys, expert)
        chosen = tl.where(slot == k, winner, chosen)
    routed = chosen < E
    picked = tl.load(logits + row * E + chosen, routed, 0.0)
    shares = weigh(picked, routed, softmax(values)[1], SIGMOID, NORMALIZE)
    tl.store(ids + row * K + slot, tl.where(routed, chosen, -1), inside & (slot < K))
    tl.store(weights + row * K + slot, shares * scale, inside & (slot < K))
    tl.atomic_add(tl.broadcast_to(counts + E + expert, ROWS, COLUMNS), -1, is_free(keys), sem="relaxed")


def round_rows(logits: Tensor, table: Tensor, out: Routed, config: RouterConfig) -> None:
    """Write the ids, the weights and the second row of the counts."""
    (tokens, experts), device, slots = logits.shape, logits.device, config.slots
    height, width = tile_shape(experts)
    arguments: tuple = table, out.counts, tokens, config.round_to
    launch(_move_kernel, device, experts, arguments, (experts, config.top_k, width, _BLOCK), num_warps=16)
    arguments = logits, table, out.expert_ids, out.topk_weights, out.counts, tokens, config.scale
    constants = experts, slots, config.sigmoid, config.normalize, height, width, power_of_two(slots)
    launch(_slots_kernel, device, cdiv(tokens, height), arguments, constants)

"""Scores, groups, top-k, weights, counts and losses in one pass over the logits.

Each program sums over its own tokens, and others add those sums up, so that no float atomics are needed.
A record of sums is `[3, E + 2]`: the counts, the probabilities, and a row that starts with the squares of
logsumexp, the sequences' losses and the sequences that have tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.routing import Routed, RouterConfig
from moe_kernels.backends.triton.launch import cdiv, launch, power_of_two
from moe_kernels.backends.triton.replay import replayed
from moe_kernels.backends.triton.routing import rounding
from moe_kernels.backends.triton.routing.scores import (
    balance_factors,
    load_logits,
    log_scores,
    softmax,
    tile_shape,
    weigh,
)
from moe_kernels.backends.triton.routing.top_k import is_free, ranked, take_best

# Enough warps to fill a card, in few enough programs for one to add up their sums.
_PROGRAMS, _WARPS = 528, 8


@triton.jit
def _best_groups(
    keys: tl.tensor,
    free: tl.tensor,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_TOP_K: tl.constexpr,
) -> tl.tensor:
    """The columns of each row's best groups. A group is `WIDTH` columns, of which the `free` are experts."""
    rows: tl.constexpr = keys.shape[0]
    padded: tl.constexpr = keys.shape[1] // WIDTH
    keys = tl.where(keys == keys, tl.minimum(tl.maximum(keys, -3.4e38), 3.4e38), -3.4e38)
    keys = tl.reshape(keys, rows * padded, WIDTH)
    worth, left = tl.zeros([rows * padded], tl.float32), ranked(keys, tl.reshape(free, rows * padded, WIDTH))
    for _ in tl.static_range(GROUP_TOP_K):
        worth += tl.max(tl.where(is_free(left), keys, float("-inf")), 1)
        left = take_best(left, tl.arange(0, WIDTH)[None, :])[1]
    group = tl.arange(0, padded)[None, :]
    left = ranked(tl.reshape(worth, rows, padded), group < GROUPS)
    for _ in tl.static_range(TOP_GROUPS):
        left = take_best(left, group)[1]
    passed_over = tl.broadcast_to(is_free(left)[:, :, None], rows, padded, WIDTH)
    return free & ~tl.reshape(passed_over, rows, padded * WIDTH)


@triton.jit(do_not_specialize=["length", "parts", "tokens"])
def _route_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    real: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    sums: tl.tensor,
    table: tl.tensor,
    length: tl.tensor,
    parts: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """`parts` programs share each sequence. With rounding, the `table` is written and not the slots."""
    column, slot, size = tl.arange(0, COLUMNS)[None, :], tl.arange(0, SLOTS)[None, :], E // GROUPS
    expert = column
    if GROUPS > 1 and E // GROUPS != WIDTH:  # column -> expert, where each group is padded to a power of two
        expert = tl.where(column % WIDTH < size, column // WIDTH * size + column % WIDTH, E)
    shift = tl.load(bias + expert, expert < E, 0.0)
    counts, prob_sums = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    squares = tl.zeros([ROWS, 1], tl.float32)
    for first in range(tl.program_id(0) % parts * ROWS, length, parts * ROWS):
        place = first + tl.arange(0, ROWS)[:, None]
        row, inside = (tl.program_id(0) // parts).to(tl.int64) * length + place, place < length
        live = inside
        if real is not None:
            live &= tl.load(real + row, inside, 0) != 0
        values = load_logits(logits, row, expert, live, E)
        probs, log_sum = softmax(values)
        keys = probs + shift
        if SIGMOID:
            probs, keys = softmax(log_scores(values, True))[0], tl.sigmoid(values) + shift
        allowed = tl.broadcast_to(expert < E, ROWS, COLUMNS)
        if TOP_GROUPS < GROUPS:
            allowed = _best_groups(keys, allowed, GROUPS, WIDTH, TOP_GROUPS, GROUP_TOP_K)
        left, chosen = ranked(keys, allowed), tl.zeros([ROWS, SLOTS], tl.int32)
        for k in range(K):
            winner, left = take_best(left, expert)
            chosen = tl.where(slot == k, winner, chosen)
        taken = allowed & ~is_free(left)
        if table is None:
            routed = live & (slot < K)
            shares = weigh(
                tl.load(logits + row * E + chosen, routed, 0.0), routed, log_sum, SIGMOID, NORMALIZE
            )
            tl.store(ids + row * K + slot, tl.where(live, chosen, -1), inside & (slot < K))
            tl.store(weights + row * K + slot, shares * scale, inside & (slot < K))
        else:
            entries = rounding.entries(probs, taken, live)
            tl.store(table + expert.to(tl.int64) * tokens + row, entries, inside & (expert < E))
        counts += tl.where(live & taken, 1.0, 0.0)
        prob_sums += tl.where(live, probs, 0.0)
        squares += tl.where(live, log_sum * log_sum, 0.0)
    out = sums + tl.program_id(0).to(tl.int64) * 3 * (E + 2)
    tl.store(out + expert, tl.sum(counts, 0)[None, :], expert < E)
    tl.store(out + (E + 2) + expert, tl.sum(prob_sums, 0)[None, :], expert < E)
    scalar = tl.arange(0, 4)
    tl.store(out + 2 * (E + 2) + scalar, tl.where(scalar == 0, tl.sum(squares), 0.0), scalar < 3)


@triton.jit(do_not_specialize=["parts", "first_out"])
def _total_kernel(
    records: tl.tensor,
    sums: tl.tensor,
    counts_out: tl.tensor,
    loss: tl.tensor,
    parts: tl.tensor,
    first_out: tl.tensor,
    balance: tl.tensor,
    sequence_balance: tl.tensor,
    z: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program adds up `parts` records: a sequence's, or with `loss` those of all the tokens."""
    expert, scalar = tl.arange(0, COLUMNS)[None, :], tl.arange(0, 4)[None, :]
    counts, prob_sums = tl.zeros([ROWS, COLUMNS], tl.int32), tl.zeros([ROWS, COLUMNS], tl.float32)
    scalars = tl.zeros([ROWS, 4], tl.float32)
    for first in range(0, parts, ROWS):
        part = first + tl.arange(0, ROWS)[:, None]
        start = records + (tl.program_id(0).to(tl.int64) * parts + part) * 3 * (E + 2)
        counts += tl.load(start + expert, (part < parts) & (expert < E), 0.0).to(tl.int32)
        prob_sums += tl.load(start + (E + 2) + expert, (part < parts) & (expert < E), 0.0)
        scalars += tl.load(start + 2 * (E + 2) + scalar, (part < parts) & (scalar < 3), 0.0)
    slots, probs = tl.sum(counts, 0)[None, :], tl.sum(prob_sums, 0)[None, :]
    factors, tokens = balance_factors(slots.to(tl.float32), E, K)
    own_loss, squares = tl.sum(factors * probs), tl.sum(tl.where(scalar == 0, scalars, 0.0))
    if loss is None:
        losses, sequences = own_loss, tl.where(tl.sum(slots) > 0, 1.0, 0.0)
    else:
        losses = tl.sum(tl.where(scalar == 1, scalars, 0.0))
        sequences = tl.maximum(tl.sum(tl.where(scalar == 2, scalars, 0.0)), 1.0)
        z_loss = tl.where(z > 0, z * squares / tl.sum(tokens), 0.0)
        tl.store(loss, balance * own_loss + sequence_balance * losses / sequences + z_loss)
        tl.store(counts_out + tl.arange(0, 2)[:, None] * E + expert, slots, expert < E)
    out = sums + (first_out + tl.program_id(0)).to(tl.int64) * 3 * (E + 2)
    tl.store(out + expert, slots.to(tl.float32), expert < E)
    tl.store(out + (E + 2) + expert, probs, expert < E)
    totals = tl.where(scalar == 0, squares, tl.where(scalar == 1, losses, sequences))
    tl.store(out + 2 * (E + 2) + scalar, totals, scalar < 3)


@replayed
def route(logits: Tensor, selection_bias: Tensor, real: Tensor | None, config: RouterConfig) -> Routed:
    """See `FusedRouting.route`."""
    (tokens, experts), device, k, sequences = logits.shape, logits.device, config.top_k, config.sequences
    group_size = experts // config.num_groups
    height, width = tile_shape(power_of_two(config.num_groups) * power_of_two(group_size))
    height, length = height * _WARPS // 4, tokens // sequences
    parts = max(min(cdiv(length, height), _PROGRAMS // sequences), 1)
    ids = logits.new_empty(tokens, config.slots, dtype=torch.int64)
    sums, records = (
        logits.new_empty(sequences + 1, 3, experts + 2),
        logits.new_empty(sequences * parts, 3, experts + 2),
    )
    out = Routed(ids, logits.new_empty(ids.shape), ids.new_empty(2, experts), logits.new_empty(()), sums)
    table = logits.new_empty(experts, tokens, dtype=torch.int32) if config.round_to else None

    tensors = logits, selection_bias, real, ids, out.topk_weights, records, table
    groups = (
        config.num_groups,
        config.top_groups,
        min(config.group_top_k, group_size),
        power_of_two(group_size),
    )
    constants: tuple = experts, k, config.sigmoid, config.normalize, *groups, height, width, power_of_two(k)
    arguments: tuple = *tensors, length, parts, tokens, config.scale
    launch(_route_kernel, device, sequences * parts, arguments, constants, num_warps=_WARPS)

    coefficients = config.balance_loss, config.sequence_balance_loss, config.z_loss
    constants = experts, k, 8 * tile_shape(experts)[0], power_of_two(experts)
    if config.sequence_balance_loss:
        arguments = records, sums, None, None, parts, 0, *coefficients
        launch(_total_kernel, device, sequences, arguments, constants, num_warps=16)
        records, parts = sums, sequences
    arguments = records, sums, out.counts, out.loss, parts, sequences, *coefficients
    launch(_total_kernel, device, 1, arguments, constants, num_warps=16)
    if table is not None:
        rounding.round_rows(logits, table, out, config)
    return out

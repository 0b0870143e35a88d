"""Softmax, top-k, weights, counts and losses in one pass over the logits, and their gradient in another.

Each program sums over its own tokens, and one more adds those sums up, so that no atomics are needed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.triton.launch import cdiv, launch, power_of_two
from moe_kernels.backends.triton.routing.top_k import take_best

_TILE = 1024  # logits that a program of four warps holds at a time
_PROGRAMS = 768  # enough to fill a card, and few enough for one program to add up


@triton.jit
def _softmax(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's probabilities and logsumexp."""
    peak = tl.max(values, 1)[:, None]
    powers = tl.exp(values - peak)
    total = tl.sum(powers, 1)[:, None]
    return powers / total, peak + tl.log(total)


@triton.jit
def _load_logits(
    logits: tl.tensor, row: tl.tensor, column: tl.tensor, live: tl.tensor, E: tl.constexpr
) -> tl.tensor:
    values = tl.load(logits + row * E + column, live & (column < E), 0.0)
    return tl.where(column < E, values, float("-inf"))


@triton.jit(do_not_specialize=["rows"])
def _route_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    real: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """`sums [programs, 3, COLUMNS]`: the counts, and the sums of the probabilities and of logsumexp²."""
    column, slot = tl.arange(0, COLUMNS)[None, :], tl.arange(0, SLOTS)[None, :]
    shift = tl.load(bias + column, column < E, 0.0)
    counts, prob_sums = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    squares = tl.zeros([ROWS, 1], tl.float32)
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        live = row < rows
        if real is not None:
            live &= tl.load(real + row, live, 0) != 0
        probs, log_sum = _softmax(_load_logits(logits, row, column, live, E))
        keys, free = probs + shift, tl.broadcast_to(column < E, ROWS, COLUMNS)
        chosen = tl.zeros([ROWS, SLOTS], tl.int32)
        for place in range(K):
            winner, free = take_best(keys, free, column)
            chosen = tl.where(slot == place, winner, chosen)
        picked = tl.load(logits + row * E + chosen, live, 0.0)
        shares = (
            _softmax(tl.where(slot < K, picked, float("-inf")))[0] if NORMALIZE else tl.exp(picked - log_sum)
        )
        tl.store(ids + row * K + slot, tl.where(live, chosen, -1), (row < rows) & (slot < K))
        tl.store(weights + row * K + slot, tl.where(live, shares * scale, 0.0), (row < rows) & (slot < K))
        counts += tl.where(live & (column < E) & ~free, 1.0, 0.0)
        prob_sums += tl.where(live, probs, 0.0)
        squares += tl.where(live, log_sum * log_sum, 0.0)
    out = sums + tl.program_id(0) * 3 * COLUMNS + column
    tl.store(out, tl.sum(counts, 0)[None, :])
    tl.store(out + COLUMNS, tl.sum(prob_sums, 0)[None, :])
    tl.store(out + 2 * COLUMNS, tl.sum(squares), column == 0)


@triton.jit(do_not_specialize=["parts"])
def _total_kernel(
    sums: tl.tensor,
    counts_out: tl.tensor,
    loss: tl.tensor,
    parts: tl.tensor,
    balance: tl.tensor,
    z: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)
    counts, prob_sums = tl.zeros([ROWS, COLUMNS], tl.int32), tl.zeros([ROWS, COLUMNS], tl.float32)
    squares = tl.zeros([ROWS, 1], tl.float32)
    for first in range(0, parts, ROWS):
        part = first + tl.arange(0, ROWS)[:, None]
        start = sums + part * 3 * COLUMNS
        counts += tl.load(start + column[None, :], part < parts, 0.0).to(tl.int32)
        prob_sums += tl.load(start + COLUMNS + column[None, :], part < parts, 0.0)
        squares += tl.load(start + 2 * COLUMNS, part < parts, 0.0)
    totals = tl.sum(counts, 0)
    tl.store(counts_out + column, totals, column < E)
    per_prob, per_square = _loss_factors(totals, balance, z, E, K)
    tl.store(
        loss, tl.sum(per_prob * tl.sum(prob_sums, 0)) + tl.where(z > 0, per_square * tl.sum(squares), 0.0)
    )


@triton.jit
def _loss_factors(
    counts: tl.tensor, balance: tl.tensor, z: tl.tensor, E: tl.constexpr, K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What the loss gains from each expert's probability, and from each token's logsumexp squared."""
    tokens = tl.maximum(tl.sum(counts) // K, 1).to(tl.float32)
    return counts.to(tl.float32) * (balance * E / (tokens * tokens * K)), z / tokens


@triton.jit(do_not_specialize=["rows"])
def _gradient_kernel(
    logits: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    d_weights: tl.tensor,
    d_loss: tl.tensor,
    d_logits: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    balance: tl.tensor,
    z: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    live = tl.load(ids + row * K, row < rows, -1) >= 0
    probs, log_sum = _softmax(_load_logits(logits, row, column, live, E))
    shares, pulls = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for place in tl.static_range(K):  # slot -> expert
        here = column == tl.load(ids + row * K + place, live, -1).to(tl.int32)
        weight = tl.load(weights + row * K + place, live, 0.0)
        shares = tl.where(here, weight / scale, shares)
        pulls = tl.where(here, weight * tl.load(d_weights + row * K + place, live, 0.0), pulls)
    grad = pulls - tl.sum(pulls, 1)[:, None] * (shares if NORMALIZE else probs)
    per_prob, per_square = _loss_factors(tl.load(counts + column, column < E, 0), balance, z, E, K)
    mean = tl.sum(per_prob * probs, 1)[:, None]
    grad += tl.load(d_loss) * probs * (per_prob - mean + 2 * per_square * log_sum)
    tl.store(d_logits + row * E + column, tl.where(live, grad, 0.0), (row < rows) & (column < E))


def _tile(experts: int) -> tuple[int, int]:
    width = power_of_two(experts)
    return min(_TILE // width, 128), width


def route(
    logits: Tensor,
    bias: Tensor,
    real: Tensor | None,
    k: int,
    normalize: bool,
    scale: float,
    balance: float,
    z: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The ids, weights, counts and loss. All tensors are contiguous, and the floats float32."""
    (rows, experts), device = logits.shape, logits.device
    height, width = _tile(experts)
    programs = min(cdiv(rows, height), _PROGRAMS)
    ids, weights = logits.new_empty(rows, k, dtype=torch.int64), logits.new_empty(rows, k)
    sums = logits.new_empty(max(programs, 1), 3, width)
    counts, loss = ids.new_empty(experts), logits.new_empty(())
    arguments: tuple = logits, bias, real, ids, weights, sums, rows, float(scale)
    launch(
        _route_kernel, device, programs, arguments, (experts, k, normalize, height, width, power_of_two(k))
    )
    arguments = sums, counts, loss, programs, float(balance), float(z)
    launch(_total_kernel, device, 1, arguments, (experts, k, 8 * height, width), num_warps=16)
    return ids, weights, counts, loss


def gradient(
    tensors: list[Tensor], dtype: torch.dtype, k: int, normalize: bool, scale: float, balance: float, z: float
) -> Tensor:
    """That of the logits. `tensors` are the logits, ids, weights, counts, d_weights and d_loss."""
    d_logits = torch.empty_like(tensors[0], dtype=dtype)
    (rows, experts), (height, width) = d_logits.shape, _tile(d_logits.shape[1])
    arguments = *tensors, d_logits, rows, float(scale), float(balance), float(z)
    launch(
        _gradient_kernel,
        d_logits.device,
        cdiv(rows, height),
        arguments,
        (experts, k, normalize, height, width),
    )
    return d_logits

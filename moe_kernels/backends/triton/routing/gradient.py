"""The gradient of a router's logits, from those of its weights and of its loss."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.routing import Routed, RouterConfig
from moe_kernels.backends.triton.launch import cdiv, launch
from moe_kernels.backends.triton.numerics import narrow
from moe_kernels.backends.triton.routing.scores import (
    balance_factors,
    load_logits,
    log_scores,
    softmax,
    tile_shape,
)


@triton.jit(do_not_specialize=["tokens", "length", "sequences"])
def _gradient_kernel(
    logits: tl.tensor,
    real: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    sums: tl.tensor,
    d_weights: tl.tensor,
    d_loss: tl.tensor,
    d_logits: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    sequences: tl.tensor,
    scale: tl.tensor,
    balance: tl.tensor,
    sequence_balance: tl.tensor,
    z: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    BY_SEQUENCE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, expert = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    row, live = token.to(tl.int64), token < tokens
    if real is not None:
        live &= tl.load(real + row, live, 0) != 0
    values = load_logits(logits, row, expert, live, E)
    plain_probs, log_sum = softmax(values)
    probs = softmax(log_scores(values, True))[0] if SIGMOID else plain_probs

    # First the gradient of the scores' logarithms: one part for the chosen experts, and one for all.
    slot = tl.arange(0, triton.next_power_of_2(SLOTS))[None, :]
    chosen = tl.load(ids + row * SLOTS + slot, live & (slot < SLOTS), -1).to(tl.int32)
    shares = tl.load(weights + row * SLOTS + slot, chosen >= 0, 0.0)
    by_slot = shares * tl.load(d_weights + row * SLOTS + slot, chosen >= 0, 0.0)
    grad = tl.zeros([ROWS, COLUMNS], tl.float32)
    if NORMALIZE:
        by_slot -= tl.sum(by_slot, 1)[:, None] / scale * shares
    elif not SIGMOID:
        grad -= tl.sum(by_slot, 1)[:, None] * probs
    totals = sums + sequences.to(tl.int64) * 3 * (E + 2)
    factors, real_tokens = balance_factors(tl.load(totals + expert, expert < E, 0.0), E, K)
    factors *= balance
    if BY_SEQUENCE:
        counts = tl.load(
            sums + (token // length).to(tl.int64) * 3 * (E + 2) + expert, live & (expert < E), 0.0
        )
        factors += balance_factors(counts, E, K)[0] * (sequence_balance / tl.load(totals + 2 * (E + 2) + 2))
    grad += tl.load(d_loss) * probs * (factors - tl.sum(factors * probs, 1)[:, None])

    if SIGMOID:
        grad *= tl.sigmoid(-values)
        by_slot *= tl.sigmoid(-tl.load(logits + row * E + chosen, chosen >= 0, 0.0))
    grad += tl.where(z > 0, tl.load(d_loss) * 2 * z / real_tokens * log_sum * plain_probs, 0.0)
    dtype: tl.constexpr = d_logits.dtype.element_ty
    tl.store(
        d_logits + row * E + expert, narrow(tl.where(live, grad, 0.0), dtype), (token < tokens) & (expert < E)
    )
    by_slot += tl.gather(grad, tl.maximum(chosen, 0), 1)
    tl.debug_barrier()  # the chosen experts' entries are written again, by other threads
    tl.store(d_logits + row * E + chosen, narrow(by_slot, dtype), chosen >= 0)


def route_gradient(
    logits: Tensor,
    real: Tensor | None,
    routed: Routed,
    d_weights: Tensor,
    d_loss: Tensor,
    dtype: torch.dtype,
    config: RouterConfig,
) -> Tensor:
    """See `FusedRouting.route_gradient`."""
    d_logits = torch.empty_like(logits, dtype=dtype)
    (tokens, experts), (height, width) = logits.shape, tile_shape(logits.shape[1])
    tensors = logits, real, routed.expert_ids, routed.topk_weights, routed.sums, d_weights, d_loss, d_logits
    sizes = tokens, tokens // config.sequences, config.sequences
    factors = config.scale, config.balance_loss, config.sequence_balance_loss, config.z_loss
    normalize, by_sequence = (
        config.normalize and not config.straight_through,
        config.sequence_balance_loss > 0,
    )
    constants = experts, config.top_k, config.slots, config.sigmoid, normalize, by_sequence, height, width
    launch(_gradient_kernel, logits.device, cdiv(tokens, height), (*tensors, *sizes, *factors), constants)
    return d_logits

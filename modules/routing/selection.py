"""Ways to choose experts beyond plain top-k. None has a gradient, and none waits for the device.

Scores are `[T, E]`, and ids `[T, K]`. `real [T, 1]` marks the tokens that are not padding, and `tokens` is
their number.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_kernels import radix_sort
from moe_kernels.backends import requested_backend
from moe_kernels.modules.routing.slots import NO_EXPERT, fill_padding, slots_per_expert
from moe_kernels.ops.permutation import plan_op
from moe_kernels.ops.routing.top_k import top_k

SINKHORN_ROUNDS = 20  # a fixed number, because a test for convergence would wait for the device


def _finite(scores: Tensor) -> Tensor:
    """The same order, with NaN last, and -inf left free to mean "ruled out"."""
    return scores.nan_to_num(torch.finfo(scores.dtype).min)


def limit_to_groups(scores: Tensor, num_groups: int, top_groups: int, group_top_k: int) -> Tensor:
    """-inf outside each token's best groups. A group counts as the sum of its `group_top_k` best scores."""
    grouped = _finite(scores).unflatten(1, (num_groups, scores.shape[1] // num_groups))
    best = grouped.gather(2, top_k(grouped, min(group_top_k, grouped.shape[2]))).sum(2)
    chosen = slots_per_expert(top_k(best, top_groups), num_groups) > 0
    return grouped.masked_fill(~chosen[:, :, None], -torch.inf).flatten(1)


def sinkhorn(logits: Tensor, real: Tensor | None) -> Tensor:
    """`exp(logits)`, scaled so that each token's row sums to 1 and all experts' columns sum to the same."""
    logs = logits.nan_to_num(-1e30).clamp(-1e30, 1e30).log_softmax(1)
    for _ in range(SINKHORN_ROUNDS):
        logs = (logs - fill_padding(logs, real, -torch.inf).logsumexp(0)).log_softmax(1)
    return logs.exp()


def share(tokens: Tensor, slots: float, num_experts: int) -> Tensor:
    """One expert's even part of `tokens * slots`, rounded up, and at most all the tokens."""
    slots = min(slots, num_experts)  # a huge factor, meant as "no limit", would overflow
    millionths = round(slots * 10**6)  # whole numbers, so that a factor of 1.1 gives 11 of 10 and not 12
    return -(-tokens * millionths // (num_experts * 10**6))


def even_bias(scores: Tensor, bias: Tensor, k: int, real: Tensor | None, tokens: Tensor) -> Tensor:
    """Quantile balancing: for each expert, the bias at which just its share of the tokens would choose it.

    A token chooses an expert whose biased score beats the token's (k + 1)-th, which is taken to stay put.
    """
    biased = scores + bias
    margins = scores - biased.gather(1, top_k(biased, k + 1)[:, k:])
    margins = fill_padding(_finite(margins), real, -torch.inf)
    margins = F.pad(margins, (0, 0, 0, 1), value=-torch.inf)  # a row to read even when there are no tokens
    ranked = radix_sort(margins.T, descending=True)[0]
    first_out = ranked.index_select(1, (tokens * k // scores.shape[1])[None])[:, 0]
    return torch.where(first_out.abs() < torch.finfo(scores.dtype).max, -first_out, bias).float()


def choose_tokens(scores: Tensor, quota: Tensor, slots: int, real: Tensor | None) -> Tensor:
    """`[T, slots]` ids, where each expert takes its `quota` best tokens.

    A token that more than `slots` experts take keeps those that it scores highest.
    """
    scores = fill_padding(_finite(scores), real, -torch.inf)
    order = radix_sort(scores.T, descending=True)[1]
    within = torch.arange(scores.shape[0], device=scores.device) < quota
    taken = torch.empty_like(order, dtype=torch.bool).scatter_(1, order, within.expand(order.shape)).T
    return _best_taken(scores, taken, slots)


def round_to_tiles(
    scores: Tensor, ids: Tensor, tile: int, slots: int, real: Tensor | None, tokens: Tensor
) -> Tensor:
    """SonicMoE's token rounding: bring each expert's rows to the nearest multiple of `tile`.

    An expert sheds its weakest tokens, or takes the best of those that did not choose it.
    """
    chosen, scores = slots_per_expert(ids, scores.shape[1]) > 0, _finite(scores)
    counts = chosen.sum(0)
    quota = (counts + tile // 2) // tile * tile
    change = torch.where(quota > tokens, quota - tile, quota) - counts
    # Fewer than `tile` tokens change sides, so a short list of candidates spares sorting them all.
    urgency = torch.where(chosen, -scores, scores).masked_fill(chosen == (change > 0), -torch.inf)
    urgency = F.pad(fill_padding(urgency, real, -torch.inf).T, (0, tile), value=-torch.inf).contiguous()
    moves = torch.arange(tile, device=ids.device) < change.abs()[:, None]
    moved = torch.zeros_like(urgency, dtype=torch.bool).scatter_(1, urgency.topk(tile).indices, moves)
    return _best_taken(scores, chosen ^ moved[:, :-tile].T, slots)


def _best_taken(scores: Tensor, taken: Tensor, slots: int) -> Tensor:
    """`[T, slots]` ids: each token's best experts among those that have `taken [T, E]` it."""
    scores = torch.where(taken, scores, -torch.inf)
    ids = top_k(scores, slots)
    return ids.masked_fill(scores.gather(1, ids) == -torch.inf, NO_EXPERT)


def drop_overflow(ids: Tensor, num_experts: int, capacity: Tensor, priority: Tensor | None) -> Tensor:
    """Leave each expert `capacity` slots: those of the highest `priority [T, K]`, or else the earliest."""
    queue = ids.flatten()
    if priority is not None:
        order = radix_sort(_finite(priority).flatten(), descending=True)[1]
        queue = queue[order]
    _, _, rows, ends = plan_op(queue[:, None], num_experts, requested_backend())
    starts = torch.cat([ends.new_zeros(1), ends])[queue.clamp(0, num_experts)]
    queue = queue.masked_fill(rows[:, 0] - starts >= capacity, NO_EXPERT)
    if priority is not None:
        queue = torch.empty_like(queue).scatter_(0, order, queue)
    return queue.view(ids.shape)

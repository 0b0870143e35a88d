"""Which rows a rank sends where. A token goes to a rank once, however many of its experts live there.

The pairs of a chunk and a rank stand as the "experts" of a plan, so the rows leave by its gather and are
summed by its combine, in the order of the ranks.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed._functional_collectives import all_reduce

from moe_kernels.backends import get_backend, requested_backend
from moe_kernels.backends.protocol import Plan
from moe_kernels.ops.library import observed
from moe_kernels.ops.permutation import plan_op


class Route(NamedTuple):
    """The rows that leave this rank, chunk by chunk, and within a chunk rank by rank."""

    tokens: Tensor  # [R]  row -> token, or -1 for padding
    inverse: Tensor  # [T, K]  a token's rows, and -1 in its other places
    sent: list[list[int]]  # [chunk][rank] rows
    received: list[list[int]]  # [chunk][rank] rows
    slots: list[int | None]  # [chunk] of the slots received, those with an expert here; None if unknown
    trains: bool  # whether gradients go back to the tokens and their routing weights


def owners(expert_ids: Tensor, experts: int, ranks: int) -> Tensor:
    """The ranks that hold each token's experts, `[T, K]` in ascending order, with -1 for "no expert"."""
    found = (expert_ids >= 0) & (expert_ids < experts)
    return torch.where(found, expert_ids // (experts // ranks), -1).int().sort(dim=1).values


def without_repeats(targets: Tensor) -> Tensor:
    """-1 in place of a value that equals the one before it in its row."""
    return targets.masked_fill(targets == F.pad(targets, (1, 0), value=-1)[:, :-1], -1)


def exact_route(targets: Tensor, chunks: int, trains: bool, group: dist.ProcessGroup) -> Route:
    """No more rows than needed, at the price of one wait for the device. A chunk is a run of tokens.

    Args:
        targets: from `owners`.
        trains: whether this rank's inputs need gradients. If any rank's do, all take part in backward.
    """
    ranks, count = group.size(), len(targets)
    if chunks > 1:
        chunk = torch.arange(count, dtype=torch.int32, device=targets.device) // max(-(-count // chunks), 1)
        targets = torch.where(targets < 0, -1, targets + chunk[:, None] * ranks)
    plan = make_plan(without_repeats(targets), chunks * ranks)
    ends = torch.stack([plan.group_ends, make_plan(targets, chunks * ranks).group_ends])
    counts = F.pad(ends, (1, 0)).diff().view(2 * chunks, ranks).T
    outgoing = F.pad(counts, (0, 1), value=int(trains)).contiguous()  # for each rank: rows, slots, trains
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=group)
    mine, theirs = torch.stack([outgoing.T, incoming.T]).tolist()
    slots: list[int | None] = [sum(by_rank) for by_rank in theirs[chunks:-1]]
    return Route(plan.tokens, plan.inverse, mine[:chunks], theirs[:chunks], slots, any(theirs[-1]))


def padded_route(
    targets: Tensor, chunks: int, rows_per_peer: int, trains: int, group: dist.ProcessGroup
) -> Route:
    """The same number of rows for every rank, so that the host need not know the routing.

    A chunk is a share of each rank's rows, not of the tokens: then the bound need hold only for their sum.

    Args:
        trains: a bit for each input whose gradient goes back. The ranks must agree on it.
    """
    ranks, size = group.size(), -(-rows_per_peer // chunks)
    plan = make_plan(without_repeats(targets), ranks)
    starts = F.pad(plan.group_ends[:-1], (1, 0))
    counts = plan.group_ends - starts

    flags = counts.new_full((), trains)
    most = all_reduce(torch.stack([counts.max(), flags, -flags]), "max", group)  # so that all ranks stop
    torch._assert_async(most[0] <= rows_per_peer, "a rank has more than rows_per_peer tokens for one rank")
    torch._assert_async(
        most[1] == -most[2], "with rows_per_peer, the same inputs must need gradients on all ranks"
    )

    place = torch.arange(chunks * size, dtype=torch.int32, device=targets.device).view(chunks, 1, size)
    source = torch.where(place < counts[:, None], place + starts[:, None], -1)
    tokens = F.pad(plan.tokens, (0, 1), value=-1)[source.flatten()]
    place = plan.inverse - starts[targets]
    rows = (place // size * ranks + targets) * size + place % size
    splits = [[size] * ranks] * chunks
    return Route(tokens, torch.where(plan.inverse < 0, -1, rows), splits, splits, [None] * chunks, trains > 0)


def make_plan(targets: Tensor, count: int) -> Plan:
    """Through the op only if something watches, since it costs the host more."""
    if observed(targets):
        return Plan(*plan_op(targets, count, requested_backend()))
    return get_backend(requested_backend(), targets.device).plan(targets, count)

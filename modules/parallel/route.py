"""Which rows a rank sends where. A token goes to a rank once, however many of its experts live there.

The pairs of a chunk and a rank stand as the "experts" of a plan, so the rows leave by its gather and are
summed by its combine, in the order of the ranks.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from moe_kernels.backends import get_backend, requested_backend
from moe_kernels.backends.protocol import Plan
from moe_kernels.ops.library import observed
from moe_kernels.ops.permutation import plan_op

collectives = torch.ops._c10d_functional  # those that a compiler can trace


class Route(NamedTuple):
    """The rows that leave this rank, chunk by chunk, and within a chunk rank by rank."""

    tokens: Tensor  # [R]  row -> token, or -1 for padding
    inverse: Tensor  # [T, K]  a token's rows, and -1 in its other places
    sent: list[list[int]]  # [chunk][rank] rows
    received: list[list[int]]  # [chunk][rank] rows
    slots: list[int | None]  # [chunk] of the slots received, those with an expert here; None if unknown
    trains: bool  # whether gradients go back to the tokens and their routing weights


def owners(expert_ids: Tensor, experts: int, ranks: int) -> Tensor:
    """The ranks that hold each token's experts, `[T, K]` in ascending order, with -1 for "no expert".

    Args:
        expert_ids: from -1 to `experts`.
    """
    targets = expert_ids // (experts // ranks)
    return targets.masked_fill_(targets == ranks, -1).sort(dim=1).values


def without_repeats(targets: Tensor) -> Tensor:
    """-1 in place of a value that equals the one before it in its row."""
    return torch.cat([targets[:, :1], targets[:, 1:].where(targets.diff() != 0, -1)], dim=1)


def chunk_sizes(total: int, chunks: int) -> list[int]:
    """As 1 : 2 : 3 : ... : 2 : 1, since no work hides the first one's trip out or the last one's back."""
    shares = list(accumulate((min(i + 1, chunks - i) for i in range(chunks)), initial=0))
    return [total * end // shares[-1] - total * start // shares[-1] for start, end in pairwise(shares)]


def exact_route(targets: Tensor, chunks: int, trains: bool, group: dist.ProcessGroup) -> Route:
    """No more rows than needed, at the price of one wait for the device. A chunk is a run of tokens.

    Args:
        targets: from `owners`.
        trains: whether this rank's inputs need gradients. If any rank's do, all take part in backward.
    """
    ranks, count = group.size(), len(targets)
    if chunks > 1:
        parts = targets.split(chunk_sizes(count, chunks))
        targets = torch.cat([part + i * ranks for i, part in enumerate(parts)]).masked_fill_(targets < 0, -1)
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
    ranks, sizes = group.size(), chunk_sizes(rows_per_peer, chunks)
    plan = make_plan(without_repeats(targets), ranks)
    starts = F.pad(plan.group_ends[:-1], (1, 0))
    counts = plan.group_ends - starts

    flags = counts.new_full((), trains)
    mine = torch.stack([counts.max(), flags, -flags])
    most = collectives.wait_tensor(collectives.all_reduce(mine, "max", group.group_name))  # so all ranks stop
    torch._assert_async(most[0] <= rows_per_peer, "a rank has more than rows_per_peer tokens for one rank")
    torch._assert_async(
        most[1] == -most[2], "with rows_per_peer, the same inputs must need gradients on all ranks"
    )

    # Both tables are [ranks, rows_per_peer]. The rows leave by chunk, which is a run of their columns.
    numbers = torch.arange(ranks * rows_per_peer, dtype=torch.int32, device=targets.device)
    place = numbers[:rows_per_peer]
    tokens = F.pad(plan.tokens, (0, 1), value=-1)[
        torch.where(place < counts[:, None], place + starts[:, None], -1)
    ]
    rows = torch.cat(
        [part.view(ranks, len(part) // ranks) for part in numbers.split([ranks * size for size in sizes])],
        dim=1,
    )
    inverse = rows[targets, (plan.inverse - starts[targets]).clamp(0, rows_per_peer - 1)]
    splits = [[size] * ranks for size in sizes]
    return Route(
        torch.cat([part.flatten() for part in tokens.split(sizes, dim=1)]),
        inverse.masked_fill(plan.inverse < 0, -1),
        splits,
        splits,
        [None] * chunks,
        trains > 0,
    )


def make_plan(targets: Tensor, count: int) -> Plan:
    """Through the op only if something watches, since it costs the host more."""
    if observed(targets):
        return Plan(*plan_op(targets, count, requested_backend()))
    return get_backend(requested_backend(), targets.device).plan(targets, count)

"""Which rows a rank sends and receives: counted by the host, or padded to a bound."""

from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from moe_kernels.backends import get_backend, requested_backend
from moe_kernels.backends.transfers import Peers, Transfers, new_transfers
from moe_kernels.ops.library import light_op, observed

_OVERFLOW = 4  # the bit above those of the inputs that get gradients


class Route(NamedTuple):
    """The rows that leave this rank, chunk by chunk, and within a chunk rank by rank."""

    tokens: Tensor  # as in `Transfers`
    inverse: Tensor
    sent: list[list[int]]  # [chunk][rank] rows
    received: list[list[int]]  # [chunk][rank] rows
    slots: list[int | None]  # [chunk] of the slots received, those with an expert here; None if unknown
    trains: bool  # whether gradients go back to the tokens and their routing weights


def exact_route(expert_ids: Tensor, peers: Peers, trains: bool, group: dist.ProcessGroup) -> Route:
    """No more rows than needed, at the price of one wait for the device.

    Args:
        trains: whether this rank's inputs need gradients. If any rank's do, all take part in backward.
    """
    tokens, inverse, counts = plan_transfers(expert_ids, peers)
    outgoing = F.pad(counts, (0, 1), value=int(trains))
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=group)
    mine, theirs = torch.stack([outgoing, incoming]).tolist()
    rows, *slots, training = zip(*theirs, strict=True)
    sent, received = _by_chunk(peers, [line[0] for line in mine]), _by_chunk(peers, list(rows))
    return Route(tokens, inverse, sent, received, [sum(by_rank) for by_rank in slots], any(training))


def padded_route(expert_ids: Tensor, peers: Peers, needs: list[bool], group: dist.ProcessGroup) -> Route:
    """The same number of rows for every rank, so that the host need not know the routing.

    Args:
        needs: whether the tokens, and their routing weights, get gradients. The ranks must agree.
    """
    tokens, inverse, counts = plan_transfers(expert_ids, peers)
    flags = int(needs[0]) + 2 * int(needs[1])
    mine = (counts[:, 0].max() > peers.bound) * _OVERFLOW + flags
    dist.all_reduce(extremes := torch.stack([mine, -mine]), dist.ReduceOp.MAX, group)  # so all ranks stop
    most, negated_least = extremes.unbind()
    torch._assert_async(most < _OVERFLOW, "a rank has more than rows_per_peer tokens for one rank")
    torch._assert_async(
        most == -negated_least, "with rows_per_peer, the same inputs must need gradients on all ranks"
    )
    splits = [[size] * peers.ranks for size in peers.sizes(peers.bound)]
    return Route(tokens, inverse, splits, splits, [None] * peers.chunks, flags > 0)


def plan_transfers(expert_ids: Tensor, peers: Peers) -> Transfers:
    """`Backend.plan_transfers`, through the op only if something watches, since that costs the host more."""
    plan = _plan_op if observed(expert_ids) else _plan
    return Transfers(*plan(expert_ids, list(peers), requested_backend()))


def _by_chunk(peers: Peers, rows: list[int]) -> list[list[int]]:
    return [list(by_rank) for by_rank in zip(*map(peers.sizes, rows), strict=True)]


def _plan(expert_ids: Tensor, peers: list[int], backend: str) -> tuple[Tensor, Tensor, Tensor]:
    return get_backend(backend, expert_ids.device).plan_transfers(expert_ids, Peers(*peers))[:]


_plan_op = light_op("plan_transfers")(_plan)
torch.library.register_fake(_plan_op, lambda ids, peers, backend: new_transfers(ids, Peers(*peers))[:])

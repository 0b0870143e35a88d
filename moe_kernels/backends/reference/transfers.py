"""`Backend.plan_transfers` on tables `[T, ranks]`. A scatter's last place takes what belongs nowhere."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_kernels.backends.transfers import Peers, Transfers, new_transfers


def plan_transfers(expert_ids: Tensor, peers: Peers) -> Transfers:
    """See `Backend.plan_transfers`."""
    tokens, inverse, counts = new_transfers(expert_ids, peers)
    (count, width), ids = inverse.shape, expert_ids.long()
    owners = torch.where(
        (ids >= 0) & (ids < peers.experts), ids // (peers.experts // peers.ranks), peers.ranks
    )
    slots = ids.new_zeros(count, peers.ranks + 1).scatter_add_(1, owners, torch.ones_like(ids))[:, :-1]
    wanted = slots > 0
    places, needed = wanted.cumsum(0) - 1, wanted.sum(0)
    totals = torch.full_like(needed, peers.bound) if peers.bound else needed
    counts[:, 0] = needed

    rows, after = torch.full_like(places, -1), peers.cut(totals, 0)
    for chunk in range(peers.chunks):
        before, after = after, peers.cut(totals, chunk + 1)
        starts = before.sum() + (after - before).cumsum(0) - (after - before)
        inside = wanted & (places >= before) & (places < after)
        rows = torch.where(inside, starts + places - before, rows)
        counts[:, 1 + chunk] = (slots * inside).sum(0)

    numbers = torch.arange(count, dtype=torch.int32, device=ids.device).repeat_interleave(peers.ranks)
    tokens.copy_(F.pad(tokens, (0, 1)).scatter_(0, rows.flatten() % (len(tokens) + 1), numbers)[:-1])
    columns = torch.where(wanted, wanted.cumsum(1) - 1, width)
    inverse.copy_(rows.new_full((count, width + 1), -1).scatter_(1, columns, rows)[:, :-1])
    return Transfers(tokens, inverse, counts)

"""Each back end's plan of the rows that travel, against a loop."""

import pytest
import torch

from moe_kernels.backends import get_backend
from moe_kernels.backends.transfers import Peers


def by_loop(ids, peers):
    owners = [[i // (peers.experts // peers.ranks) for i in row if 0 <= i < peers.experts] for row in ids]
    queues = [[t for t, row in enumerate(owners) if rank in row] for rank in range(peers.ranks)]
    tokens, rows, counts = [], [{} for _ in ids], [[len(queue)] for queue in queues]
    for chunk in range(peers.chunks):
        for rank, queue in enumerate(queues):
            padded = (queue + [-1] * peers.bound)[: peers.bound or None]
            part = padded[peers.cut(len(padded), chunk) : peers.cut(len(padded), chunk + 1)]
            counts[rank].append(sum(owners[t].count(rank) for t in part if t >= 0))
            for token in part:
                if token >= 0:
                    rows[token][rank] = len(tokens)
                tokens.append(token)
    return tokens, [[row.get(rank, -1) for rank in sorted(set(o))] for row, o in zip(rows, owners)], counts  # noqa: B905


@pytest.mark.parametrize(
    ("count", "top_k", "peers"),
    [
        (300, 3, Peers(8, 1, 1, 0)),
        (300, 3, Peers(24, 6, 4, 0)),
        (300, 3, Peers(8, 2, 3, 290)),
        (300, 3, Peers(8, 4, 2, 50)),  # past the bound
        (40, 5, Peers(128, 64, 5, 0)),
        (0, 3, Peers(8, 2, 2, 3)),
    ],
)
def test_the_plan_equals_a_loop(backend, count, top_k, peers, device):
    torch.manual_seed(0)
    ids = torch.randint(-2, peers.experts + 2, (top_k, count), device=device).T
    ids[::7, 0] += 2**32  # no expert, though it is one in 32 bits
    got = get_backend(backend, ids.device).plan_transfers(ids, peers)
    tokens, inverse, counts = by_loop(ids.tolist(), peers)
    width = min(top_k, peers.ranks)
    assert got.tokens.tolist() == tokens + [-1] * (0 if peers.bound else count * width - len(tokens))
    assert got.inverse.tolist() == [rows + [-1] * (width - len(rows)) for rows in inverse]
    assert got.counts.tolist() == counts


def test_the_outer_chunks_are_the_smaller():
    sizes = [Peers(8, 2, chunks, 0).sizes(60) for chunks in (1, 2, 3, 4)]
    assert sizes == [[60], [30, 30], [15, 30, 15], [10, 20, 20, 10]]

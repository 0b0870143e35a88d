"""Where expert parallelism's rows go. A token goes to a rank once, however many of its experts live there.

The rows for one rank are in the tokens' order, and are cut into chunks. They leave chunk by chunk, and within
a chunk rank by rank.
"""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

Count = TypeVar("Count", int, Tensor)


class Peers(NamedTuple):
    """The ranks, which hold equal runs of the experts, and how the rows for each are cut."""

    experts: int
    ranks: int
    chunks: int
    bound: int  # each rank gets this many rows, with padding; 0 for just those that it needs

    def cut(self, rows: Count, chunk: int) -> Count:
        """How many of a rank's `rows` lie before that chunk.

        The chunks are as 1 : 2 : ... : 2 : 1, since no work hides the first trip or the last.
        """
        if chunk in (0, self.chunks):
            return rows * (chunk > 0)
        return rows * (2 * chunk - 1) // (2 * self.chunks - 2)

    def sizes(self, rows: int) -> list[int]:
        """How many of them lie in each chunk."""
        return [self.cut(rows, chunk + 1) - self.cut(rows, chunk) for chunk in range(self.chunks)]


class Transfers(NamedTuple):
    """All int32 and contiguous. A token past the bound gets no row, and only `counts[:, 0]` shows it."""

    tokens: Tensor  # [R]  row -> token, or -1
    inverse: Tensor  # [T, min(K, ranks)]  a token's rows in the order of the ranks, and then -1
    counts: Tensor  # [ranks, 1 + chunks]  the tokens for each rank, and in each chunk their slots there


def new_transfers(expert_ids: Tensor, peers: Peers) -> Transfers:
    """For `expert_ids [T, K]`: no row has a token yet, the counts are 0, and `inverse` is unwritten."""
    count, top_k = expert_ids.shape
    inverse = expert_ids.new_empty((count, min(top_k, peers.ranks)), dtype=torch.int32)
    tokens = inverse.new_full((peers.ranks * peers.bound or inverse.numel(),), -1)
    return Transfers(tokens, inverse, inverse.new_zeros(peers.ranks, 1 + peers.chunks))

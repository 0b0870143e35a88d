"""`Backend.plan_transfers` in two kernels: one counts each tile's tokens by rank, and one gives them rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.transfers import Peers, Transfers, new_transfers
from moe_kernels.backends.triton.launch import cdiv, launch, power_of_two
from moe_kernels.backends.triton.views import Matrix, view

_TILE = 1024  # pairs of a token and a rank
_RUN_TIME = ["count", "experts", "ranks", "chunks", "bound", "width"]


def plan_transfers(expert_ids: Tensor, peers: Peers) -> Transfers:
    """See `Backend.plan_transfers`."""
    result, (count, top_k), device = new_transfers(expert_ids, peers), expert_ids.shape, expert_ids.device
    columns = max(power_of_two(peers.ranks), 8)
    tile = max(_TILE // columns, 2)
    tiles, constants = cdiv(count, tile), (top_k, tile, columns)
    table, ids = result.counts.new_empty(columns, tiles), view(expert_ids)
    launch(_count_kernel, device, tiles, (ids, table, count, peers.experts, peers.ranks), constants)
    arguments = ids, table.cumsum(1, dtype=torch.int32), *result, count, result.inverse.shape[1], *peers
    launch(_place_kernel, device, tiles, arguments, constants)
    return result


@triton.jit
def _slots(
    ids: Matrix,
    count: tl.tensor,
    experts: tl.tensor,
    ranks: tl.tensor,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
    RANKS: tl.constexpr,
) -> tl.tensor:
    """`[TILE, RANKS]`: how many of each token's experts each rank holds."""
    token = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    pointers = ids.pointer + token.to(tl.int64) * ids.row_stride
    slots = tl.zeros([TILE, RANKS], tl.int32)
    for _ in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 8)):
        expert = tl.load(pointers, token < count, -1)
        owner = tl.where((expert >= 0) & (expert < experts), expert.to(tl.int32) // (experts // ranks), -1)
        slots += (owner == tl.arange(0, RANKS)[None, :]).to(tl.int32)
        pointers += ids.column_stride
    return slots


@triton.jit(do_not_specialize=_RUN_TIME)
def _count_kernel(
    ids: Matrix,
    table: tl.tensor,
    count: tl.tensor,
    experts: tl.tensor,
    ranks: tl.tensor,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    wanted = _slots(ids, count, experts, ranks, TOP_K, TILE, RANKS) > 0
    tl.store(
        table + tl.arange(0, RANKS) * tl.num_programs(0) + tl.program_id(0), tl.sum(wanted.to(tl.int32), 0)
    )


@triton.jit(do_not_specialize=_RUN_TIME)
def _place_kernel(
    ids: Matrix,
    table: tl.tensor,
    tokens: tl.tensor,
    inverse: tl.tensor,
    counts: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    experts: tl.tensor,
    ranks: tl.tensor,
    chunks: tl.tensor,
    bound: tl.tensor,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """`table [RANKS, tiles]` holds the running totals of the first kernel's counts."""
    tile, tiles, rank = tl.program_id(0), tl.num_programs(0), tl.arange(0, RANKS)
    slots = _slots(ids, count, experts, ranks, TOP_K, TILE, RANKS)
    wanted = (slots > 0).to(tl.int32)
    places = tl.load(table + rank * tiles + tile - 1, tile > 0, 0)[None, :] + tl.cumsum(wanted, 0) - 1
    needed = tl.load(table + rank * tiles + tiles - 1)
    totals = tl.where((bound > 0) & (rank < ranks), bound, needed)
    counts += rank * (1 + chunks)
    tl.store(counts, needed, (rank < ranks) & (tile == 0))

    rows, before = tl.full([TILE, RANKS], -1, tl.int32), tl.zeros([RANKS], tl.int32)
    for chunk in range(chunks):
        share = totals.to(tl.int64) * (2 * chunk + 1) // tl.maximum(2 * chunks - 2, 1)
        after = tl.where(chunk == chunks - 1, totals, share.to(tl.int32))  # as `Peers.cut`
        starts = tl.sum(before, 0) + tl.cumsum(after - before, 0) - (after - before)
        inside = (wanted > 0) & (places >= before[None, :]) & (places < after[None, :])
        rows = tl.where(inside, places + (starts - before)[None, :], rows)
        found = tl.sum(tl.where(inside, slots, 0), 0)
        tl.atomic_add(counts + 1 + chunk, found, found > 0, sem="relaxed")
        before = after

    token = (tile * TILE + tl.arange(0, TILE))[:, None]
    tl.store(tokens + rows, tl.broadcast_to(token, rows.shape), rows >= 0)
    # The ranks that a token needs come first, and the others fill its line with -1.
    ahead = tl.cumsum(wanted, 1)
    column = tl.where(wanted > 0, ahead - 1, tl.sum(wanted, 1)[:, None] + rank[None, :] - ahead)
    tl.store(inverse + token * width + column, rows, (token < count) & (column < width))

"""The routing plan: one radix pass whose digit is the expert id."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.protocol import Plan
from moe_kernels.backends.triton.launch import INTERPRETED, cdiv, compile_ahead, launch
from moe_kernels.backends.triton.replay import replayed
from moe_kernels.backends.triton.sort.bitonic import WARPS
from moe_kernels.backends.triton.sort.radix import MAX_BITS, MIN_BITS, count_tile, place_tile, scan_table

MAX_EXPERTS = 2**MAX_BITS - 1  # "no expert" takes the last bin
_LOG_TILE = 6 if INTERPRETED else 10
_RUN_TIME = ["ids", "slots", "top_k", "token_stride", "k_stride", "experts", "scanned"]


@triton.jit
def _load_experts(
    ids: tl.tensor,
    slots: tl.tensor,
    top_k: tl.tensor,
    token_stride: tl.int64,
    k_stride: tl.int64,
    experts: tl.tensor,
    LOG_TILE: tl.constexpr,
) -> tl.tensor:
    """This program's tile of ids, with `experts` for "no expert" and past the last slot."""
    slot = (tl.program_id(0) << LOG_TILE) + tl.arange(0, 1 << LOG_TILE)
    offsets = (slot // top_k).to(tl.int64) * token_stride + (slot % top_k).to(tl.int64) * k_stride
    found = tl.load(ids + offsets, slot < slots, -1)
    return tl.where((found >= 0) & (found < experts), found, experts).to(tl.int32)


@triton.jit(do_not_specialize=_RUN_TIME)
def plan_count_kernel(
    ids: tl.tensor,
    slots: tl.tensor,
    top_k: tl.tensor,
    token_stride: tl.int64,
    k_stride: tl.int64,
    experts: tl.tensor,
    table: tl.tensor,
    BINS: tl.constexpr,
    LOG_TILE: tl.constexpr,
) -> None:
    digits = _load_experts(ids, slots, top_k, token_stride, k_stride, experts, LOG_TILE)
    count_tile(digits, table, BINS)


@triton.jit(do_not_specialize=_RUN_TIME)
def plan_place_kernel(
    ids: tl.tensor,
    slots: tl.tensor,
    top_k: tl.tensor,
    token_stride: tl.int64,
    k_stride: tl.int64,
    experts: tl.tensor,
    table: tl.tensor,
    scanned: tl.tensor,
    order: tl.tensor,
    tokens: tl.tensor,
    inverse: tl.tensor,
    group_ends: tl.tensor,
    BINS: tl.constexpr,
    LOG_TILE: tl.constexpr,
) -> None:
    tile, tiles, bins = tl.program_id(0), tl.num_programs(0), tl.arange(0, BINS)
    digits = _load_experts(ids, slots, top_k, token_stride, k_stride, experts, LOG_TILE)
    expert, lane, row, ends = place_tile(digits, table, scanned, tiles, BINS, LOG_TILE)
    slot = (tile << LOG_TILE) + lane
    live = slot < slots
    tl.store(order + row, slot, live)
    tl.store(tokens + row, tl.where(expert < experts, slot // top_k, -1), live)
    tl.store(inverse + slot, tl.where(expert < experts, row, -1), live)
    tl.store(group_ends + bins, ends, (bins < experts) & (tile == 0))


_compiled: set[int] = set()  # numbers of experts


@replayed
def plan(expert_ids: Tensor, num_experts: int) -> Plan:
    """`Backend.plan` for up to `MAX_EXPERTS` experts."""
    if num_experts not in _compiled:
        _compiled.add(num_experts)
        compile_ahead(lambda: plan(expert_ids, num_experts))
    slots = expert_ids.numel()
    tiles, bins = cdiv(slots, 1 << _LOG_TILE), 1 << max(MIN_BITS, num_experts.bit_length())
    order = expert_ids.new_empty(slots, dtype=torch.int32)
    new = order.new_empty
    result = Plan(order, new(slots), new(*expert_ids.shape), new(num_experts))
    if slots == 0:
        result.group_ends.zero_()
        return result
    table, device, constants = new(bins * tiles), expert_ids.device, (bins, _LOG_TILE)
    arguments: tuple = expert_ids, slots, expert_ids.shape[1], *expert_ids.stride(), num_experts, table
    launch(plan_count_kernel, device, tiles, arguments, constants, num_warps=WARPS)
    arguments += (scan_table(table, 0, 1, tiles, bins), *result)
    launch(plan_place_kernel, device, tiles, arguments, constants, num_warps=WARPS)
    return result

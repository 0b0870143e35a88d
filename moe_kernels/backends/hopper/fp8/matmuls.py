"""The two FP8 matmuls, with the arguments of their portable twins."""

import torch
from torch import Tensor

from moe_kernels.backends.hopper.config import GemmConfig
from moe_kernels.backends.hopper.fallback import UnfitError, backed_by
from moe_kernels.backends.hopper.fp8.kernel import fp8_kernel
from moe_kernels.backends.hopper.matmuls import (
    BLOCK_K,
    BLOCK_M,
    BLOCK_N,
    CONSUMER_M,
    STORED,
    choose_schedule,
    gather_of,
    slice_k_schedule,
)
from moe_kernels.backends.hopper.tma import ragged, stacked
from moe_kernels.backends.multiprocessors import usable_multiprocessors
from moe_kernels.backends.protocol import ScaledProduct
from moe_kernels.backends.triton.fp8 import matmuls as portable
from moe_kernels.backends.triton.gemm.scheduler import most_row_tiles
from moe_kernels.backends.triton.launch import card, cdiv, launch, power_of_two


def _launch(out: Tensor, tiles: int, descriptors: tuple, arguments: tuple, config: GemmConfig) -> None:
    programs = min(tiles, usable_multiprocessors(card(out.device).processors))
    launch(
        fp8_kernel,
        out.device,
        programs,
        arguments,
        (config,),
        descriptors=descriptors,
        num_warps=4,
        maxnreg=168,
    )


@backed_by(portable.slice_m)
def slice_m(product: ScaledProduct, table: Tensor, out: Tensor) -> None:
    a, b, tokens, bias, low_a, low_b = product
    if not a.data.numel():
        raise UnfitError
    # Bytes travel in pairs, under the dtype of the low-rank term, which shares their stages.
    pair = torch.float16 if out.dtype == torch.float16 else torch.bfloat16
    rows, matrices, choices = a.data.view(pair), b.data.view(pair), STORED[out.dtype]
    groups, N, K = matrices.shape
    low_rank: tuple = None, None
    if low_a is not None and low_b is not None and low_a.shape[1]:
        if low_a.dtype != pair:
            raise UnfitError("the hopper kernels take adapters only in bfloat16 and float16")
        low_b, low_k = low_b.mT.contiguous(), min(max(power_of_two(low_a.shape[1]), 16), BLOCK_K)
        choices = choices | {"low_iters": cdiv(low_a.shape[1], low_k), "low_block_k": low_k}
        low_rank = ragged(low_a, BLOCK_M, low_k), stacked(low_b, BLOCK_N, low_k)
    boxes, gathered = (
        (ragged(rows, BLOCK_M, BLOCK_K), None) if tokens is None else (None, gather_of(rows, tokens))
    )
    _launch(
        out,
        most_row_tiles(table) * cdiv(N, BLOCK_N),
        (boxes, stacked(matrices, BLOCK_N, BLOCK_K), *low_rank, ragged(out, CONSUMER_M, choices["held_n"])),
        (gathered, table, choose_schedule(K, False), groups, 0, N, K, None, a.scales, b.scales, bias),
        GemmConfig(tokens is not None, b_transposed=True, **choices),
    )


@backed_by(portable.slice_k)
def slice_k(a: Tensor, b: Tensor, scales: Tensor, table: Tensor, out: Tensor, add: Tensor | None) -> None:
    if out.dtype not in STORED or not out.numel():
        raise UnfitError
    (groups, M, N), stored = out.shape, STORED[out.dtype]
    tiles, mean_k = cdiv(M, BLOCK_M) * cdiv(N, BLOCK_N), (a.shape[0] // groups - 1) * BLOCK_K
    schedule = slice_k_schedule(mean_k, tiles, out.device, add)
    left = stacked(a.view(torch.bfloat16), BLOCK_M, BLOCK_K)
    right = stacked(b.view(torch.bfloat16), BLOCK_N, BLOCK_K)
    _launch(
        out,
        groups * tiles,
        (left, right, None, None, stacked(out, CONSUMER_M, stored["held_n"])),
        (None, table, schedule, groups, M, N, 0, add, None, scales, None),
        GemmConfig(False, a_transposed=True, **stored),
    )

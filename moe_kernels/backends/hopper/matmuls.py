"""The four matmuls of the `Backend` protocol on the Gluon kernel, with the arguments of their portable twins.

Each describes its operands for TMA and picks an epilogue, or raises `UnfitError`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_kernels.backends.activation import Activation
from moe_kernels.backends.hopper import config, epilogues, producers
from moe_kernels.backends.hopper.config import GemmConfig, Schedule
from moe_kernels.backends.hopper.epilogues import EpilogueArguments
from moe_kernels.backends.hopper.fallback import UnfitError, backed_by
from moe_kernels.backends.hopper.gather import Gathered
from moe_kernels.backends.hopper.kernel import matmul_kernel
from moe_kernels.backends.hopper.tma import ragged, require_aligned, stacked
from moe_kernels.backends.multiprocessors import usable_multiprocessors
from moe_kernels.backends.protocol import Destination, Product
from moe_kernels.backends.triton.gemm import matmuls as portable
from moe_kernels.backends.triton.gemm.scheduler import most_row_tiles
from moe_kernels.backends.triton.gemm.tiles import NARROW
from moe_kernels.backends.triton.launch import Descriptor, card, cdiv, launch, power_of_two

BLOCK_M, BLOCK_N, BLOCK_K = config.BLOCK_M.value, config.BLOCK_N.value, config.BLOCK_K.value
CONSUMER_M, ACT_N = config.CONSUMER_M.value, epilogues.ACT_N.value

# The result's dtype -> how its tile is held. Only half of a float32 tile fits the registers.
STORED: dict[torch.dtype, dict[str, Any]] = {
    torch.bfloat16: {"held_n": 64, "subtiles": 4},
    torch.float16: {"held_n": 64, "subtiles": 4},
    torch.float32: {"held_n": 32, "subtiles": 8, "eager_subtiles": 4},
}


class _Epilogue(NamedTuple):
    """Two functions from `epilogues`, and what they work on."""

    begin: Any
    subtile: Any
    arguments: EpilogueArguments
    out: Descriptor
    act: Descriptor | None = None
    pre: Descriptor | None = None


def _require(a: Tensor, b: Any, out: Tensor, narrow: bool = False) -> None:
    if a.dtype == torch.float32:
        raise UnfitError("the hopper kernels take only bfloat16 and float16")
    if narrow or out.dtype not in STORED or 1 in b.shape[1:] or not (a.numel() and b.numel() and out.numel()):
        raise UnfitError


def gather_of(a: Tensor, tokens: Tensor) -> Gathered:
    """`a[tokens]` as the producer reads it."""
    (rows, width), strides = a.shape, a.stride()
    require_aligned(a.data_ptr(), width, strides, 2)
    if not 0 < rows * strides[0] < 2**34:
        raise UnfitError("the hopper kernels gather only from distinct rows within 32 GiB")
    return Gathered(a, tokens, strides[0] // 8, width // 8)


def choose_schedule(K: int, late: bool) -> int:
    """Short tiles cannot hide the wait for the tile counter."""
    return int(Schedule.STATIC if K <= 4 * BLOCK_K else Schedule.LATE if late else Schedule.EARLY)


def slice_k_schedule(mean_k: int, tiles: int, device: torch.device, add: Tensor | None) -> int:
    """For that many tiles in each group. With `add`, tiles are skipped, and those never draw."""
    late = mean_k >= 1024 and tiles >= 2 * card(device).processors
    return choose_schedule(mean_k, late) if add is None else int(Schedule.STATIC)


def _launch(
    device: torch.device, tiles: int, operands: tuple, problem: tuple, epilogue: _Epilogue, config: GemmConfig
) -> None:
    """`operands` are the kernel's arguments from `a` to `low_b`, and `problem` from `gathered` to `add`."""
    producer = producers.slice_k if config.a_transposed else producers.slice_m
    launch(
        matmul_kernel,
        device,
        min(tiles, usable_multiprocessors(card(device).processors)),
        (*problem, epilogue.arguments),
        (producer, epilogue.begin, epilogue.subtile, config),
        descriptors=(*operands, epilogue.out, epilogue.act, epilogue.pre),
        num_warps=4,
        maxnreg=168,
    )


def _launch_slice_m(
    product: Product, table: Tensor, epilogue: _Epilogue, late: bool = False, **choices: Any
) -> None:
    a, b, tokens, _, low_a, low_b = product
    assert isinstance(b, Tensor)
    (groups, K, N), transposed = b.shape, b.stride(2) != 1
    box_n = BLOCK_N // 2 if choices.get("paired") else BLOCK_N
    rows, gathered = (ragged(a, BLOCK_M, BLOCK_K), None) if tokens is None else (None, gather_of(a, tokens))
    low_rank: tuple = None, None
    if low_a is not None and low_b is not None and low_a.shape[1]:
        if low_b.stride(1 if transposed else 2) != 1:  # the main loop takes it in the layout of `b`
            low_b = low_b.mT.contiguous().mT if transposed else low_b.contiguous()
        low_k = min(max(power_of_two(low_a.shape[1]), 16), BLOCK_K)
        choices.update(low_iters=cdiv(low_a.shape[1], low_k), low_block_k=low_k)
        low_rank = ragged(low_a, BLOCK_M, low_k), stacked(low_b, low_k, box_n, transposed)
    _launch(
        a.device,
        most_row_tiles(table) * cdiv(N, BLOCK_N),
        (rows, stacked(b, BLOCK_K, box_n, transposed), *low_rank),
        (gathered, table, choose_schedule(K, late), groups, 0, N, K, None),
        epilogue,
        GemmConfig(tokens is not None, b_transposed=transposed, **choices),
    )


def _pre_box_n(activation: Activation, act: Tensor) -> int:
    """The width of a box of pre-activations."""
    if activation.paired and act.shape[1] % ACT_N:
        raise UnfitError(f"the hopper kernels need an expert width that is a multiple of {ACT_N}")
    return 2 * ACT_N if activation.interleaved else ACT_N


@backed_by(portable.slice_m)
def slice_m(product: Product, table: Tensor, out: Tensor) -> None:
    _require(product.a, product.b, out, narrow=out.shape[1] <= NARROW)
    stored = STORED[out.dtype]
    boxes = ragged(out, CONSUMER_M, stored["held_n"])
    epilogue = _Epilogue(epilogues.begin_affine, epilogues.store, EpilogueArguments(product.bias), boxes)
    _launch_slice_m(product, table, epilogue, **stored)


@backed_by(portable.up)
def up(product: Product, table: Tensor, activation: Activation, act: Tensor, pre: Tensor | None) -> None:
    _require(product.a, product.b, act)
    box_n = _pre_box_n(activation, act)
    boxes = ragged(act if pre is None else pre, CONSUMER_M, box_n), ragged(act, CONSUMER_M, ACT_N)
    _launch_slice_m(
        product,
        table,
        _Epilogue(epilogues.begin_affine, epilogues.up, EpilogueArguments(product.bias), *boxes),
        held_n=box_n,
        subtiles=BLOCK_N // (ACT_N * activation.parts),
        paired=activation.paired,
        activation=activation,
        keep_pre=pre is not None,
    )


@backed_by(portable.d_act)
def d_act(
    product: Product,
    table: Tensor,
    activation: Activation,
    weighted_act: Tensor,
    d_pre: Tensor,
    pre: Tensor,
    row_weights: Tensor,
) -> Tensor:
    _require(product.a, product.b, weighted_act)
    rows, N = weighted_act.shape
    partial_sums = pre.new_empty(rows, cdiv(N, BLOCK_N), dtype=torch.float32)
    box_n = _pre_box_n(activation, weighted_act)
    epilogue = _Epilogue(
        epilogues.begin_d_act,
        epilogues.d_act,
        EpilogueArguments(row_weights=row_weights, partial_sums=partial_sums),
        out=ragged(d_pre, CONSUMER_M, box_n),
        act=ragged(weighted_act, CONSUMER_M, ACT_N),
        pre=ragged(pre, CONSUMER_M, box_n),
    )
    choices: dict = {"held_n": ACT_N // 2, "subtiles": BLOCK_N // ACT_N, "subtile_steps": 3}
    late = product.a.shape[1] >= 4096
    _launch_slice_m(product, table, epilogue, late, activation=activation, **choices)
    return partial_sums


@backed_by(portable.slice_k)
def slice_k(a: Tensor, b: Tensor, table: Tensor, to: Destination, tokens: Tensor | None) -> None:
    (groups, M, N), transposed, device = to.out.shape, to.out.stride(2) != 1, a.device
    _require(a, b, to.out, narrow=min(M, N) <= NARROW)
    rows, gathered = (ragged(a, BLOCK_K, BLOCK_M), None) if tokens is None else (None, gather_of(a, tokens))
    tiles, mean_k = cdiv(M, BLOCK_M) * cdiv(N, BLOCK_N), b.shape[0] // groups
    schedule = slice_k_schedule(mean_k, tiles, device, to.add)
    stored = STORED[to.out.dtype]
    arguments = EpilogueArguments(factor=None if to.factor == 1 else float(to.factor))
    boxes = stacked(to.out, CONSUMER_M, stored["held_n"], transposed)
    _launch(
        device,
        groups * tiles,
        (rows, ragged(b, BLOCK_K, BLOCK_N), None, None),
        (gathered, table, schedule, groups, M, N, 0, to.add),
        _Epilogue(epilogues.begin_affine, epilogues.store, arguments, boxes),
        GemmConfig(tokens is not None, a_transposed=True, out_transposed=transposed, **stored),
    )

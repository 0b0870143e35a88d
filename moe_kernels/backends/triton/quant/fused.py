"""The slice-M matmul that decodes its second operand in the main loop, and so reads a quarter of the bytes.

It computes each tile transposed, because the tensor cores take only their left operand from registers, where
the decoded weights are. It shares the dense kernels' scheduler and epilogues.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from moe_kernels.backends.activation import Activation
from moe_kernels.backends.protocol import Product
from moe_kernels.backends.triton.gemm import epilogues
from moe_kernels.backends.triton.gemm.epilogues import EpilogueTensors, Tile
from moe_kernels.backends.triton.gemm.scheduler import BLOCK_M, group_rows, most_row_tiles, slice_m_tile
from moe_kernels.backends.triton.gemm.slice_m import Terms, add_terms, terms_of, tile_columns
from moe_kernels.backends.triton.gemm.tiles import operand
from moe_kernels.backends.triton.launch import card, cdiv, launch
from moe_kernels.backends.triton.numerics import INTERPRETED, multiply_add
from moe_kernels.backends.triton.quant.decoders import (
    Packed,
    as_argument,
    decode_tile,
    decoder_of,
    load_scales,
    matrix_of,
)
from moe_kernels.backends.triton.views import Matrix, Stack, addresses
from moe_kernels.quant.encoded import Encoded

BLOCK_N, BLOCK_K = tl.constexpr(128), tl.constexpr(64)
TAIL = tl.constexpr(32)  # so many last rows of a group join the tile above: their own would decode it again


class FusedConfig(NamedTuple):
    """What the kernel is compiled for."""

    transposed: bool  # K runs along each stored row, as in the forward pass
    even_k: bool  # BLOCK_K divides K
    paired: bool
    rank: int


class Work(NamedTuple):
    """A program's share of the product."""

    group: tl.tensor
    real: tl.tensor  # false for the rows past the last group, which come out as zeros
    first_row: tl.tensor
    end: tl.tensor
    n: tl.tensor
    N: tl.tensor


def launch_fused(
    product: Product, table: Tensor, epilogue: Any, activation: Activation | None, *outputs: Tensor | None
) -> None:
    """As the portable `launch_slice_m`, for a packed `b`. `outputs` are the `EpilogueTensors`."""
    stack, tensors = product.b, EpilogueTensors(*outputs)
    assert isinstance(stack, Encoded)
    if product.rows == 0:
        return
    paired = epilogue is epilogues.up and activation is not None and activation.paired
    a, (groups, K, N), (terms, rank) = product.a, stack.shape, terms_of(product)
    config = FusedConfig(stack.transposed, K % BLOCK_K.value == 0, paired, rank)
    sizes = groups, N // 2 if paired else N
    launch(
        _fused_kernel,
        a.device,
        most_row_tiles(table) * cdiv(N, BLOCK_N.value),
        (operand(a), as_argument(stack), *terms, product.tokens, table, tensors, *sizes),
        (epilogue, activation, decoder_of(stack), config),
        num_stages=3,
        **_warps(a.device, epilogue),
    )


def _warps(device: torch.device, epilogue: Any) -> dict[str, Any]:
    """On Hopper two programs share a multiprocessor, so that one decodes while the other multiplies."""
    if card(device).capability // 10 != 9:  # the rows need registers too
        return {"num_warps": 8}
    return {"num_warps": 8, "maxnreg": 128} if epilogue is epilogues.d_act else {"num_warps": 4}


@triton.jit(do_not_specialize=["groups"], do_not_specialize_on_alignment=["tokens"])
def _fused_kernel(
    a: Matrix,
    b: Packed,
    bias: tl.tensor,
    low_a: Matrix,
    low_b: Stack,
    tokens: tl.tensor,
    table: tl.tensor,
    tensors: EpilogueTensors,
    groups: tl.tensor,
    N: tl.tensor,
    EPILOGUE: tl.constexpr,
    ACT: tl.constexpr,
    DECODER: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    if CONFIG.paired:  # comes halved, so that the compiler knows what divides a half
        N *= 2
    column_tiles = tl.cdiv(N, BLOCK_N)
    if tl.program_id(0) >= tl.load(table) * column_tiles:
        return
    group, first_row, end, n = slice_m_tile(table, tl.program_id(0), column_tiles)
    start, left = group_rows(table, group)[0], end - first_row
    work = Work(group, group < groups, first_row, end, n, tl.cast(N, tl.int32))
    terms = Terms(bias, low_a, low_b)
    if (left > BLOCK_M) & (left <= BLOCK_M + TAIL):
        _multiply(a, b, terms, tokens, tensors, work, EPILOGUE, ACT, DECODER, CONFIG, 2)
    elif (left > TAIL) | (first_row == start):  # otherwise these rows are the tail of a tile
        _multiply(a, b, terms, tokens, tensors, work, EPILOGUE, ACT, DECODER, CONFIG, 1)


@triton.jit
def _multiply(
    a: Matrix,
    b: Packed,
    terms: Terms,
    tokens: tl.tensor,
    tensors: EpilogueTensors,
    work: Work,
    EPILOGUE: tl.constexpr,
    ACT: tl.constexpr,
    DECODER: tl.constexpr,
    CONFIG: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """A tile, and with two `PARTS` the tail under it."""
    WIDTH: tl.constexpr = BLOCK_K if CONFIG.transposed else BLOCK_N  # of a tile as it is stored
    columns, inside = tile_columns(work.n, work.N, CONFIG.paired, BLOCK_N)
    inside &= work.real
    matrix, ks = matrix_of(b, work.group), tl.arange(0, BLOCK_K)
    K = b.columns if CONFIG.transposed else b.rows
    pointers, accs = (), ()  # type: tuple, tuple
    for i in tl.static_range(PARTS):
        # Rows past the end repeat the last one and are never stored, which spares the loop a mask.
        rows = tl.minimum(_rows(work, i), work.end - 1)
        pointers += (addresses(a, rows if tokens is None else tl.load(tokens + rows, work.real, 0), ks),)
        accs += (tl.zeros([BLOCK_N, rows.shape[0]], tl.float32),)

    scales = load_scales(matrix, _place(matrix, work, columns, inside, 0, CONFIG), WIDTH, DECODER)
    for k_iter in range(tl.maximum(tl.cdiv(K, BLOCK_K), 1)):  # a path round it serialises wgmma
        k = k_iter * BLOCK_K
        place = _place(matrix, work, columns, inside, k, CONFIG)
        y = decode_tile(matrix, scales, place, WIDTH, DECODER, a.pointer.dtype.element_ty)
        if not CONFIG.transposed:
            y = y.T
        following = _place(matrix, work, columns, inside, k + BLOCK_K, CONFIG)
        scales = load_scales(matrix, following, WIDTH, DECODER)
        sums = ()  # type: tuple
        for i in tl.static_range(PARTS):
            at = pointers[i] + tl.cast(k, tl.int64) * a.column_stride
            x = tl.load(at, work.real if CONFIG.even_k else work.real & (ks < K - k)[None, :], 0.0)
            sums += (multiply_add(y, x.T, accs[i], "ieee"),)
        accs = _finished(sums)

    for i in tl.static_range(PARTS - 1, -1, -1):  # the tail first, to free its registers
        rows = _rows(work, i)
        live = rows < work.end
        tile = Tile(rows, live & work.real, work.n, work.N)
        acc = add_terms(accs[i].T, terms, work.group, tile, columns, inside, CONFIG.rank, "ieee")
        EPILOGUE(acc, Tile(rows, live, work.n, work.N), tensors, ACT)


@triton.jit
def _finished(accs: tl.tuple) -> tl.tuple:
    """The same sums, read, so that the compiler waits for them.

    On Hopper, Triton lets a wgmma run into the next k-iteration, whose decoding reuses the registers that
    the wgmma is still reading its left operand from.
    """
    if not INTERPRETED and cuda_capability_geq(9, 0) and not cuda_capability_geq(10, 0):
        read = ()  # type: tuple
        for i in tl.static_range(len(accs)):
            read += (tl.inline_asm_elementwise("", "=f,0", [accs[i]], tl.float32, False, 1),)
        accs = read
    return accs


@triton.jit
def _rows(work: Work, PART: tl.constexpr) -> tl.tensor:
    """Of the tile, or of the tail."""
    return work.first_row + PART * BLOCK_M + tl.arange(0, TAIL if PART else BLOCK_M)


@triton.jit
def _place(
    matrix: Packed, work: Work, columns: tl.tensor, inside: tl.tensor, k: tl.tensor, CONFIG: tl.constexpr
) -> tl.tuple:
    """The rows of the stored matrix that a k-iteration reads, which of them exist, and its first column."""
    if CONFIG.transposed:
        place = columns, inside, k
    else:
        rows = k + tl.arange(0, BLOCK_K)
        place = rows, (rows < matrix.rows) & work.real, work.n * BLOCK_N
    return place

"""The slice-M matmul that decodes its second operand in the main loop. It reads a quarter of the bytes."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.activation import Activation
from moe_kernels.backends.protocol import Product
from moe_kernels.backends.triton.gemm.epilogues import EpilogueTensors, Tile
from moe_kernels.backends.triton.gemm.scheduler import BLOCK_M, group_rows, most_row_tiles, slice_m_tile
from moe_kernels.backends.triton.gemm.slice_m import Terms, add_terms, terms_of, tile_columns
from moe_kernels.backends.triton.gemm.tiles import operand
from moe_kernels.backends.triton.launch import cdiv, launch
from moe_kernels.backends.triton.numerics import multiply_add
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

BLOCK_N, BLOCK_K, WARPS, STAGES, MAXNREG, MODE = 128, 64, 4, 3, None, 1


class Form(NamedTuple):
    """What the kernel is compiled for."""

    transposed: bool  # K runs along the stored rows, as in the forward pass
    rank: int
    paired: bool
    block_n: int
    block_k: int
    mode: int


def launch_fused(
    product: Product,
    stack: Encoded,
    table: Tensor,
    epilogue: Any,
    tensors: EpilogueTensors,
    activation: Activation | None = None,
    paired: bool = False,
) -> None:
    """As the portable `launch_slice_m`."""
    if product.rows == 0:
        return
    (groups, _, N), (terms, rank) = stack.shape, terms_of(product)
    launch(
        _fused_kernel,
        product.a.device,
        most_row_tiles(table) * cdiv(N, BLOCK_N),
        (
            operand(product.a),
            as_argument(stack),
            *terms,
            product.tokens,
            table,
            tensors,
            groups,
            N // 2 if paired else N,
        ),
        (
            epilogue,
            activation,
            decoder_of(stack),
            Form(stack.transposed, rank, paired, BLOCK_N, BLOCK_K, MODE),
        ),
        num_warps=WARPS,
        num_stages=STAGES,
        maxnreg=MAXNREG,
    )


class Work(NamedTuple):
    """A program's share of the product."""

    group: tl.tensor
    real: tl.tensor  # false for the rows past the last group, which load nothing and so come out as zeros
    first_row: tl.tensor
    end: tl.tensor
    n: tl.tensor
    N: tl.tensor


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
    FORM: tl.constexpr,
) -> None:
    terms = Terms(bias, low_a, low_b)
    if FORM.paired:  # comes halved, so that the compiler knows what divides a half
        N *= 2
    column_tiles = tl.cdiv(N, FORM.block_n)
    if tl.program_id(0) >= tl.load(table) * column_tiles:
        return
    group, first_row, end, n = slice_m_tile(table, tl.program_id(0), column_tiles)
    work, left = Work(group, group < groups, first_row, end, n, tl.cast(N, tl.int32)), end - first_row
    if FORM.mode == 0:
        _multiply(a, b, terms, tokens, tensors, work, EPILOGUE, ACT, DECODER, FORM, BLOCK_M, 1)
    elif FORM.mode == 1:
        if left <= 64:
            _multiply(a, b, terms, tokens, tensors, work, EPILOGUE, ACT, DECODER, FORM, 64, 1)
        else:
            _multiply(a, b, terms, tokens, tensors, work, EPILOGUE, ACT, DECODER, FORM, BLOCK_M, 1)
    else:
        if left <= 64:
            if first_row == group_rows(table, group)[0]:
                _multiply(a, b, terms, tokens, tensors, work, EPILOGUE, ACT, DECODER, FORM, 64, 1)
        elif (left > 128) & (left <= 192):
            _multiply(a, b, terms, tokens, tensors, work, EPILOGUE, ACT, DECODER, FORM, 64, 3)
        else:
            _multiply(a, b, terms, tokens, tensors, work, EPILOGUE, ACT, DECODER, FORM, BLOCK_M, 1)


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
    FORM: tl.constexpr,
    HEIGHT: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """`COUNT` tiles of `HEIGHT` rows, one under the other, which share each decoded tile of `b`."""
    STORED_COLUMNS: tl.constexpr = FORM.block_k if FORM.transposed else FORM.block_n
    columns, inside = tile_columns(work.n, work.N, FORM.paired, FORM.block_n)
    inside &= work.real
    matrix, K, ks = (
        matrix_of(b, work.group),
        b.columns if FORM.transposed else b.rows,
        tl.arange(0, FORM.block_k),
    )
    lives, pointers, accs = (), (), ()
    for i in tl.static_range(COUNT):
        rows = work.first_row + i * HEIGHT + tl.arange(0, HEIGHT)
        live = (rows < work.end) & work.real
        lives += (live,)
        pointers += (addresses(a, rows if tokens is None else tl.load(tokens + rows, live, 0), ks),)
        accs += (tl.zeros([HEIGHT, columns.shape[0]], tl.float32),)

    scales = load_scales(
        matrix, _stored_tile(matrix, work, columns, inside, 0, FORM), STORED_COLUMNS, DECODER
    )
    for k_iter in range(tl.maximum(tl.cdiv(K, FORM.block_k), 1)):  # a path round it serialises wgmma
        k = k_iter * FORM.block_k
        place = _stored_tile(matrix, work, columns, inside, k, FORM)
        y = decode_tile(matrix, scales, place, STORED_COLUMNS, DECODER, a.pointer.dtype.element_ty)
        ahead = _stored_tile(matrix, work, columns, inside, k + FORM.block_k, FORM)
        scales = load_scales(matrix, ahead, STORED_COLUMNS, DECODER)
        if FORM.transposed:
            y = y.T
        sums = ()
        for i in tl.static_range(COUNT):
            mask = lives[i][:, None] & (ks < K - k)[None, :]
            x = tl.load(pointers[i] + tl.cast(k, tl.int64) * a.column_stride, mask, 0.0)
            sums += (multiply_add(x, y, accs[i], "ieee"),)
        accs = sums

    for i in tl.static_range(COUNT):
        rows = work.first_row + i * HEIGHT + tl.arange(0, HEIGHT)
        tile = Tile(rows, lives[i], work.n, work.N)
        acc = add_terms(accs[i], terms, work.group, tile, columns, inside, FORM.rank, "ieee")
        EPILOGUE(acc, Tile(rows, rows < work.end, work.n, work.N), tensors, ACT)


@triton.jit
def _stored_tile(
    matrix: Packed, work: Work, columns: tl.tensor, inside: tl.tensor, k: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    """The rows of the stored matrix that a k-iteration reads, which of them exist, and its first column."""
    if FORM.transposed:
        place = columns, inside, k
    else:
        rows = k + tl.arange(0, FORM.block_k)
        place = rows, (rows < matrix.rows) & work.real, work.n * FORM.block_n
    return place

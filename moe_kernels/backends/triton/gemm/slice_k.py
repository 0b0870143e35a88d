"""The portable slice-K matmul: one tile a program, any strides."""

import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.protocol import Destination
from moe_kernels.backends.triton.gemm.scheduler import BLOCK_M, group_rows, slice_k_tile
from moe_kernels.backends.triton.gemm.tiles import NARROW, choose_tiles, hinted, is_regular, operand
from moe_kernels.backends.triton.launch import cdiv, launch
from moe_kernels.backends.triton.numerics import multiply_add
from moe_kernels.backends.triton.views import (
    Matrix,
    Stack,
    addresses,
    load_tile,
    of_group,
    store_tile,
    transposed,
)


def is_near(a: Tensor, tokens: Tensor | None) -> bool:
    """For `token_offsets`: rows are gathered, and 32 bits reach them all."""
    return tokens is not None and a.shape[0] * a.stride(0) < 2**31


@triton.jit
def token_offsets(a: Matrix, tokens: tl.tensor, live: tl.tensor, NEAR: tl.constexpr) -> tl.tensor:
    """Where the tokens' rows start. In the main loop, 64-bit products cost a sixth of the speed."""
    sources = tl.load(tokens, live, 0)
    return (sources if NEAR else sources.to(tl.int64)) * a.row_stride


def launch_slice_k(a: Tensor, b: Tensor, table: Tensor, to: Destination, tokens: Tensor | None) -> None:
    """See `Backend.slice_k`."""
    out, add, factor = to
    groups, M, N = out.shape
    if b.shape[0] == 0:  # on `hopper`, an empty batch alone would compile this kernel
        out.zero_() if add is None else out.masked_fill_(~add[:, None, None], 0)
        return
    if M <= NARROW < N and tokens is None:  # only a tile's columns can be few
        a, b, out, M, N = b, a, out.mT, N, M
    # A group may start at any row, so only loads along the columns can be wide.
    tiles = choose_tiles(a, N, a.stride(1) == b.stride(1) == 1 and is_regular(a, b, out), slice_k=True)
    # A load of indices in the loop halves the buffers that the compiler makes.
    stages = tiles.stages if tokens is None else 2 * tiles.stages - 1
    launch(
        _slice_k_kernel,
        a.device,
        groups * cdiv(M, BLOCK_M.value) * cdiv(N, tiles.block_n),
        (operand(a), operand(b), operand(out), tokens, add, table, hinted(M), hinted(N), float(factor)),
        (
            is_near(a, tokens),
            tokens is not None and tiles.block_n >= N,
            tiles.block_n,
            tiles.block_k,
            tiles.precision,
        ),
        num_warps=tiles.warps,
        num_stages=stages,
    )


@triton.jit(do_not_specialize_on_alignment=["tokens", "add"])
def _slice_k_kernel(
    a: Matrix,
    b: Matrix,
    out: Stack,
    tokens: tl.tensor,
    add: tl.tensor,
    table: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    factor: tl.tensor,
    NEAR: tl.constexpr,
    GROUPS_FIRST: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    if GROUPS_FIRST:  # the groups gather the same tokens, so side by side they find their columns in L2
        groups = tl.num_programs(0) // tl.cdiv(M, BLOCK_M)
        group, m, n = tl.program_id(0) % groups, tl.program_id(0) // groups, 0
    else:
        group, m, n = slice_k_tile(tl.program_id(0), tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N))
    start, end = group_rows(table, group)
    if add is not None:
        adding = tl.load(add + group)
        if adding & (start == end):
            return
    ms, ns = m * BLOCK_M + tl.arange(0, BLOCK_M), n * BLOCK_N + tl.arange(0, BLOCK_N)

    ks = tl.arange(0, BLOCK_K)
    # Ampere's code would not pipeline a tile that is transposed after its load.
    left = addresses(transposed(a), ms, ks if tokens is None else tl.zeros_like(ks))
    right = addresses(b, ks, ns)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    # At least one k-iteration: with a path round the loop, ptxas serialises the matrix instructions.
    for k_iter in range(tl.maximum((end - start + BLOCK_K - 1) // BLOCK_K, 1)):
        row = start + k_iter * BLOCK_K
        live = ks < end - row
        if tokens is None:
            offsets = row.to(tl.int64) * a.row_stride
        else:
            offsets = token_offsets(a, tokens + row + ks, live, NEAR)[None, :]
        x = tl.load(left + offsets, (ms < M)[:, None] & live[None, :], 0.0)
        y = tl.load(right + row.to(tl.int64) * b.row_stride, live[:, None] & (ns < N)[None, :], 0.0)
        acc = multiply_add(x, y, acc, PRECISION)

    matrix, mask = of_group(out, group), (ms < M)[:, None] & (ns < N)[None, :]
    acc *= factor
    if add is not None:
        acc += load_tile(matrix, ms, ns, mask & adding).to(tl.float32)
    store_tile(matrix, ms, ns, acc, mask)

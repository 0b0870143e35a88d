"""A packed operand as dense ones: a few experts at a time, decoded into one buffer."""

from collections.abc import Iterator

import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.protocol import Groups, Product
from moe_kernels.backends.triton.gemm.scheduler import group_rows, group_starts, make_table
from moe_kernels.backends.triton.launch import cdiv, launch
from moe_kernels.backends.triton.quant.decoders import (
    Packed,
    as_argument,
    decode_tile,
    decoder_of,
    load_scales,
    matrix_of,
)
from moe_kernels.quant import formats
from moe_kernels.quant.encoded import Encoded

_ROWS, _COLUMNS = 32, 256


def in_pieces(product: Product, stack: Encoded, groups: Groups) -> Iterator[tuple[Product, Tensor]]:
    """The product over each piece's groups, and a tile table that holds only their rows."""
    count, rows, columns = stack.stored_shape
    pieces = formats.pieces(stack)
    buffer = product.a.new_empty(cdiv(count, len(pieces)), rows, columns)
    for piece in pieces:
        table, dense = groups.table, buffer[: piece.stop - piece.start]
        decode_into(dense, stack, piece.start, table)
        terms = {"b": dense.mT if stack.transposed else dense}
        if len(pieces) > 1:
            starts = group_starts(table, count)[piece.start : piece.stop + 1]
            table = make_table(starts[1:], product.rows, groups.zero_rest and piece.stop == count, starts)
            terms |= {
                name: x[piece] for name in ("bias", "low_b") if (x := getattr(product, name)) is not None
            }
        yield product._replace(**terms), table


def decode_into(out: Tensor, stack: Encoded, first: int, table: Tensor) -> None:
    """Fill contiguous `out` with the stored matrices from `first` on. Those without rows may be left out."""
    if (decoder := decoder_of(stack)) is None:
        formats.decode(formats.take(stack, slice(first, first + len(out))), out)
        return
    count, rows, columns = out.shape
    programs = count * cdiv(rows, _ROWS) * cdiv(columns, _COLUMNS)
    arguments = out, as_argument(stack), table, first
    launch(_decode_kernel, out.device, programs, arguments, (decoder, _ROWS, _COLUMNS), num_warps=4)


@triton.jit(do_not_specialize=["first"])
def _decode_kernel(
    out: tl.tensor,
    stack: Packed,
    table: tl.tensor,
    first: tl.tensor,
    DECODER: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across, down = tl.cdiv(stack.columns, COLUMNS), tl.cdiv(stack.rows, ROWS)
    tile = tl.program_id(0)
    index, column = tile // (across * down), tile % across * COLUMNS
    start, end = group_rows(table, first + index)
    if start < end:
        matrix, rows = matrix_of(stack, first + index), tile // across % down * ROWS + tl.arange(0, ROWS)
        live, columns = rows < stack.rows, column + tl.arange(0, COLUMNS)[None, :]
        scales = load_scales(matrix, (rows, live, column), COLUMNS, DECODER)
        values = decode_tile(matrix, scales, (rows, live, column), COLUMNS, DECODER, out.dtype.element_ty)
        places = out + (index.to(tl.int64) * stack.rows + rows[:, None]) * stack.columns + columns
        tl.store(places, values, live[:, None] & (columns < stack.columns))

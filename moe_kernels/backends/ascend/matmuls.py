"""The grouped matmuls on `npu_grouped_matmul`. A call that is past one of its limits is cut in two.

`ends` is int64, never falls, and stays within the rows. The host never reads it, so the rows cannot be cut
where the groups are. Instead the upper half starts one group early: that group takes all the rows before
it, and its result is dropped.
"""

import torch
from torch import Tensor

from moe_kernels.backends.ascend.layout import as_weight, row_major
from moe_kernels.quant.encoded import Encoded
from moe_kernels.quant.formats import decode, pieces, take

MAX_GROUPS = 1024
MAX_WIDTH = 65535  # of an operand's innermost axis
SLICE_M, SLICE_K = 0, 2  # `group_type`


def rows_from(first: Tensor, matrix: Tensor) -> Tensor:
    """`[R, 1]` bool: the rows of `matrix` from number `first` on."""
    return torch.arange(len(matrix), device=matrix.device)[:, None] >= first


def slice_m(a: Tensor, b: Tensor, ends: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`a [R, K]` times `b [G, K, N]`, plus `bias [G, N]`. The rows past the last group hold anything."""
    groups, depth, width = b.shape
    if 0 in (len(a), groups, width):
        return a.new_zeros(len(a), width, dtype=dtype)
    if depth == 0:  # the operator writes nothing for an empty operand, not even the bias
        return slice_m(a.new_zeros(len(a), 1), b.new_zeros(groups, 1, width), ends, bias, dtype)
    if groups > MAX_GROUPS:
        low, high = (
            slice_m(a, b[part], ends[part], None if bias is None else bias[part], dtype)
            for part in (slice(groups // 2), slice(groups // 2 - 1, None))
        )
        return torch.where(rows_from(ends[groups // 2 - 1], a), high, low)
    if width > MAX_WIDTH:
        halves = zip(b.chunk(2, 2), (None, None) if bias is None else bias.chunk(2, 1), strict=True)
        return torch.cat([slice_m(a, half, ends, half_bias, dtype) for half, half_bias in halves], 1)
    if depth > MAX_WIDTH:
        parts = zip(a.chunk(2, 1), b.chunk(2, 1), (bias, None), strict=True)
        low, high = (slice_m(left, right, ends, offset, torch.float32) for left, right, offset in parts)
        return (low + high).to(dtype)
    a, b = _for_result(a, b, dtype)
    if bias is not None:
        bias = row_major(bias.to(torch.float16 if a.dtype == torch.float16 else torch.float32))
    return _grouped_matmul(SLICE_M, row_major(a), as_weight(b), ends, bias).to(dtype)


def packed_slice_m(a: Tensor, b: Encoded, ends: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`slice_m` with `b` decoded a piece at a time. A piece's first group takes all the rows before it."""
    out = a.new_zeros(len(a), b.shape[2], dtype=dtype)
    for piece in pieces(b):
        part = slice_m(a, decode(take(b, piece)), ends[piece], None if bias is None else bias[piece], dtype)
        out = torch.where(rows_from(ends[piece.start - 1], a), part, out) if piece.start else part
    return out


def slice_k(a: Tensor, b: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    """`[G, M, N]`: `a [R, M]`, transposed, times `b [R, N]`, over each group's rows."""
    groups = len(ends)
    if 0 in (a.numel(), b.numel(), groups):
        return a.new_zeros(groups, a.shape[1], b.shape[1], dtype=dtype)
    if groups > MAX_GROUPS:
        low, high = (slice_k(a, b, part, dtype) for part in (ends[: groups // 2], ends[groups // 2 - 1 :]))
        return torch.cat([low, high[1:]])
    if a.shape[1] > MAX_WIDTH:
        return torch.cat([slice_k(half, b, ends, dtype) for half in a.chunk(2, 1)], 1)
    if b.shape[1] > MAX_WIDTH:
        return torch.cat([slice_k(a, half, ends, dtype) for half in b.chunk(2, 1)], 2)
    a, b = _for_result(a, b, dtype)
    return _grouped_matmul(SLICE_K, row_major(a).mT, row_major(b), ends, None).to(dtype)


def _for_result(a: Tensor, b: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The operator rounds its float32 sums to the operands' dtype, so any other result needs float32 ones."""
    return (a, b) if dtype == a.dtype else (a.float(), b.float())


def _grouped_matmul(group_type: int, a: Tensor, b: Tensor, ends: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.npu.npu_grouped_matmul(
        [a],
        [b],
        bias=None if bias is None else [bias],
        group_list=row_major(ends),
        group_list_type=0,  # running totals
        group_type=group_type,
        split_item=2,  # one result for all groups
    )[0]

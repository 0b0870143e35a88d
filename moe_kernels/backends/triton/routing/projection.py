"""A router's logits. The tile is the same for any number of tokens, so the order of each sum is too."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.triton.launch import INTERPRETED, cdiv, launch, power_of_two
from moe_kernels.backends.triton.numerics import multiply_add, narrow

# Six bfloat16 products on the tensor cores, which are as exact as one in float32.
_FLOAT32 = tl.constexpr("ieee" if INTERPRETED else "bf16x6")


@triton.jit(do_not_specialize=["rows"])
def _logits_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    row_stride: tl.tensor,
    E: tl.constexpr,
    H: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    tiles_n: tl.constexpr = (E + BLOCK_N - 1) // BLOCK_N
    row = (tl.program_id(0) // tiles_n * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    expert = (tl.program_id(0) % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for first in range(0, H, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)
        a = tl.load(x + row * row_stride + k[None, :], (row < rows) & (k[None, :] < H), 0.0)
        b = tl.load(weight + expert.to(tl.int64) * H + k[:, None], (expert < E) & (k[:, None] < H), 0.0)
        if a.dtype == tl.float32:
            acc = multiply_add(a, b.to(tl.float32), acc, _FLOAT32)
        elif a.dtype == b.dtype:
            acc = multiply_add(a, b, acc, None)
        else:  # the weight as the sum of two 16-bit halves
            upper = narrow(b.to(tl.float32), a.dtype)
            acc = multiply_add(a, upper, acc, None)
            acc = multiply_add(a, narrow(b.to(tl.float32) - upper.to(tl.float32), a.dtype), acc, None)
    tl.store(out + row * E + expert, acc, (row < rows) & (expert < E))


def logits(x: Tensor, weight: Tensor) -> Tensor:
    """See `FusedRouting.logits`."""
    x, weight = x if x.stride(1) == 1 else x.contiguous(), weight.contiguous()
    (rows, hidden), experts = x.shape, weight.shape[0]
    out = x.new_empty(rows, experts, dtype=torch.float32)
    block_m, block_n = 64, min(max(power_of_two(experts), 16), 128)
    block_k = 128 // max(x.element_size(), weight.element_size())
    programs = cdiv(rows, block_m) * cdiv(experts, block_n)
    constants = experts, hidden, block_m, block_n, block_k
    launch(_logits_kernel, x.device, programs, (x, weight, out, rows, x.stride(0)), constants, num_stages=3)
    return out

"""Each token's best experts."""

import torch
from torch import Tensor

from moe_kernels.backends import get_backend, requested_backend
from moe_kernels.ops.permutation import as_matrix


def top_k(scores: Tensor, k: int) -> Tensor:
    """`[..., k]` int64: the columns of the highest of `scores [..., E]`, best first.

    Unlike in `torch.topk`, the lower column wins a tie and NaN counts as -inf, on every device.
    """
    if not 1 <= k <= scores.shape[-1]:
        raise ValueError(f"k must be between 1 and the {scores.shape[-1]} columns of scores, got {k}")
    return top_k_op(as_matrix(scores.detach()), k, requested_backend()).view(*scores.shape[:-1], k)


@torch.library.custom_op("moe_kernels::top_k", mutates_args=())
def top_k_op(scores: Tensor, k: int, backend: str) -> Tensor:
    return get_backend(backend, scores.device, scores.dtype).top_k(scores, k)


@top_k_op.register_fake
def _(scores: Tensor, k: int, backend: str) -> Tensor:
    return scores.new_empty(scores.shape[0], k, dtype=torch.int64)

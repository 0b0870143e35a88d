"""Each row's highest scores."""

from torch import Tensor

from moe_kernels.backends.reference import ReferenceBackend


def top_k(scores: Tensor, k: int) -> Tensor:
    """See `Backend.top_k`."""
    return ReferenceBackend().top_k(scores, k)

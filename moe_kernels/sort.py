"""The stable sort."""

import torch
from torch import Tensor


def radix_sort(x: Tensor, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    """Sort `x` stably along `dim`."""
    return torch.sort(x, dim=dim, descending=descending, stable=True)

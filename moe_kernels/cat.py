"""Concatenation of strided views."""

from collections.abc import Sequence

import torch
from torch import Tensor


def strided_cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Tensor | None = None) -> Tensor:
    """Join `tensors` along `dim`."""
    return torch.cat(list(tensors), dim, out=out)

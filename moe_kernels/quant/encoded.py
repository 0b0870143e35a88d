"""A matmul's operand in a number format."""

from typing import NamedTuple

import torch
from torch import Tensor


class Encoded(NamedTuple):
    """Matrices `[..., out, in]` as a format stores them, or with `transposed` their `[..., in, out]` view."""

    format: str
    parts: tuple[Tensor, ...]  # the data, then its scales
    stored_shape: tuple[int, ...]
    dtype: torch.dtype  # of the numbers that it stands for
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, rows, columns = self.stored_shape
        return (*stack, columns, rows) if self.transposed else self.stored_shape

    @property
    def mT(self) -> "Encoded":
        return self._replace(transposed=not self.transposed)

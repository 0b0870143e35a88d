"""What travels for each token, and its layout as one row, so that one collective moves it all."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_PART_BYTES = 16  # each part starts at a multiple of this, which the matmuls' loads need
_ROW_BYTES = 128  # and each row at a cache line


class Cargo(NamedTuple):
    """Tokens with their routing. Every tensor has a row for each token."""

    x: Tensor  # [T, H]. With `cast` it stays at home, and what arrives is a stand-in that takes its gradient.
    topk_weights: Tensor  # [T, K]
    ids: Tensor  # [T, K] int32, counted from 1, since a padding row is all zeros
    cast: tuple[Tensor, ...]  # x in 8 bits and its scales, or nothing

    @property
    def parts(self) -> list[Tensor]:
        """The tensors that travel."""
        return [*(self.cast or [self.x]), self.topk_weights, self.ids]

    def to_words(self) -> Tensor:
        """The parts side by side, as int32 `[T, N]`."""
        words = []
        for part in self.parts:
            if missing := -_row_bytes(part) % _PART_BYTES:
                part = F.pad(part, (0, missing // part.element_size()))
            words.append(part.contiguous().view(torch.int32))
        filler = self.ids.new_zeros(self.ids.shape[0], -sum(map(_row_bytes, words)) % _ROW_BYTES // 4)
        return torch.cat([*words, filler], dim=1)

    def from_words(self, words: Tensor) -> "Cargo":
        """Other tokens' cargo, as views of their `to_words()`."""
        parts, start = [], 0
        for part in self.parts:
            parts.append(words.view(part.dtype).narrow(1, start // part.element_size(), part.shape[1]))
            start += _row_bytes(part) + -_row_bytes(part) % _PART_BYTES
        *tokens, topk_weights, ids = parts
        if self.cast:
            return Cargo(stand_in(self.x, words.shape[0]), topk_weights, ids, tuple(tokens))
        return Cargo(tokens[0], topk_weights, ids, ())


def stand_in(x: Tensor, rows: int) -> Tensor:
    """Zeros like `rows` rows of `x`, that take no memory."""
    return x.new_zeros(()).expand(rows, x.shape[1])


def _row_bytes(matrix: Tensor) -> int:
    return matrix.shape[1] * matrix.element_size()

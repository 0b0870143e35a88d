"""What a packed format defines, and the arithmetic that the formats share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Parts = tuple[Tensor, ...]  # a stack of matrices: the codes, then their scales; axis 0 counts the matrices


class Part(NamedTuple):
    """One matrix's share of the codes or of the scales."""

    dtype: torch.dtype
    shape: tuple[int, ...]


class Format(ABC):
    """A way to hold matrices `[E, rows, columns]` in fewer bits. Add an instance to `formats.FORMATS`."""

    @abstractmethod
    def variants(self, rows: int, columns: int) -> list[tuple[Part, ...]]:
        """Each set of parts that such a matrix may have. Stored weights hold an index into this list."""

    @abstractmethod
    def encode(self, weight: Tensor) -> Parts:
        """Round finite float32 matrices to the format, in its first variant."""

    @abstractmethod
    def decode(self, parts: Parts, rows: int, columns: int) -> Tensor:
        """The float32 matrices that the parts stand for."""

    def stack_rows(self, pieces: Sequence[Parts], rows: Sequence[int], columns: int) -> Parts:
        """Put each piece's rows under those of the one before it, changing no value."""
        return tuple(torch.cat(same, 1) for same in zip(*pieces, strict=True))


def count_blocks(size: int, block: int) -> int:
    """How many blocks cover `size` elements."""
    return -(-size // block)


def to_blocks(x: Tensor, block: int) -> Tensor:
    """`[..., n]` as `[..., blocks, block]`. Zeros fill the last block."""
    return F.pad(x, (0, -x.shape[-1] % block)).unflatten(-1, (-1, block))


def scale_blocks(values: Tensor, scales: Tensor, size: int) -> Tensor:
    """Multiply each block of `values [..., blocks * block]` by its scale, and cut the axis to `size`."""
    return (values.unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]).flatten(-2)[..., :size]


def divide_blocks(blocks: Tensor, scales: Tensor) -> Tensor:
    """The inverse of `scale_blocks`, on the result of `to_blocks`. A block whose scale is 0 gives zeros."""
    return (blocks / scales.masked_fill(scales == 0, torch.inf)[..., None]).flatten(-2)


def to_bytes(codes: Tensor, high_first: bool = False) -> Tensor:
    """4-bit codes along the last axis, two to a byte."""
    first, second = codes.to(torch.uint8).unflatten(-1, (-1, 2)).unbind(-1)
    return first * 16 + second if high_first else second * 16 + first


def from_bytes(data: Tensor, values: Sequence[float], high_first: bool = False) -> Tensor:
    """The two entries of the 16 `values` that each byte names."""
    pairs = [(high, low) if high_first else (low, high) for high in values for low in values]
    return look_up(data, pairs).flatten(-2)


def look_up(data: Tensor, table: Sequence) -> Tensor:
    """`table[data]` in float32. It needs no 8-bit float type, which some devices lack."""
    entries = torch.tensor(table, dtype=torch.float32, device=data.device)
    return entries.index_select(0, data.int().flatten()).unflatten(0, data.shape)

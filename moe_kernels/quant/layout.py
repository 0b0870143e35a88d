"""The stored form of packed weights: one record of bytes for each matrix.

A record holds the format's parts, each from a multiple of 16 bytes, and ends with a tag that says what they
are. Its length is a multiple of 32. Since a stack is a single uint8 tensor `[E, bytes]`, any file format can
hold it, no cast touches it, and it is sharded by expert like any other tensor.
"""

import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from moe_kernels.quant.format import Part, Parts
from moe_kernels.quant.formats import FORMATS

VERSION = 1
_TAG = struct.Struct("<II6sBB")  # rows, columns, format, variant, version


class Layout(NamedTuple):
    """What a record holds."""

    format: str
    rows: int
    columns: int
    variant: int = 0

    def __str__(self) -> str:
        variant = f" (variant {self.variant})" if self.variant else ""
        return f"{self.format}{variant} matrices of {self.rows} x {self.columns}"


def _parts(layout: Layout) -> tuple[Part, ...]:
    return FORMATS[layout.format].variants(layout.rows, layout.columns)[layout.variant]


def _size(part: Part) -> int:
    return math.prod(part.shape) * part.dtype.itemsize


def record_size(layout: Layout) -> int:
    """The bytes of one record."""
    size = sum(_size(part) + -_size(part) % 16 for part in _parts(layout)) + _TAG.size
    return size + -size % 32


def split_records(records: Tensor, layout: Layout) -> Parts:
    """The parts of `records [E, bytes]`, as views."""
    views, start = [], 0
    for part in _parts(layout):
        size = _size(part)
        view = records.narrow(1, start, size)
        view = view if part.dtype == torch.uint8 else view.view(dtype=part.dtype)
        views.append(view if len(part.shape) == 1 else view.view(records.shape[0], *part.shape))
        start += size + -size % 16
    return tuple(views)


def new_records(count: int, layout: Layout, device: torch.device) -> Tensor:
    """Records that hold their tags, and zeros."""
    records = torch.zeros(count, record_size(layout), dtype=torch.uint8, device=device)
    tag = _TAG.pack(layout.rows, layout.columns, layout.format.encode(), layout.variant, VERSION)
    records[:, -_TAG.size :] = torch.tensor(list(tag), dtype=torch.uint8, device=device)
    return records


def join_parts(parts: Parts, format: str, rows: int, columns: int) -> tuple[Tensor, Layout]:
    """Copy a stack's parts into records."""
    found = tuple(Part(part.dtype, tuple(part.shape[1:])) for part in parts)
    variants = FORMATS[format].variants(rows, columns)
    if found not in variants or len({len(part) for part in parts}) > 1:
        raise ValueError(
            f"{Layout(format, rows, columns)} have the parts {_describe(variants[0])}, not {_describe(found)}"
        )
    layout = Layout(format, rows, columns, variants.index(found))
    records = new_records(len(parts[0]), layout, parts[0].device)
    for place, part in zip(split_records(records, layout), parts, strict=True):
        place.copy_(part)
    return records, layout


def _describe(parts: tuple[Part, ...]) -> str:
    return " and ".join(f"{part.dtype} {list(part.shape)}" for part in parts)


def read_layout(records: Tensor) -> Layout:
    """What the tags of stored records say. It raises for anything but whole records of one known layout."""
    if records.dtype != torch.uint8 or records.dim() == 0 or records.shape[-1] < _TAG.size:
        raise ValueError(f"a {records.dtype} tensor of shape {list(records.shape)} is no packed weight")
    tags = {bytes(tag) for tag in records[..., -_TAG.size :].reshape(-1, _TAG.size).tolist()}
    if len(tags) != 1:
        raise ValueError("the packed weight is damaged: its experts' tags differ")
    rows, columns, name, variant, version = _TAG.unpack(tags.pop())
    if version != VERSION:
        raise ValueError(f"the packed weight has version {version}, and this release reads version {VERSION}")
    layout = Layout(name.rstrip(b"\0").decode(errors="replace"), rows, columns, variant)
    known = layout.format in FORMATS and variant < len(FORMATS[layout.format].variants(rows, columns))
    if not known or records.shape[-1] != record_size(layout):
        raise ValueError(f"this release does not know {layout} in {records.shape[-1]} bytes")
    return layout

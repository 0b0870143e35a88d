"""Tensors of every dtype and layout, for the ops that only move data."""

import torch
from hypothesis import strategies as st

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]


def random_values(shape, dtype, device):
    """Normal floats, or integers from the type's whole range."""
    if dtype.is_floating_point:
        return torch.randn(tuple(shape), dtype=torch.float64).to(device, dtype)
    values = torch.empty(tuple(shape), dtype=torch.int64).random_(-(2**63), None)
    return (values > 0 if dtype == torch.bool else values).to(device, dtype)


@st.composite
def views(draw, shape, dtype, device, expand=True):
    """Random values in a view whose dimensions are permuted, and each whole, cut, stepped or expanded."""
    cuts = [(0, 1), (0, 1), (1, 1), (0, 2), *([(0, 0)] if expand else [])]
    cuts = [draw(st.sampled_from(cuts)) for _ in shape]
    sizes = [start + size * step if step else 1 for size, (start, step) in zip(shape, cuts, strict=True)]
    order = draw(st.permutations(range(len(shape))))
    base = random_values([sizes[d] for d in order], dtype, device).movedim(tuple(range(len(shape))), order)
    return base[tuple(slice(start, None, step or 1) for start, step in cuts)].expand(tuple(shape))


def assert_equal(found, expected):
    """The same shape, dtype and values."""
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)

"""How many of a card's multiprocessors the persistent matmuls leave to other kernels."""

from collections.abc import Iterator
from contextlib import contextmanager

_spare = 0


@contextmanager
def spare_multiprocessors(count: int) -> Iterator[None]:
    """Leave `count` multiprocessors free of the matmuls launched in the block, for a collective's kernels.

    Only persistent matmuls hold a multiprocessor from start to end, and they keep at least one. The setting
    holds for the whole process, so the block must include the backward pass. It changes no bit of a result.
    """
    global _spare
    if type(count) is not int or count < 0:
        raise ValueError(f"count must be an integer of at least 0, got {count!r}")
    before, _spare = _spare, count
    try:
        yield
    finally:
        _spare = before


def spared() -> int:
    """The count in force."""
    return _spare


def usable_multiprocessors(total: int) -> int:
    """How many of `total` a persistent kernel may take."""
    return max(total - _spare, 1)

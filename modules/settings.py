"""Checks of the modules' settings. Every error names the setting at fault."""

import math
from collections.abc import Collection
from numbers import Integral, Real


def check_sizes(*, least: int = 1, **sizes: int) -> None:
    """Each is a whole number of at least `least`."""
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, Integral):
            raise TypeError(f"{name} must be an int, got {type(size).__name__}")
        if size < least:
            raise ValueError(f"{name} must be at least {least}, got {size}")


def check_factors(*, positive: bool = False, **factors: float) -> None:
    """Each is a finite number that is not negative, and with `positive` not 0."""
    for name, factor in factors.items():
        if isinstance(factor, bool) or not isinstance(factor, Real):
            raise TypeError(f"{name} must be a number, got {type(factor).__name__}")
        if not 0 <= factor < math.inf or (positive and factor == 0):
            raise ValueError(
                f"{name} must be finite and {'above' if positive else 'at least'} 0, got {factor}"
            )


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    """`value` is one of the names on offer."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")

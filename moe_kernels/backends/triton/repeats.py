"""Repeat a launch without the Python that prepared it: most tensors keep their addresses between steps."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

from torch import Tensor

from moe_kernels.backends.multiprocessors import usable_multiprocessors
from moe_kernels.backends.protocol import Destination, Partners, Product, ScaledProduct
from moe_kernels.backends.triton.launch import Launch, rehearsal
from moe_kernels.quant.e4m3 import Scaled
from moe_kernels.quant.encoded import Encoded

_MOST = 2048  # launches that one function remembers
_HOLDERS = {Product, Destination, Encoded, ScaledProduct, Scaled, Partners, tuple}


def _identify(values: Iterable[Any], key: list) -> list:
    """Extend `key`. No two cards share an address, so it needs no device."""
    for x in values:
        if x is None:
            key.append(x)
        elif type(x) in _HOLDERS:
            _identify(x, key)
        elif isinstance(x, Tensor):
            key += x.data_ptr(), x.dtype, x.shape, x.stride()
        else:
            key.append(x)
    return key


def _addresses(values: Iterable[Any]) -> set[int]:
    found: set[int] = set()
    for x in values:
        if isinstance(x, Tensor):
            found.add(x.data_ptr())
        elif isinstance(x, tuple):
            found |= _addresses(x)
    return found


def _repeater(launches: list[Launch], given: tuple) -> Callable[[], bool] | None:
    known = _addresses(given)
    if not all(_addresses(made.arguments) | made.described_addresses() <= known for made in launches):
        return None
    steps = [made.repeater() for made in launches]
    return steps[0] if len(steps) == 1 else lambda: all(step() for step in steps)


def repeated(function: Callable[..., Launch | list[Launch | None] | None]) -> Callable[..., Any]:
    """Decorate a function that does nothing but launch kernels, and returns what `launch` did, or a list.

    A launch that reads a temporary, such as a contiguous copy of an argument, is never repeated. A function
    whose launch depends on a setting of torch's returns None.
    """
    repeats: dict[tuple, Callable[[], bool] | None] = {}

    @wraps(function)
    def run(*given: Any) -> Any:
        key = tuple(_identify(given, [usable_multiprocessors(2**20)]))
        if (repeat := repeats.get(key)) is not None and rehearsal.get() is None and repeat():
            return None
        made = function(*given)
        launches: list = made if isinstance(made, list) else [made]
        if not all(launches):
            return None
        if key not in repeats:  # what comes only once is not worth preparing
            if len(repeats) >= _MOST:
                repeats.clear()
            repeats[key] = None
        else:
            repeats[key] = _repeater(launches, given)
        return made

    return run

"""Launches on the tensors' own card and stream, round most of Triton's per-launch Python.

The short path uses Triton's private interface, and this is the only file that does. Under a release
that it has not been checked against, every launch takes the ordinary path.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

INTERPRETED = bool(triton.knobs.runtime.interpret)
_SHORT_PATH = triton.__version__.split(".")[:2] in (["3", "6"], ["3", "7"], ["3", "8"], ["3", "9"])
_compiled: dict[tuple, Any] = {}


def _mend_interpreter() -> None:
    """Triton 3.6 reads a loop bound with `int(array)`, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index


if INTERPRETED and triton.__version__.startswith("3.6."):
    _mend_interpreter()


class Card(NamedTuple):
    """What the tile rules need to know of a device."""

    capability: int  # 90 for sm_90
    processors: int
    shared_memory: int  # bytes that one program may use


@cache
def card(device: torch.device) -> Card:
    """The limits of `device`. The interpreter gets those of a small card."""
    if INTERPRETED:
        return Card(86, 4, 99 * 1024)
    found = torch.cuda.get_device_properties(device)
    return Card(
        10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin
    )


def cdiv(a: int, b: int) -> int:
    """`a / b`, rounded up. `triton.cdiv` is slow on the host."""
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def _specialisation(arguments: tuple) -> tuple:
    """Everything about run-time arguments that Triton compiles into a kernel."""
    key: list[object] = []
    for value in arguments:
        kind = type(value)
        if kind is int:
            key.append(-1 if value == 1 else (value & 15 == 0) + 2 * (-(2**31) <= value < 2**31))
        elif isinstance(value, Tensor):
            key.append((value.dtype, value.data_ptr() & 15 == 0))
        elif isinstance(value, tuple):
            key.append(_specialisation(value))
        elif value is None or kind is float or kind is bool:
            key.append(kind)
        else:  # a tensor descriptor, whose layout follows from its block
            key.append((value.base.dtype, *value.block_shape))
    return tuple(key)


def launch(
    kernel: Any, device: torch.device, programs: int, arguments: tuple, constants: tuple = (), **options: Any
) -> None:
    """Run that many programs of `kernel(*arguments, *constants)`; the constants are its constexprs."""
    if programs > 0:
        _run(kernel, device.index, programs, arguments, constants, options)


def _run(kernel: Any, index: int, programs: int, arguments: tuple, constants: tuple, options: dict) -> None:
    if INTERPRETED:
        kernel[(programs,)](*arguments, *constants)
    elif torch._C._cuda_getDevice() != index:
        with torch.cuda.device(index):
            _run(kernel, index, programs, arguments, constants, options)
    else:
        key = (id(kernel), index, _specialisation(arguments), constants, *options.items())
        if (compiled := _compiled.get(key)) is not None:
            stream = torch._C._cuda_getCurrentRawStream(index)
            head = stream, compiled.function, compiled.packed_metadata, None, None, None
            compiled.run(programs, 1, 1, *head, *arguments, *constants)
            return
        compiled = kernel[(programs,)](*arguments, *constants, **options)
        if _SHORT_PATH:
            _compiled[key] = compiled

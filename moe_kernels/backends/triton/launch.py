"""Launches on the tensors' own card and stream, round most of Triton's per-launch Python.

The short path uses Triton's private interface, and on a GPU only this file does. Under a release
that it has not been checked against, every launch takes the ordinary path.
"""

from collections.abc import Callable, Hashable
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from moe_kernels.backends.triton.interpreter import mend_interpreter

INTERPRETED = bool(triton.knobs.runtime.interpret)
_SHORT_PATH = not INTERPRETED and triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))
_REPEATS = triton.__version__.startswith("3.6.")
if INTERPRETED:
    mend_interpreter()
if _SHORT_PATH:
    from triton._C.libtriton import native_specialize_impl
    from triton.backends.nvidia.compiler import CUDABackend
_compiled: dict[tuple, tuple] = {}

Launch = tuple[Any, int, int, tuple] | None  # the compiled kernel, its card, programs and arguments, if known


class CompileError(RuntimeError):
    """This Triton could not turn a kernel and its arguments into a launch."""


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
    found: Any = torch.cuda.get_device_properties(device)
    return Card(
        10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin
    )


def cdiv(a: int, b: int) -> int:
    """`a / b`, rounded up. `triton.cdiv` is slow on the host."""
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def launch(
    kernel: Any,
    device: torch.device,
    programs: int,
    arguments: tuple,
    constants: tuple = (),
    *,
    descriptors: tuple = (),
    **options: Any,
) -> Launch:
    """Run that many programs of `kernel(*descriptors, *arguments, *constants)`.

    Args:
        constants: the kernel's constexpr parameters.
        descriptors: tensor descriptors, whose types the constants must determine.
    """
    if programs <= 0:
        return None
    everything = (*descriptors, *arguments, *constants)
    specialisation = _SHORT_PATH and native_specialize_impl(CUDABackend, arguments, False, True, True)
    key = id(kernel), device.index, specialisation, constants, *options.items()
    compiled = _launch_by_key(key, kernel, device, programs, everything, options)
    return (compiled, device.index, programs, everything) if _SHORT_PATH else None


def _launch_by_key(
    key: tuple, kernel: Any, device: torch.device, programs: int, arguments: tuple, options: dict
) -> Any:
    """Launch what was compiled for `key`, which must hold all that the kernel specialises on."""
    if (known := _compiled.get(key)) and torch._C._cuda_getDevice() == (index := device.index):
        compiled, run, function, metadata = known
        stream = torch._C._cuda_getCurrentRawStream(index)
        run(programs, 1, 1, stream, function, metadata, None, None, None, *arguments)
        return compiled
    compiled = _launch_slowly(kernel, device, programs, arguments, options)
    if _SHORT_PATH:
        _compiled[key] = compiled, compiled.run, compiled.function, compiled.packed_metadata
    return compiled


def _launch_slowly(kernel: Any, device: torch.device, programs: int, arguments: tuple, options: dict) -> Any:
    if INTERPRETED:
        return kernel[(programs,)](*arguments)
    with torch.cuda.device(device):
        try:
            return kernel[(programs,)](*arguments, **options)
        except Exception as error:
            if "[CUDA]" in str(error) or "CUDA error" in str(error):  # as Triton and torch name the driver's
                raise
            raise CompileError(f"{type(error).__name__}: {error}") from error


class Launcher:
    """Launches a kernel that specialises on nothing but its constants and what the caller names.

    It is for kernels that run for less time than `launch` takes to look at their arguments.
    Its integers must keep their width and, like pointers that may be unaligned, be in `do_not_specialize`.
    """

    def __init__(self, kernel: Any, **options: Any) -> None:
        self.kernel, self.options = kernel, options

    def __call__(self, device: torch.device, programs: int, variant: Hashable, *arguments: object) -> None:
        """Run at least one program. `variant` stands for the constants and the pointers' types."""
        _launch_by_key((self, device.index, variant), self.kernel, device, programs, arguments, self.options)


def remembered(function: Callable[..., Launch]) -> Callable[..., None]:
    """Repeat the one launch that `function` makes, without running it, when it gets the same arguments again.

    Tensors are the same if their address, dtype, shape and strides are, and from step to step they mostly
    are. So the function must depend on nothing else, and allocate nothing. Its first argument is a tensor.
    """
    repeats: dict[tuple, Callable[[], bool]] = {}

    @wraps(function)
    def run(*given: Any) -> None:
        seen = [(x.data_ptr(), x.dtype, x.shape, x.stride()) if isinstance(x, Tensor) else x for x in given]
        key = given[0].device, *seen
        if (repeat := repeats.get(key)) is not None and repeat():
            return
        if (made := function(*given)) is not None and _REPEATS:
            if len(repeats) >= 2048:
                repeats.clear()
            repeats[key] = _repeater(*made)

    return run


def _repeater(compiled: Any, index: int, programs: int, arguments: tuple) -> Callable[[], bool]:
    """A call of Triton 3.6's C launcher. Descriptors are encoded once, and tensors become addresses."""
    from triton.backends.nvidia.driver import make_tensordesc_arg

    def address(x: Any) -> Any:
        return x.data_ptr() if isinstance(x, Tensor) else tuple(map(address, x)) if type(x) is tuple else x

    wrapper = compiled.run.launch
    launcher = wrapper.__closure__[wrapper.__code__.co_freevars.index("launcher")].cell_contents
    layouts = iter(compiled.metadata.tensordesc_meta)
    rest = [
        compiled.function,
        False,
        compiled.run.launch_pdl,
        None,
        None,
        compiled.packed_metadata,
        None,
        None,
        None,
    ]
    for x in arguments:
        rest += make_tensordesc_arg(x, next(layouts)) if hasattr(x, "block_shape") else [address(x)]

    def repeat() -> bool:
        if on_card := torch._C._cuda_getDevice() == index:
            launcher(programs, 1, 1, torch._C._cuda_getCurrentRawStream(index), *rest)
        return on_card

    return repeat

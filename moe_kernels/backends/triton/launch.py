"""The one way to launch a kernel: on the tensors' own card and stream, round most of Triton's Python.

A kernel's first launch takes Triton's ordinary path, which compiles it. Later ones call Triton's C launcher
directly. That is a private interface, so a release that it has not been checked against always takes the
ordinary path.
"""

import copy
import inspect
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources

from moe_kernels.backends.triton.interpreter import mend_interpreter

INTERPRETED = bool(triton.knobs.runtime.interpret)
_SHORT_PATH = not INTERPRETED and triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))
if INTERPRETED:
    mend_interpreter()
if _SHORT_PATH:
    from triton._C.libtriton import native_specialize_impl
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.backends.nvidia.driver import make_tensordesc_arg

# How Triton refuses a kernel. Its compiler passes and ptxas raise no type of their own for that.
_REFUSALS = CompilationError, OutOfResources, AttributeError  # the last for a name that Triton has dropped
_REFUSAL_TEXTS = "PassManager::run failed", "error encountered during parsing", "Ptx assembly aborted"


class CompileError(RuntimeError):
    """This Triton refuses the kernel. A full disk or a missing C compiler raises its own error instead."""


class DeviceProperties(NamedTuple):
    """What the tile rules need to know of a device."""

    capability: int  # 90 for sm_90
    processors: int
    shared_memory: int  # bytes that one program may use


@cache
def card(device: torch.device) -> DeviceProperties:
    """The limits of `device`. The interpreter gets those of a small card."""
    if INTERPRETED:
        return DeviceProperties(86, 4, 99 * 1024)
    found: Any = torch.cuda.get_device_properties(device)
    return DeviceProperties(
        10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin
    )


def cdiv(a: int, b: int) -> int:
    """`a / b`, rounded up. `triton.cdiv` is slow on the host."""
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


class Descriptor:
    """A Gluon tensor descriptor that is encoded for TMA once, however often it is launched."""

    def __init__(self, described: Any) -> None:
        self.described = described
        self.type = f"{described.base.dtype}{described.block_shape}{described.layout.swizzle_byte_width}"
        self.encoded: list | None = None


def launch(
    kernel: Any,
    device: torch.device,
    programs: int,
    arguments: tuple,
    constants: tuple = (),
    *,
    descriptors: tuple[Descriptor | None, ...] = (),
    **options: Any,
) -> None:
    """Run that many programs of `kernel(*descriptors, *arguments, *constants)`.

    Args:
        constants: the kernel's constexpr parameters.
        options: Triton's, such as `num_warps`.
    """
    if programs <= 0:
        return
    try:
        if _SHORT_PATH:
            index = device.index
            types = native_specialize_impl(CUDABackend, arguments, False, True, True)
            key: tuple = id(kernel), index, types, constants, *options.items()
            if descriptors:
                key += tuple([descriptor and descriptor.type for descriptor in descriptors])
            if (loaded := _loaded.get(key)) and torch._C._cuda_getDevice() == index:
                return loaded.run(programs, index, descriptors, arguments + constants)
        described = [descriptor and descriptor.described for descriptor in descriptors]
        compiled = _launch_slowly(kernel, device, programs, (*described, *arguments, *constants), options)
    except Exception as error:
        if isinstance(error, _REFUSALS) or any(text in str(error) for text in _REFUSAL_TEXTS):
            cause: BaseException = error
            while cause.__cause__:  # Triton wraps it once for each function that it passes
                cause = cause.__cause__
            raise CompileError(f"{type(cause).__name__}: {cause}") from error
        raise
    if _SHORT_PATH and not (compiled.run.global_scratch_size or compiled.run.profile_scratch_size):
        _loaded[key] = _LoadedKernel(compiled)


def _launch_slowly(kernel: Any, device: torch.device, programs: int, arguments: tuple, options: dict) -> Any:
    if INTERPRETED:
        return kernel[(programs,)](*arguments)
    with torch.cuda.device(device):
        return kernel[(programs,)](*arguments, **options)


class _LoadedKernel:
    """A compiled kernel's C launcher, and the arguments of it that are the same at every launch."""

    def __init__(self, compiled: Any) -> None:
        self.compiled = compiled  # which keeps the module loaded
        self.c_launcher = compiled.run.launch
        if inspect.isfunction(self.c_launcher):  # Triton's wrapper, which encodes descriptors at each launch
            self.c_launcher = inspect.getclosurevars(self.c_launcher).nonlocals["launcher"]
        # Their order differs between releases, so Triton's own launcher is asked what it would pass.
        passed: list = []
        probe = copy.copy(compiled.run)
        probe.launch = lambda x, y, z, stream, *rest: passed.extend(rest)
        probe(1, 1, 1, 0, compiled.function, compiled.packed_metadata, None, None, None)
        self.takes_sequence = passed[-1] == ()  # from Triton 3.7 on, the kernel's arguments go in one
        self.fixed = tuple(passed[:-1] if self.takes_sequence else passed)

    def run(self, programs: int, index: int, descriptors: tuple, arguments: tuple) -> None:
        if descriptors:
            arguments = (*self._encode(descriptors), *arguments)
        stream = torch._C._cuda_getCurrentRawStream(index)
        self.c_launcher(
            programs, 1, 1, stream, *self.fixed, *((arguments,) if self.takes_sequence else arguments)
        )

    def _encode(self, descriptors: tuple) -> list:
        words: list = []
        layouts = iter(self.compiled.metadata.tensordesc_meta or ())
        for descriptor in descriptors:
            if descriptor is None:
                words.append(None)
                continue
            layout = next(layouts)
            if descriptor.encoded is None:
                unused = (None,) * (make_tensordesc_arg.__code__.co_argcount - 2)  # one from Triton 3.8 on
                descriptor.encoded = make_tensordesc_arg(descriptor.described, layout, *unused)
            words += descriptor.encoded
        return words


_loaded: dict[tuple, _LoadedKernel] = {}

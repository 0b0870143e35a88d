"""The one way to launch a kernel: on the tensors' own card and stream, round most of Triton's Python.

A kernel's first launch takes Triton's ordinary path, which compiles it. Later ones call Triton's C launcher
directly. That is a private interface, so a release that it has not been checked against always takes the
ordinary path.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from threading import Lock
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
    from triton.compiler import code_generator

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


class Memory(NamedTuple):
    """All that a launch asks of a descriptor's tensor. A cache must not keep a real one alive."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


class Descriptor:
    """A tensor descriptor that is encoded for TMA once, however often it is launched."""

    def __init__(self, described: Any) -> None:
        self.described = described
        swizzle = hasattr(described, "layout") and described.layout.swizzle_byte_width  # only Gluon's has one
        self.type = f"{described.base.dtype}{described.block_shape}{swizzle}"
        self.encoded: list | None = None

    def data_ptr(self) -> int:
        """Where its tensor starts."""
        return self.described.base.data_ptr()

    def at(self, address: int) -> "Descriptor":
        """The same for a tensor that starts there."""
        if address == self.data_ptr():
            return self
        described = object.__new__(type(self.described))
        vars(described).update(vars(self.described), base=Memory(address, self.described.base.dtype))
        return Descriptor(described)


class Launch(NamedTuple):
    """A launch that took the short path."""

    loaded: "_LoadedKernel"
    programs: int
    card: int
    descriptors: tuple[Descriptor | None, ...]
    arguments: tuple

    def bind(self, starts: Sequence[int], arguments: tuple) -> Callable[[], None]:
        """The launch on the current stream, with its descriptors at `starts` and addresses for tensors."""
        c_launcher, programs, index = self.loaded.c_launcher, self.programs, self.card
        moved = [old and old.at(start) for old, start in zip(self.descriptors, starts, strict=True)]
        words = self.loaded.words(tuple(moved), arguments)
        return lambda: c_launcher(programs, 1, 1, torch._C._cuda_getCurrentRawStream(index), *words)


def launches_directly(device: torch.device) -> bool:
    """Whether a loaded kernel would now be launched there, and by the short path."""
    really = _SHORT_PATH and rehearsal.get() is None
    return really and torch._C._cuda_getDevice() == device.index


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
    listen = listener.get()
    options["enable_fp_fusion"] = True  # Triton 3.9 warns that this will cease to be its default
    try:
        if _SHORT_PATH:
            index = device.index
            types = native_specialize_impl(CUDABackend, arguments, False, True, True)
            key: tuple = id(kernel), index, types, constants, *options.items()
            if descriptors:
                key += tuple([descriptor and descriptor.type for descriptor in descriptors])
            if (jobs := rehearsal.get()) is not None:
                if key not in _loaded:
                    hash(kernel)  # here, since Triton 3.6's cache key depends on the order of hashing
                    jobs[key] = partial(
                        _compile, kernel, device, _all(descriptors, arguments, constants), options
                    )
                return
            if (loaded := _loaded.get(key)) and torch._C._cuda_getDevice() == index:
                arguments += constants
                stream = torch._C._cuda_getCurrentRawStream(index)
                loaded.c_launcher(programs, 1, 1, stream, *loaded.words(descriptors, arguments))
                if listen is not None:
                    listen(Launch(loaded, programs, index, descriptors, arguments))
                return
        if listen is not None:
            listen(None)
        compiled = _launch_slowly(kernel, device, programs, _all(descriptors, arguments, constants), options)
    except Exception as error:
        if isinstance(error, _REFUSALS) or any(text in str(error) for text in _REFUSAL_TEXTS):
            cause: BaseException = error
            while cause.__cause__:  # Triton wraps it once for each function that it passes
                cause = cause.__cause__
            raise CompileError(f"{type(cause).__name__}: {cause}") from error
        raise
    if _SHORT_PATH and not (compiled.run.global_scratch_size or compiled.run.profile_scratch_size):
        _loaded[key] = _LoadedKernel(compiled)


def compile_ahead(work: Callable[[], object]) -> None:
    """See `Backend.compile_ahead`. A kernel that fails to compile raises at its real launch."""
    if not _SHORT_PATH or rehearsal.get() is not None:
        return
    jobs: dict[tuple, Callable[[], None]] = {}
    before = rehearsal.set(jobs)
    try:
        work()
    finally:
        rehearsal.reset(before)
    if len(jobs) > 1:
        triton.runtime.driver.active.get_current_target()  # builds Triton's own C module, once
        with _one_front_end_at_a_time(), ThreadPoolExecutor() as pool:
            for job in jobs.values():
                pool.submit(job)


@contextmanager
def _one_front_end_at_a_time() -> Iterator[None]:
    """Only the front end needs the GIL. Kernels that shared it would all reach ptxas late."""

    def in_turn(*arguments: Any, **options: Any) -> Any:
        with turn:
            return front_end(*arguments, **options)

    with _patching:
        turn, front_end = Lock(), code_generator.ast_to_ttir
        code_generator.ast_to_ttir = in_turn
        try:
            yield
        finally:
            code_generator.ast_to_ttir = front_end


def _compile(kernel: Any, device: torch.device, arguments: tuple, options: dict) -> None:
    with torch.cuda.device(device):
        compiled = kernel.warmup(*arguments, grid=(1,), **options)
        triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)  # 3.6 builds one for each


def _all(descriptors: tuple, arguments: tuple, constants: tuple) -> tuple:
    return *(descriptor and descriptor.described for descriptor in descriptors), *arguments, *constants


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

    def words(self, descriptors: tuple, arguments: tuple) -> tuple:
        """What the C launcher takes after the grid and the stream."""
        if descriptors:
            arguments = (*self._encode(descriptors), *arguments)
        return (*self.fixed, arguments) if self.takes_sequence else self.fixed + arguments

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


_patching = Lock()
_loaded: dict[tuple, _LoadedKernel] = {}
rehearsal: ContextVar[dict | None] = ContextVar("rehearsal", default=None)  # the compilations found so far
# It is told of each launch, and with None of one that takes the ordinary path.
listener: ContextVar[Callable[[Launch | None], None] | None] = ContextVar("listener", default=None)

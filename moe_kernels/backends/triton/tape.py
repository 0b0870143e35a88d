"""A tape: the allocations, launches and torch ops of one call, which can be played on other tensors.

The tape holds no tensor. It numbers the call's buffers, first those given and then each new one, and notes
every tensor as a place in one of them. Views therefore leave no trace. A buffer is freed after its last use.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moe_kernels.backends.triton.launch import Descriptor, Launch, listener

aten = torch.ops.aten
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}

Buffers = list[Any]  # by number: a tensor, or None before it is made and after it is freed
Instruction = Callable[[Buffers], object]


def _map(function: Callable[[Any], Any], x: Any) -> Any:
    """`function` on every leaf. torch's `tree_map` would take as long as a launch."""
    if isinstance(x, dict):
        return {name: _map(function, value) for name, value in x.items()}
    if isinstance(x, tuple | list):
        return getattr(x, "_make", type(x))([_map(function, value) for value in x])
    return function(x)


@dataclass(frozen=True, slots=True)
class Place:
    """Where a tensor lies."""

    buffer: int
    offset: int  # in bytes
    view: tuple | None = None  # its shape and strides, unless it is the buffer itself


def _find(buffers: Buffers, x: Any) -> Any:
    """The tensor at a `Place`. Anything else stays as it is."""
    if type(x) is not Place:
        return x
    buffer = buffers[x.buffer]
    if x.view is None:
        return buffer
    return buffer.as_strided(*x.view, buffer.storage_offset() + x.offset // buffer.element_size())


class _Buffer(NamedTuple):
    """A buffer while it is recorded."""

    start: int
    end: int
    dtype: torch.dtype
    view: tuple

    @classmethod
    def of(cls, x: Tensor) -> "_Buffer":
        shape, strides, start = tuple(x.shape), x.stride(), x.data_ptr()
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return cls(start, start + (last + 1) * x.element_size() * (x.numel() > 0), x.dtype, (shape, strides))


@dataclass(eq=False)
class _Launch:
    """A launch with a `Place` for each tensor, which lie in the buffers `used`."""

    launch: Launch
    starts: list[Place | None]  # of its descriptors
    used: list[int]

    def __call__(self, buffers: Buffers) -> None:
        _relocate(self, *[buffers[i].data_ptr() for i in self.used])()


@lru_cache(maxsize=8192)  # from step to step, most buffers come back at the same addresses
def _relocate(recorded: _Launch, *addresses: int) -> Callable[[], None]:
    starts = dict(zip(recorded.used, addresses, strict=True))

    def address(x: Any) -> Any:
        return starts[x.buffer] + x.offset if type(x) is Place else x

    return recorded.launch.bind(_map(address, recorded.starts), _map(address, recorded.launch.arguments))


def _allocate(make: Callable[..., Tensor], number: int, like: _Buffer, buffers: Buffers) -> None:
    buffers[number] = make(*like.view, like.dtype)


def _call(op: Any, places: tuple[tuple, dict], number: int | None, buffers: Buffers) -> None:
    args, kwargs = _map(partial(_find, buffers), places)
    with torch._C._DisableAutocast():  # whatever autocast did to the op is on the tape
        result = op(*args, **kwargs)
    if number is not None:
        buffers[number] = result


class Tape(NamedTuple):
    """What `record` gives."""

    instructions: list[tuple[Instruction, list[int]]]  # each with the buffers to free after it
    result: Any
    made: int  # buffers
    overlaps: list[tuple[int, int, int]]  # two given tensors that shared memory, and the bytes between them

    def fits(self, given: Buffers) -> bool:
        """Tensors that overlapped lie as they did: a place in one may have been noted as in the other."""
        return all(given[i].data_ptr() - given[j].data_ptr() == apart for i, j, apart in self.overlaps)

    def play(self, buffers: Buffers) -> Any:
        """Do the call again, on tensors laid out as those recorded. The list is emptied as they are used."""
        buffers += [None] * self.made
        for instruction, freed in self.instructions:
            instruction(buffers)
            for number in freed:
                buffers[number] = None
        return _map(partial(_find, buffers), self.result)


class Recorder(TorchDispatchMode):
    """Notes the torch ops and launches of its block, which start from the tensors `given`."""

    def __init__(self, given: list[Tensor]) -> None:
        super().__init__()
        self.buffers, self.given, self.device = [*map(_Buffer.of, given)], len(given), given[0].device
        self.instructions: list[Instruction] = []
        self.last_use: dict[int, int] = {}
        self.complete = True  # nothing has happened that the tape could not hold

    def __enter__(self) -> "Recorder":
        """The base class would also set flags for the whole process, which other threads read."""
        self.token = listener.set(self._note_launch)
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)
        listener.reset(self.token)

    def tape(self, result: Any) -> Tape | None:
        """The tape that ends in `result`, or None if the block cannot be played."""
        result, given = _map(self._tensor_place, result), [*enumerate(self.buffers[: self.given])]
        freed = [[n for n, last in self.last_use.items() if last == i] for i in range(len(self.instructions))]
        overlaps = [
            (i, j, a.start - b.start)
            for i, a in given
            for j, b in given[:i]
            if a.start < b.end > b.start < a.end
        ]
        instructions = [*zip(self.instructions, freed, strict=True)]
        return Tape(instructions, result, len(self.buffers) - self.given, overlaps) if self.complete else None

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        read = [_Buffer.of(x) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if op._schema.is_mutable:
            places = _map(self._tensor_place, (args, kwargs))  # before the op can change a shape
            self.instructions.append(partial(_call, op, places, None))
        result = op(*args, **kwargs)
        if not isinstance(result, Tensor) or result.device != self.device:  # such as a value for the host
            self.complete = False
        elif op is aten.resize_.default and self.complete:
            resized = places[0][0]
            self.complete = resized.view is None and resized.buffer >= self.given
            self.buffers[resized.buffer] = _Buffer.of(result)
        elif not any(old.start <= result.data_ptr() < old.end for old in read):  # neither a view nor in place
            self.complete &= not op._schema.is_mutable
            self._note_new(op, args, kwargs, _Buffer.of(result))
        return result

    def _note_new(self, op: Any, args: tuple, kwargs: dict, new: _Buffer) -> None:
        number = len(self.buffers)
        self.complete &= new.start < new.end
        self.last_use[number] = len(self.instructions)
        if op.overloadpacket in _ALLOCATIONS:  # as Inductor's code allocates, round the dispatcher
            make = getattr(torch._C._dynamo.guards, f"_empty_strided_{self.device.type}")
            self.instructions.append(partial(_allocate, make, number, new))
        else:
            self.instructions.append(partial(_call, op, _map(self._tensor_place, (args, kwargs)), number))
        self.buffers.append(new)

    def _note_launch(self, launch: Launch | None) -> None:
        def place(x: Any) -> Any:
            return self._place(x.data_ptr()) if isinstance(x, Tensor | Descriptor) else x

        if launch is None:
            self.complete = False
            return
        starts, arguments = _map(place, (launch.descriptors, launch.arguments))
        used = [number for number, last in self.last_use.items() if last == len(self.instructions)]
        self.instructions.append(_Launch(launch._replace(arguments=arguments), starts, used))

    def _place(self, address: int) -> Place:
        """Where buffers have had the same memory in turn, it is the latest one's."""
        holders = [i for i, buffer in enumerate(self.buffers) if buffer.start <= address < buffer.end]
        if not holders:
            self.complete = False
            return Place(0, 0)
        self.last_use[holders[-1]] = len(self.instructions)
        return Place(holders[-1], address - self.buffers[holders[-1]].start)

    def _tensor_place(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        place, seen = self._place(x.data_ptr()), _Buffer.of(x)
        buffer = self.buffers[place.buffer]
        self.complete &= seen.dtype == buffer.dtype
        return place if seen == buffer else Place(place.buffer, place.offset, seen.view)

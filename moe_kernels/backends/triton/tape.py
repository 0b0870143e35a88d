"""A tape: the allocations, launches and torch ops of one call, which can be played on other tensors.

The tape holds no tensor. It numbers the call's buffers, first those given and then each new one, and notes
every tensor as a place in one of them. Views therefore leave no trace. A buffer is freed after its last use.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from moe_kernels.backends.triton.launch import Descriptor, Launch, listener

aten = torch.ops.aten
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}

Buffers = list[Any]  # by number: a tensor, or None before it is made and after it is freed
Instruction = Callable[[Buffers], object]
Builder = Callable[[Any], Any]  # from the buffers, or from their addresses


@dataclass(frozen=True, slots=True)
class Place:
    """Where a tensor lies."""

    buffer: int
    offset: int  # in bytes
    view: tuple | None = None  # its shape and strides, unless it is the buffer itself


def _builder(x: Any, find: Callable[[Place], Builder]) -> Builder:
    """A function that gives `x` with each `Place` filled in. It skips the parts that have none."""
    if type(x) is Place:
        return find(x)
    if isinstance(x, dict):
        named = [(name, _builder(value, find)) for name, value in x.items()]
        return lambda buffers: {name: part(buffers) for name, part in named}
    if not any(type(leaf) is Place for leaf in tree_leaves(x)):
        return lambda _: x
    make, parts = getattr(x, "_make", type(x)), [_builder(value, find) for value in x]
    return lambda buffers: make([part(buffers) for part in parts])


def _tensor_at(place: Place) -> Builder:
    def view(buffers: Buffers) -> Tensor:
        buffer = buffers[place.buffer]
        return buffer.as_strided(*shape, buffer.storage_offset() + place.offset // buffer.element_size())

    shape = place.view or ()
    return view if shape else itemgetter(place.buffer)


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


def _launcher(launch: Launch, places: tuple, used: list[int]) -> Instruction:
    """`places` are those of the launch's descriptors and arguments, which lie in the buffers `used`."""

    def address(place: Place) -> Builder:
        index, offset = used.index(place.buffer), place.offset
        return lambda starts: starts[index] + offset

    def bind(starts: tuple[int, ...]) -> Callable[[], None]:
        return launch.bind(*addresses(starts))

    launch, addresses = launch._replace(arguments=()), _builder(places, address)
    return lambda buffers: _bound(bind, *[buffers[number].data_ptr() for number in used])()


@lru_cache(maxsize=8192)  # from step to step, most buffers come back at the same addresses
def _bound(bind: Callable[[tuple], Callable[[], None]], *starts: int) -> Callable[[], None]:
    return bind(starts)


def _allocate(make: Callable[[], Tensor], number: int, buffers: Buffers) -> None:
    buffers[number] = make()


def _call(op: Any, arguments: Builder, number: int | None, buffers: Buffers) -> None:
    args, kwargs = arguments(buffers)
    with torch._C._DisableAutocast():  # whatever autocast did to the op is on the tape
        result = op(*args, **kwargs)
    if number is not None:
        buffers[number] = result


class Tape(NamedTuple):
    """What `record` gives."""

    instructions: list[tuple[Instruction, list[int]]]  # each with the buffers to free after it
    result: Builder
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
        return self.result(buffers)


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
        result, given = self._tensors(result), [*enumerate(self.buffers[: self.given])]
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
            changed = self._tensor_place(args[0])  # before the op can change its shape
            self.instructions.append(partial(_call, op, self._tensors((args, kwargs)), None))
        result = op(*args, **kwargs)
        if not isinstance(result, Tensor) or result.device != self.device:  # such as a value for the host
            self.complete = False
        elif op is aten.resize_.default and self.complete:
            self.complete = changed.view is None and changed.buffer >= self.given
            self.buffers[changed.buffer] = _Buffer.of(result)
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
            self.instructions.append(partial(_allocate, partial(make, *new.view, new.dtype), number))
        else:
            self.instructions.append(partial(_call, op, self._tensors((args, kwargs)), number))
        self.buffers.append(new)

    def _note_launch(self, launch: Launch | None) -> None:
        def place(x: Any) -> Any:
            return self._place(x.data_ptr()) if isinstance(x, Tensor | Descriptor) else x

        if launch is None:
            self.complete = False
            return
        places = tree_map(place, (launch.descriptors, launch.arguments))
        used = [number for number, last in self.last_use.items() if last == len(self.instructions)]
        if self.complete:
            self.instructions.append(_launcher(launch, places, used))

    def _place(self, address: int) -> Place:
        """Where buffers have had the same memory in turn, it is the latest one's."""
        holders = [i for i, buffer in enumerate(self.buffers) if buffer.start <= address < buffer.end]
        if not holders:
            self.complete = False
            return Place(0, 0)
        self.last_use[holders[-1]] = len(self.instructions)
        return Place(holders[-1], address - self.buffers[holders[-1]].start)

    def _tensors(self, x: Any) -> Builder:
        return _builder(tree_map(self._tensor_place, x), _tensor_at)

    def _tensor_place(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        place, seen = self._place(x.data_ptr()), _Buffer.of(x)
        buffer = self.buffers[place.buffer]
        self.complete &= seen.dtype == buffer.dtype
        return place if seen == buffer else Place(place.buffer, place.offset, seen.view)

"""A tape: the allocations, launches and torch ops of one call, which can be played on other tensors.

The tape holds no tensor. It numbers the call's buffers, first those given and then each new one, and notes
every tensor as a place in one of them. Views therefore leave no trace. A buffer is freed after its last use.

A call gets no tape if it uses a tensor that is in no buffer, or an empty one; if a torch op gives anything
but one tensor on the device, or takes a buffer in another dtype; or if a launch takes Triton's ordinary path.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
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
    layout: tuple = ()  # its shape and strides, unless it is the buffer itself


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
        offset = buffer.storage_offset() + place.offset // buffer.element_size()
        return buffer.as_strided(*place.layout, offset)

    return view if place.layout else itemgetter(place.buffer)


def _launcher(launch: Launch, places: tuple, used: list[int]) -> Instruction:
    """`places` are those of the launch's descriptors and arguments, which lie in the buffers `used`."""

    def address(place: Place) -> Builder:
        index, offset = used.index(place.buffer), place.offset
        return lambda starts: starts[index] + offset

    def bind(starts: tuple[int, ...]) -> Callable[[], None]:
        return launch.bind(*addresses(starts))

    launch = launch._replace(arguments=())  # or the tape would keep their tensors alive
    addresses = _builder(places, address)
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
    """What a `Recorder` gives."""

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


class _Span:
    """The memory of a tensor, which it does not keep alive."""

    def __init__(self, x: Tensor) -> None:
        self.dtype, self.layout = x.dtype, (tuple(x.shape), x.stride())
        last = sum((size - 1) * stride for size, stride in zip(*self.layout, strict=True))
        self.start, self.storage = x.data_ptr(), StorageWeakRef(x.untyped_storage())
        self.end = self.start + ((last + 1) * x.element_size() if x.numel() else 0)

    def holds(self, address: int) -> bool:
        return self.start <= address < self.end and not self.storage.expired()

    def overlaps(self, other: "_Span") -> bool:
        return max(self.start, other.start) < min(self.end, other.end)


class Recorder(TorchDispatchMode):
    """Notes the torch ops and launches of its block, which start from the tensors `given`."""

    def __init__(self, given: list[Tensor]) -> None:
        super().__init__()
        self.buffers, self.given, self.device = [*map(_Span, given)], len(given), given[0].device
        self.overlaps = [
            (i, j, first.start - second.start)
            for i, first in enumerate(self.buffers)
            for j, second in enumerate(self.buffers[:i])
            if first.overlaps(second)
        ]
        self.instructions: list[Instruction] = []
        self.last_use: dict[int, int] = {}  # buffer -> instruction
        self.playable = True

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
        builder = self._tensors(result)
        freed = [[n for n, last in self.last_use.items() if last == i] for i in range(len(self.instructions))]
        instructions, made = [*zip(self.instructions, freed, strict=True)], len(self.buffers) - self.given
        return Tape(instructions, builder, made, self.overlaps) if self.playable else None

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        read = [_Span(x) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if op._schema.is_mutable:
            changed = self._tensor_place(args[0])  # before the op can change its shape
            self.instructions.append(partial(_call, op, self._tensors((args, kwargs)), None))
        result = op(*args, **kwargs)
        if not isinstance(result, Tensor) or result.device != self.device:
            self.playable = False
        elif op is aten.resize_.default:
            self.playable &= not changed.layout and changed.buffer >= self.given
            self.buffers[changed.buffer] = _Span(result)
        elif not any(span.holds(result.data_ptr()) for span in read):  # neither a view nor in place
            self.playable &= result.numel() > 0 and not op._schema.is_mutable
            self._note_new(op, args, kwargs, _Span(result))
        return result

    def _note_new(self, op: Any, args: tuple, kwargs: dict, new: _Span) -> None:
        number = len(self.buffers)
        self.last_use[number] = len(self.instructions)
        if op.overloadpacket in _ALLOCATIONS:  # as Inductor's code allocates, round the dispatcher
            make = getattr(torch._C._dynamo.guards, f"_empty_strided_{self.device.type}")
            self.instructions.append(partial(_allocate, partial(make, *new.layout, new.dtype), number))
        else:
            self.instructions.append(partial(_call, op, self._tensors((args, kwargs)), number))
        self.buffers.append(new)

    def _note_launch(self, launch: Launch | None) -> None:
        def place(x: Any) -> Any:
            return self._place(x.data_ptr()) if isinstance(x, Tensor | Descriptor) else x

        if launch is None:
            self.playable = False
            return
        places = tree_map(place, (launch.descriptors, launch.arguments))
        used = [number for number, last in self.last_use.items() if last == len(self.instructions)]
        if self.playable:
            self.instructions.append(_launcher(launch, places, used))

    def _place(self, address: int) -> Place:
        """Where the address lies, for the next instruction to use."""
        for number, buffer in enumerate(self.buffers):
            if buffer.holds(address):
                self.last_use[number] = len(self.instructions)
                return Place(number, address - buffer.start)
        self.playable = False
        return Place(0, 0)

    def _tensor_place(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        place, layout = self._place(x.data_ptr()), _Span(x).layout
        buffer = self.buffers[place.buffer]
        self.playable &= x.dtype == buffer.dtype
        is_buffer = place.offset == 0 and layout == buffer.layout
        return place if is_buffer else Place(place.buffer, place.offset, layout)

    def _tensors(self, x: Any) -> Builder:
        return _builder(tree_map(self._tensor_place, x), _tensor_at)

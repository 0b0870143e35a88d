"""One round trip of the tokens, in four stages, so that other work can run between them in both passes.

    send -> receive each chunk -> (the experts) -> reply for each chunk -> collect

Backward is the same trip with the gradients. Autograd runs the stages in reverse, so `collect` sends, `reply`
receives, `receive` replies and `send` collects.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_kernels.backends import get_backend, requested_backend
from moe_kernels.modules.parallel.late import LateGradients
from moe_kernels.modules.parallel.route import Route
from moe_kernels.ops.library import observed
from moe_kernels.ops.permutation import as_matrix, with_shape


class Cargo(NamedTuple):
    """Tokens with what travels beside them. Every tensor has a row for each token."""

    x: Tensor  # [T, H]. With `cast` it stays at home, and what arrives is a stand-in that takes its gradient.
    choices: Tensor  # [T, 2K]: the ids and the routing weights, in one float tensor to save a collective
    cast: Sequence[Tensor]  # x in 8 bits and its scales, as bytes; or nothing


def stand_in(x: Tensor, rows: int) -> Tensor:
    """Zeros like `rows` rows of `x`, that take no memory."""
    return x.new_zeros(()).expand(rows, x.shape[1])


class Wire:
    """The stages without autograd. It holds tensors only while they travel."""

    def __init__(self, route: Route, group: dist.ProcessGroup, like: Tensor) -> None:
        self.route, self.group = route, group
        self.kernels = get_backend(requested_backend(), like.device, like.dtype)
        ends = list(accumulate(map(sum, route.sent), initial=0))
        self.spans, self.rows = list(map(slice, ends, ends[1:])), ends[-1]
        self.arriving: dict[int, list[tuple[Tensor, Any]]] = {}
        self.home: list[Tensor] = []
        self.replies: list[Any] = []

    def send(self, tensors: Sequence[Tensor], chunks: Iterable[int]) -> None:
        """Pack each chunk's rows of the tensors `[T, N]`, and start them off in the order given."""
        tensors = [t.clone() if observed(t) else t for t in tensors]  # the kernels need plain memory
        for chunk in chunks:
            sent, received = self.route.sent[chunk], self.route.received[chunk]
            self.arriving[chunk] = []
            for tensor in tensors:
                rows = self.kernels.gather(tensor, self.route.tokens[self.spans[chunk]])
                out = rows.new_empty(sum(received), rows.shape[1])
                work = dist.all_to_all_single(out, rows, received, sent, self.group, async_op=True)
                self.arriving[chunk].append((out, work))

    def receive(self, chunk: int) -> list[Tensor]:
        """The rows sent here, in the order of their senders. On an accelerator only the stream waits."""
        arriving = self.arriving.pop(chunk)
        for _, work in arriving:
            work.wait()
        return [rows for rows, _ in arriving]

    def reply(self, chunk: int, *tensors: Tensor) -> None:
        """Start one row for each row received on its way back."""
        self.home = self.home or [rows.new_empty(self.rows, rows.shape[1]) for rows in tensors]
        splits = self.route.sent[chunk], self.route.received[chunk]
        for home, rows in zip(self.home, tensors, strict=True):
            out = home[self.spans[chunk]]
            self.replies.append(
                dist.all_to_all_single(out, rows.contiguous(), *splits, self.group, async_op=True)
            )

    def collect(self) -> list[Tensor]:
        """The sum of each token's replies."""
        (home, self.home), (replies, self.replies) = (self.home, []), (self.replies, [])
        for work in replies:
            work.wait()
        return [self.kernels.combine(rows, self.route.inverse, None) for rows in home]


class _Stage(torch.autograd.Function):
    """`forward()` gives the results, and `backward(*grads)` the gradients of `inputs`, or None for none."""

    @staticmethod
    def forward(ctx: Any, forward: Callable, backward: Callable, *inputs: Tensor) -> Any:
        ctx.stage, ctx.inputs = backward, len(inputs)
        return forward()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple:
        return None, None, *(ctx.stage(*grads) or [None] * ctx.inputs)


class Exchange:
    """The stages with autograd. Construction sends. Empty tensors link the stages in the graph.

    No backward function may refer to `self`, which holds those links: it and the graph would form a cycle.
    """

    def __init__(self, cargo: Cargo, route: Route, group: dist.ProcessGroup, late: LateGradients) -> None:
        x, choices, cast = cargo
        wire = self._wire = Wire(route, group, x)
        self._cargo, self._late = cargo, late
        self._replied: list[Tensor] = []

        def send() -> Tensor:
            wire.send([*(cast or [x]), choices], range(len(route.sent)))
            return x.new_empty(0)

        anchor = x.new_empty(0, requires_grad=route.trains)  # the others may wait for this rank in backward
        self._sent = _Stage.apply(send, lambda _: [*wire.collect(), None], x, choices, anchor)

    def receive(self, chunk: int) -> Cargo:
        """What all ranks sent here in this chunk."""
        wire, late = self._wire, self._late
        *parts, choices = wire.receive(chunk)
        x, cast = (stand_in(self._cargo.x, len(choices)), parts) if self._cargo.cast else (parts[0], [])

        def reply(d_x: Tensor, d_choices: Tensor) -> None:
            wire.reply(chunk, d_x, d_choices)
            late.compute()

        # Aliases, since a collective's handle may outlive the step, and would keep the graph with its result.
        x, choices = _Stage.apply(lambda: (x.detach(), choices.detach()), reply, self._sent)
        return Cargo(x, choices, cast)

    def reply(self, chunk: int, results: Tensor) -> None:
        """Start the chunk's results on their way home."""
        wire = self._wire
        wire.reply(chunk, results.detach())
        self._replied.append(
            _Stage.apply(partial(results.new_empty, 0), lambda _: wire.receive(chunk), results)
        )

    def collect(self, shape: torch.Size) -> Tensor:
        """Each of this rank's tokens' sum over its experts."""
        wire, late, chunks = self._wire, self._late, len(self._replied)

        def send(d_out: Tensor) -> None:
            late.begin()
            wire.send([as_matrix(d_out)], reversed(range(chunks)))

        return _Stage.apply(lambda: with_shape(wire.collect()[0], shape), send, *self._replied)

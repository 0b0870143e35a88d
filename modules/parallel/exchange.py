"""One round trip of the tokens, in four stages, so that other work can run between them in both passes.

    send -> receive each chunk -> (the experts) -> reply for each chunk -> collect

Backward is the same trip with the gradients. Autograd runs the stages in reverse, so `collect` sends, `reply`
receives, `receive` replies and `send` collects.
"""

from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from moe_kernels.backends import get_backend, requested_backend
from moe_kernels.backends.protocol import Backend
from moe_kernels.modules.parallel.cargo import Cargo
from moe_kernels.modules.parallel.late import LateGradients
from moe_kernels.modules.parallel.route import Route
from moe_kernels.ops.library import observed
from moe_kernels.ops.permutation import as_matrix, with_shape


class Wire:
    """The stages without autograd. It holds tensors only while they travel."""

    def __init__(self, route: Route, group: dist.ProcessGroup, kernels: Backend) -> None:
        self.route, self.group, self.kernels = route, group, kernels
        ends = list(accumulate(map(sum, route.sent), initial=0))
        self.spans, self.rows = list(map(slice, ends, ends[1:])), ends[-1]
        self.arriving: dict[int, tuple[Tensor, Any]] = {}
        self.home: list[Tensor] = []
        self.replies: list[Any] = []

    def send(self, by_token: Tensor, chunks: Iterable[int]) -> None:
        """Pack each chunk's rows of `by_token [T, N]`, and start them off in the order given."""
        if observed(by_token):  # such as a collective's result, which has no memory of its own
            by_token = by_token.clone()
        for chunk in chunks:
            sent, received = self.route.sent[chunk], self.route.received[chunk]
            rows = self.kernels.gather(by_token, self.route.tokens[self.spans[chunk]])
            out = rows.new_empty(sum(received), rows.shape[1])
            self.arriving[chunk] = (
                out,
                dist.all_to_all_single(out, rows, received, sent, self.group, async_op=True),
            )

    def receive(self, chunk: int) -> Tensor:
        """The rows sent here, in the order of their senders. On an accelerator only the stream waits."""
        rows, work = self.arriving.pop(chunk)
        work.wait()
        return rows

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


def _stage(results: Any, backward: Callable, *inputs: Tensor) -> Any:
    """Make `results` depend on `inputs`, whose gradients `backward(*grads)` gives, or None for none."""
    return _Stage.apply([results], backward, *inputs)  # in a list, or autograd would take them for inputs


class _Stage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: list, backward: Callable, *inputs: Tensor) -> Any:
        ctx.stage, ctx.inputs = backward, len(inputs)
        return results[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple:
        return None, None, *(ctx.stage(*grads) or [None] * ctx.inputs)


class Exchange:
    """The stages with autograd. Empty tensors link them in the graph.

    No backward function may refer to `self`, which holds those links: it and the graph would form a cycle.
    """

    def __init__(self, cargo: Cargo, group: dist.ProcessGroup, late: LateGradients) -> None:
        """Do what needs no route yet: while the host waits for one, the device runs out of work."""
        self._cargo, self._group, self._late = cargo, group, late
        self._kernels = get_backend(requested_backend(), cargo.x.device, cargo.x.dtype)
        self._replied: list[Tensor] = []
        with torch.no_grad():
            self._words = cargo.to_words()

    def send(self, route: Route) -> None:
        """Start all chunks off."""
        x, topk_weights, *_ = self._cargo
        wire = self._wire = Wire(route, self._group, self._kernels)
        wire.send(self._words, range(len(route.sent)))
        del self._words
        anchor = x.new_empty(0, requires_grad=route.trains)  # the others may wait for this rank in backward
        self._sent = _stage(x.new_empty(0), lambda _: [*wire.collect(), None], x, topk_weights, anchor)

    def receive(self, chunk: int) -> Cargo:
        """What all ranks sent here in this chunk."""
        wire, late = self._wire, self._late
        x, topk_weights, ids, cast = self._cargo.from_words(wire.receive(chunk))

        def reply(d_x: Tensor, d_topk_weights: Tensor) -> None:
            wire.reply(chunk, d_x, d_topk_weights)
            if chunk == 0:  # the last in backward: nothing else is left to hide its trip
                late.compute()

        x, topk_weights = _stage((x, topk_weights), reply, self._sent)
        return Cargo(x, topk_weights, ids, cast)

    def reply(self, chunk: int, results: Tensor) -> None:
        """Start the chunk's results on their way home."""
        wire = self._wire
        wire.reply(chunk, results.detach())
        self._replied.append(_stage(results.new_empty(0), lambda _: [wire.receive(chunk)], results))

    def collect(self, shape: torch.Size) -> Tensor:
        """Each of this rank's tokens' sum over its experts."""
        wire, late, chunks = self._wire, self._late, len(self._replied)

        def send(d_out: Tensor) -> None:
            late.begin()
            wire.send(as_matrix(d_out), reversed(range(chunks)))

        return _stage(with_shape(wire.collect()[0], shape), send, *self._replied)

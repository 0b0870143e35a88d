"""A differentiable all-to-all in two halves, so that other work can run between them in both passes."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable


class Transfer:
    """Send the first `sent[0]` rows of each tensor to rank 0, the next `sent[1]` to rank 1, and so on.

    Construction starts the transfer. In backward the halves swap roles: the gradients leave where `wait`
    stood, and are waited for where the transfer started.

    Args:
        received: the number of rows that come from each rank.
    """

    def __init__(
        self, tensors: Sequence[Tensor], sent: list[int], received: list[int], group: dist.ProcessGroup
    ) -> None:
        self._lanes = _Lane(sent, received, group), _Lane(received, sent, group)
        self._arriving = _Start.apply(*self._lanes, *tensors)

    def wait(self) -> tuple[Tensor, ...]:
        """The rows received, in the order of their senders' ranks."""
        return _Finish.apply(*self._lanes, *self._arriving)


class _Lane:
    """One direction of a transfer. It holds tensors only while they travel."""

    def __init__(self, sent: list[int], received: list[int], group: dist.ProcessGroup) -> None:
        self.sent, self.received, self.group = sent, received, group
        self.pending: list[tuple[Tensor, Any]] = []

    def start(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        for rows in tensors:
            out = rows.new_empty(sum(self.received), rows.shape[1])
            work = dist.all_to_all_single(
                out, rows.contiguous(), self.received, self.sent, self.group, async_op=True
            )
            self.pending.append((out, work))
        # Aliases: were autograd to mark the held tensors as outputs, they and the graph would form a cycle.
        return tuple(out.detach() for out, _ in self.pending)

    def wait(self) -> tuple[Tensor, ...]:
        pending, self.pending = self.pending, []
        for _, work in pending:
            work.wait()  # on an accelerator the stream waits, and the host goes on
        return tuple(out for out, _ in pending)


class _Start(Function):
    @staticmethod
    def forward(ctx: Any, there: _Lane, back: _Lane, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.back = back
        return there.start(tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *_: Tensor) -> tuple:
        return None, None, *ctx.back.wait()


class _Finish(Function):
    @staticmethod
    def forward(ctx: Any, there: _Lane, back: _Lane, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.back = back
        return there.wait()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple:
        ctx.back.start(grads)
        return None, None, *grads

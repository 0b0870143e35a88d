"""A router's loss, from its forward pass to the backward pass.

The gradient reaches a call by one of two roads. The latest call's loss is kept with its graph, and autograd
does the rest. Any other call (an earlier one of a layer that runs twice, or the recomputation under reentrant
checkpointing, whose first run builds no graph) finds it in `LossBook.grad`, where `collect` leaves it for the
length of the backward pass. It is there in time, because autograd runs later nodes first.
"""

import warnings
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

_after_backward = torch.autograd.Variable._execution_engine.queue_callback


def in_backward() -> bool:
    """A forward pass that runs now is checkpointing's recomputation."""
    return torch._C._current_graph_task_id() != -1


def _in_reentrant_checkpoint() -> bool:
    """Unlike `no_grad`, the forward of an `autograd.Function` switches forward-mode gradients off too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _graph_is_retained() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def _leave_grad(grad: Tensor, places: Sequence[Tensor]) -> None:
    """Through `.data`, because compiled code has saved the places for backward and checks their versions."""
    places = [place.data for place in places]
    torch._foreach_copy_(places, [grad.detach()] * len(places))
    _after_backward(partial(torch._foreach_zero_, places))


@torch.library.custom_op("moe_kernels::watch_loss", mutates_args=())
def _watch_op(total: Tensor, places: Sequence[Tensor]) -> Tensor:
    """Stands for a hook inside a compiled graph. As a plain copy it would be merged with its source."""
    return total.clone()


@torch.library.custom_op("moe_kernels::leave_loss_grad", mutates_args=())
def _leave_grad_op(grad: Tensor, places: Sequence[Tensor]) -> Tensor:
    _leave_grad(grad, places)
    return grad.clone()


@torch.library.custom_op("moe_kernels::find_loss_grad", mutates_args=())
def _find_grad_op(d_weights: Tensor, d_loss: Tensor, place: Tensor) -> Tensor:
    """`d_weights` is here only to stop the compiler from reading the place during the forward pass."""
    return torch.where(d_loss != 0, d_loss, place)


_watch_op.register_fake(lambda total, places: torch.empty_like(total))
_watch_op.register_autograd(
    lambda ctx, grad: (_leave_grad_op(grad, ctx.places), [None] * len(ctx.places)),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "places", inputs[1]),
)
_leave_grad_op.register_fake(lambda grad, places: torch.empty_like(grad))
_find_grad_op.register_fake(lambda d_weights, d_loss, place: d_loss + place)


class _Tie(torch.autograd.Function):
    """Passes on the routing weights and the loss, so that a backward pass to one also reaches the other."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, loss: Tensor, place: Tensor) -> tuple[Tensor, Tensor]:
        ctx.place, ctx.compiled = place, torch.compiler.is_compiling()
        if ctx.compiled:
            return weights.clone(), loss.clone()
        ctx.set_materialize_grads(False)
        return weights.detach(), loss.detach()

    @staticmethod
    def backward(ctx: Any, d_weights: Tensor, d_loss: Tensor | None) -> tuple[Tensor, Tensor, None]:
        if ctx.compiled:  # where an absent gradient arrives as zeros
            return d_weights, _find_grad_op(d_weights, d_loss, ctx.place), None
        return d_weights, ctx.place if d_loss is None else d_loss, None


class LossBook:
    """One router's losses. A call is open until `aux_loss` or a backward pass has seen it.

    Compiled code only writes here, since whatever it read would become a reason to recompile.

    Attributes:
        latest: the latest call's loss; after `close`, the sum over the calls that were open.
        open: the open calls' losses, by autograd node. A call whose result is thrown away leaves by itself.
        deferred: the sum over the open calls under reentrant checkpointing, which have no node.
        node: the latest call's node.
        compiled, reentrant: how the latest call ran.
        indirect: some call may need the second road.
        missed: the gradient is waiting for a recomputation.
    """

    def __init__(self, device: torch.device | str | None) -> None:
        self.grad = torch.zeros((), dtype=torch.float32, device=device)
        self.latest: Tensor | None = None
        self.open: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()
        self.deferred: Tensor | None = None
        self.node: weakref.ref | None = None
        self.compiled = self.reentrant = self.indirect = self.missed = False

    def __reduce__(self) -> tuple:
        """A copy or a pickle starts empty."""
        return LossBook, ("cpu",), {"grad": torch.zeros_like(self.grad)}

    def enter(self, weights: Tensor, loss: Tensor, training: bool) -> Tensor:
        """Enter one call's loss, and return the routing weights to go on with."""
        weights, loss = _Tie.apply(weights, loss, self.grad)
        self.enter_tied(loss, training)
        return weights

    def enter_tied(self, loss: Tensor, training: bool) -> None:
        """Enter a loss whose node also gives the routing weights, and reads `grad` as `_Tie` does."""
        self.missed = False
        if torch.compiler.is_compiling():
            # Dynamo cannot take a `Function`'s own output out of a checkpointed region.
            self.latest, self.node, self.compiled, self.indirect = loss.clone(), None, True, True
            self.reentrant = training and not torch.is_grad_enabled()
        elif not in_backward():
            self.latest, self.node, self.compiled, self.indirect = loss, None, False, False
            self.reentrant = training and _in_reentrant_checkpoint()
            if self.reentrant:
                self.deferred = loss if self.deferred is None else self.deferred + loss
            elif (node := loss.grad_fn) is not None:
                self.open[node], self.node = loss.detach(), weakref.ref(node)
                node.register_hook(partial(_release, weakref.ref(self), self.node))
        elif self.deferred is not None:
            self.close()

    def close(self) -> Tensor | None:
        """Sum the open calls into `latest`. A call without gradients counts only if there is no other."""
        if self.latest is None or not (self.open or self.reentrant or self.deferred is not None):
            return self.latest
        others = [loss for node, loss in self.open.items() if node is not self.latest.grad_fn]
        others += [] if self.deferred is None else [self.deferred]
        if self.latest.requires_grad:
            self.latest = sum(others, self.latest)
        elif others or (self.compiled and self.reentrant):
            self.latest = sum(others[1:], others[0] if others else self.latest).detach().requires_grad_()
        self.open.clear()
        self.deferred, self.indirect = None, self.indirect or bool(others)
        return self.latest


def _release(book_ref: weakref.ref, node_ref: weakref.ref, *_: object) -> None:
    """The backward pass has gone through a call: keep its loss for logging, and let its graph go."""
    if (book := book_ref()) is None or _graph_is_retained():
        return
    if book.node is node_ref:
        book.latest = book.close().detach()
    else:
        book.open.pop(node_ref(), None)


def _on_gradient(books: list[LossBook], recomputed: bool, grad: Tensor | None) -> None:
    """`recomputed`: the sum was taken inside the checkpoint, so no other recomputation is to come."""
    if grad is None:
        return
    _leave_grad(grad, [book.grad for book in books])
    for book in books:
        book.missed = book.reentrant and not (book.compiled or recomputed)
    _after_backward(partial(_on_finish, books, _graph_is_retained()))


def _on_finish(books: list[LossBook], retained: bool) -> None:
    for book in books:
        if book.compiled and book.latest is not None and not retained:  # it has no node to call `_release`
            book.latest = book.latest.detach().requires_grad_()
    if any(book.missed for book in books):
        warnings.warn(
            "aux_loss gave no gradient to a router that reentrant checkpointing did not recompute: "
            "add it to the main loss and call backward once",
            stacklevel=1,
        )


def collect(books: list[LossBook]) -> Tensor:
    """The sum of the books' losses, which hands its gradient to every call in them."""
    if all(book.latest is None for book in books):
        return torch.zeros_like(books[-1].grad) if books else torch.zeros(())
    books = [book for book in books if book.latest is not None]
    tracing = torch.compiler.is_compiling()
    if tracing and torch.is_grad_enabled() and any(book.reentrant for book in books):
        return torch.compiler.disable(collect)(books)
    losses: list = [book.latest if tracing else book.close() for book in books]
    *others, last = losses
    total = torch.stack([loss.to(last.device) for loss in losses]).sum() if others else last.clone()
    if total.requires_grad and tracing:
        return _watch_op(total, [book.grad for book in books])
    if total.requires_grad and any(book.indirect for book in books):
        total.register_hook(partial(_on_gradient, books, in_backward()))
    return total

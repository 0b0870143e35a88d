"""The routers' losses, from their calls to `aux_loss`, and its gradient back to the calls.

The sum has ordinary autograd edges to each router's last few calls. It has none to earlier calls, whose
graphs must be free to go, nor into a reentrant checkpoint, which builds no graph. Those calls are "indirect":
the sum leaves its gradient for them, and they fetch it when the backward pass gets to them. It is there in
time, because autograd runs later nodes first.

Compiled code may change no Python state inside a checkpoint. So it calls the same methods at run time,
through ops, and hands out its edge by adding the loss to a tensor in place.
"""

import itertools
import weakref
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from moe_kernels.modules.routing import engine
from moe_kernels.ops.library import host_op

KEPT_GRAPHS = 4  # so many passes that were thrown away can hold memory


@dataclass(eq=False)
class Calls:
    """Calls of one router that go into the same `aux_loss`."""

    value: Tensor  # the sum of their losses, without a graph
    step: int  # `RouterLosses.backward_passes` at the first of them
    nodes: list[int] = field(default_factory=list)  # how many of them each autograd node holds
    done: bool = False  # a backward pass has freed their graph
    read_by: int = 0  # the routers in the largest model whose `aux_loss` has seen them
    cut_by: int = 0  # `read_by` of the calls just before them, if a look rather than backward ended those
    indirect: set[int] = field(default_factory=set)  # the nodes to which the sum has no edge
    grad: Tensor | None = None  # the sum's gradient, during its backward pass
    waiting: Counter[int] = field(default_factory=Counter)  # by node, the calls that have yet to fetch it

    @property
    def is_open(self) -> bool:
        """No backward pass has ended them. A frozen router's calls have no node, so any ends them."""
        return not self.done and (bool(self.nodes) or self.step == RouterLosses.backward_passes)


class RouterLosses:
    """One router's losses. A copy or a pickle starts empty."""

    backward_passes = 0  # grows with each one through any router
    by_key: ClassVar[weakref.WeakValueDictionary] = weakref.WeakValueDictionary()
    _keys = itertools.count()

    def __init__(self, device: torch.device | str | None) -> None:
        self.key = next(self._keys)
        self.by_key[self.key] = self
        self.handle = torch.tensor(self.key, device="cpu")  # an int would compile each layer anew
        # The ops claim to write this, so that the compiler keeps them, and in order.
        self.order = torch.zeros((), dtype=torch.float32, device=device)
        self.edge = self.new_edge()  # compiled code adds its losses to this
        self.captured: list[Tensor] = []  # earlier edges, to which each replay of a CUDA graph still adds
        self.calls: Calls | None = None  # the latest with gradients
        self.latest: Calls | None = None  # the same, or one later call without gradients
        self.shown: Calls | None = None  # what `aux_loss` last gave
        self.unread: dict[int, Tensor] = {}  # by node, the losses of `calls` with their graphs
        self.read: list[Tensor] = []  # the same for `shown`
        self.has_indirect = False
        self.global_counts: list[tuple] = []  # for each call since `update_balance`: see `state._pool_op`
        self.recomputed: list[tuple[Tensor, Tensor]] = []  # values and graphs, for `aux_loss` in a checkpoint
        self.recomputing: tuple[Calls, int] | None = None  # a reentrant checkpoint's calls and node

    def __reduce__(self) -> tuple:
        return _empty_like, (self.order,)

    def new_edge(self) -> Tensor:
        """A float32 zero on the router's device."""
        return torch.zeros_like(self.order)

    def add(self, topk_weights: Tensor, loss: Tensor) -> Tensor:
        """Enter one call's loss, and return the routing weights to go on with."""
        grad_enabled = torch.is_grad_enabled()
        differentiable = grad_enabled and loss.requires_grad
        if not torch.compiler.is_compiling():
            if differentiable:
                topk_weights, loss = _Join.apply(topk_weights, loss, self)
            self.record(loss.detach(), loss if differentiable else None, grad_enabled)
        elif not engine.is_exporting():
            if differentiable:
                topk_weights, loss = _CompiledJoin.apply(topk_weights, loss, self.handle)
                self.edge.add_(loss)
            _record_op(self.order, self.handle, loss, self.edge, differentiable, grad_enabled)
        return topk_weights

    def record(self, value: Tensor, graph: Tensor | None, grad_enabled: bool, compiled: bool = False) -> None:
        """`graph` carries the loss's edge, or with `compiled` will once the running graph has returned."""
        if engine.in_backward():
            self.recomputed.append((value, value if graph is None else graph))
            engine.after_backward(self.recomputed.clear)
            self.recomputing = self._reach() or self.recomputing
            if self.recomputing and grad_enabled and graph is None:  # frozen: it needs no gradient
                self.recomputing[0].waiting[self.recomputing[1]] -= 1
            return
        if compiled or not grad_enabled:
            node = engine.enclosing_node()
        else:
            node = None if graph is None else graph.grad_fn
        if not grad_enabled and (node is None or engine.is_compiled(node)):
            self.latest = Calls(value, self.backward_passes, done=True)
            return
        calls = self.calls if self.calls and self.calls.is_open else None
        if calls and not calls.read_by:
            calls.value = calls.value + value
        else:
            calls = Calls(value, self.backward_passes, cut_by=calls.read_by if calls else 0)
            self.unread, self.read = {}, []
        self.calls = self.latest = calls
        if node is not None:
            self._attach(calls, node, graph)
        self.has_indirect = bool(calls.indirect)

    def _attach(self, calls: Calls, node: Any, graph: Tensor | None) -> None:
        """Note that the autograd `node` holds the latest of `calls`."""
        owner, number = node.metadata.get(self.key, (None, 0))
        if owner is calls:
            calls.nodes[number] += 1
            return
        number = len(calls.nodes)
        node.metadata[self.key] = calls, number
        calls.nodes.append(1)
        if graph is None:
            calls.indirect.add(number)
        else:
            self.unread[number] = graph
        if len(self.unread) > KEPT_GRAPHS:
            calls.indirect.add(oldest := min(self.unread))
            del self.unread[oldest]

    def _reach(self) -> tuple[Calls, int] | None:
        """The calls and the number of the node that the backward pass is at. Their graphs are let go."""
        node = engine.current_node()
        found = None if node is None else node.metadata.get(self.key)
        if found and not engine.graph_is_retained():
            found[0].done = True
            RouterLosses.backward_passes += 1
            if found[0] is self.calls:
                self.unread, self.read, self.has_indirect = {}, [], False
                if self.edge.requires_grad:  # a call that followed `aux_loss` in a compiled graph
                    self.edge = self.new_edge()
        return found

    def gradient(self, d_loss: Tensor | None) -> Tensor | None:
        """The gradient of the call that the backward pass is at, given what its edge has brought."""
        self.recomputed.clear()
        calls, node = self._reach() or self.recomputing or (None, 0)
        if calls is None or calls.grad is None or node not in calls.indirect:
            return d_loss
        calls.waiting[node] -= 1
        return calls.grad if d_loss is None else d_loss + calls.grad


def _empty_like(tensor: Tensor) -> RouterLosses:
    return RouterLosses(tensor.device)


class _Join(torch.autograd.Function):
    """Passes on the routing weights and the loss, so that a backward pass to one also reaches the other."""

    @staticmethod
    def forward(ctx: Any, topk_weights: Tensor, loss: Tensor, losses: RouterLosses) -> tuple[Tensor, Tensor]:
        ctx.losses = weakref.ref(losses)  # which holds this node
        ctx.set_materialize_grads(False)
        return topk_weights.detach(), loss.detach()

    @staticmethod
    def backward(ctx: Any, d_weights: Tensor | None, d_loss: Tensor | None) -> tuple:
        losses = ctx.losses()
        return d_weights, d_loss if losses is None else losses.gradient(d_loss), None


class _CompiledJoin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, topk_weights: Tensor, loss: Tensor, handle: Tensor) -> tuple[Tensor, Tensor]:
        ctx.handle = handle
        return topk_weights.clone(), loss.clone()

    @staticmethod
    def backward(ctx: Any, d_weights: Tensor, d_loss: Tensor) -> tuple:
        return d_weights, _gradient_op(ctx.handle, d_loss, d_weights), None


class _Sum(torch.autograd.Function):
    """Gives `value` edges to the `graphs`, and leaves its gradient for the indirect calls of `groups`."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, groups: list[Calls], *graphs: Tensor) -> Tensor:
        ctx.groups, ctx.devices = groups, [graph.device for graph in graphs]
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        for calls in ctx.groups:
            mine = grad.to(calls.value.device)
            calls.grad = mine if calls.grad is None else calls.grad + mine
            calls.waiting = Counter({node: calls.nodes[node] for node in calls.indirect})
        engine.after_backward(partial(_check_fetched, ctx.groups))
        return None, None, *(grad.to(device) for device in ctx.devices)


def _check_fetched(groups: list[Calls]) -> None:
    for calls in groups:
        calls.grad = None
    if any(count > 0 for calls in groups for count in calls.waiting.values()):
        raise RuntimeError(
            "aux_loss counts a router's call that this backward pass did not reach, so it has no gradient. "
            "Add aux_loss to the loss of the passes that it covers and call backward once, and run passes "
            "that you do not train on under torch.no_grad(), outside any reentrant checkpoint"
        )


def _is_cut(routers: list[RouterLosses]) -> bool:
    """Whether the sum that was just read lacks calls, because `aux_loss` of fewer routers took them."""
    return any(router.shown and 0 < router.shown.cut_by < len(routers) for router in routers)


def _refuse_cut(*_: Tensor) -> None:
    raise RuntimeError(
        "aux_loss of the model lacks a router's earlier calls, because aux_loss of a part of it was taken "
        "before that router ran again. Look at the parts after the last forward pass"
    )


def _total(values: list[Tensor], routers: list[RouterLosses]) -> Tensor:
    if not values:
        return routers[-1].new_edge()
    return torch.stack([value.to(routers[-1].order.device) for value in values]).sum()


def _read(routers: list[RouterLosses]) -> Tensor:
    """Decide what `aux_loss` covers, which becomes each router's `shown` and `read`, and return its value."""

    def unseen(calls: Calls | None) -> Calls | None:
        return calls if calls and calls.read_by < len(routers) else None

    chosen = [unseen(router.calls) if router.calls and router.calls.is_open else None for router in routers]
    if not any(chosen):
        chosen = [unseen(router.latest) for router in routers]
        newest = max((calls.step for calls in chosen if calls), default=0)
        chosen = [calls if calls and calls.step == newest else None for calls in chosen]
    is_new = any(chosen)
    for router, calls in zip(routers, chosen, strict=True):
        if is_new and calls is not router.shown:
            router.shown, router.read, router.unread = calls, list(router.unread.values()), {}
        for seen in filter(None, (router.calls, router.latest)):
            seen.read_by = max(seen.read_by, len(routers))
    return _total([router.shown.value for router in routers if router.shown], routers)


def collect(routers: list[RouterLosses]) -> Tensor:
    """`aux_loss` over these routers."""
    if torch.compiler.is_compiling():
        if any(router.has_indirect for router in routers):
            return torch.compiler.disable(collect)(routers)
        return _collect_in_graph(routers)
    groups, is_cut = [], False
    if engine.in_backward():
        pairs = [router.recomputed.pop() for router in routers for _ in range(len(router.recomputed))]
        value, graphs = _total([pair[0] for pair in pairs], routers), [pair[1] for pair in pairs]
    else:
        value, graphs = _read(routers), [graph for router in routers for graph in router.read]
        groups = [r.shown for r in routers if r.shown and r.shown.indirect and not r.shown.done]
        is_cut = _is_cut(routers)
        for router in routers:
            if router.edge.requires_grad:  # a call that followed `aux_loss` in the same compiled graph
                graphs = [graph for graph in graphs if graph is not router.edge] + [router.edge]
                router.edge = router.new_edge()
    total = _Sum.apply(value.requires_grad_(bool(groups)), groups, *graphs)
    if is_cut and total.requires_grad:  # it may be logged, but not trained on
        total.register_hook(_refuse_cut)
    return total


def _collect_in_graph(routers: list[RouterLosses]) -> Tensor:
    """The value comes from `_read` at run time, and the edges are traced."""
    value = _read_op([router.order for router in routers], [router.handle for router in routers])
    unread = [[graph for graph in (*r.unread.values(), r.edge) if graph.requires_grad] for r in routers]
    if any(unread):
        for router, graphs in zip(routers, unread, strict=True):
            router.read, router.unread = [_total(graphs, routers)] if graphs else [], {}
            router.edge = _new_edge_op(router.handle, router.order)
    edges = _total([graph for router in routers for graph in router.read], routers)
    return value + (edges - edges.detach())


@host_op("record_router_loss", mutates=("order",), fake=lambda *_: None)
def _record_op(
    order: Tensor, handle: Tensor, loss: Tensor, edge: Tensor, differentiable: bool, grad_enabled: bool
) -> None:
    losses, graph = RouterLosses.by_key[int(handle)], None
    if edge.is_cuda and torch.cuda.is_current_stream_capturing():
        losses.captured.append(losses.edge.data)
    if differentiable:  # a back end that runs the ops one by one has left the loss its own graph
        graph, losses.edge = loss if loss.requires_grad else losses.edge, losses.new_edge()
    if graph is loss:
        engine.forget_writes(edge)
    losses.record(loss.detach().clone(), graph, grad_enabled, differentiable and graph is not loss)


@host_op("router_loss_gradient", fake=lambda handle, d_loss, d_weights: torch.empty_like(d_loss))
def _gradient_op(handle: Tensor, d_loss: Tensor, d_weights: Tensor) -> Tensor:
    """`d_weights` keeps the compiler from moving this into the forward pass."""
    losses = RouterLosses.by_key.get(int(handle))
    return (d_loss if losses is None else losses.gradient(d_loss)).to(d_loss.dtype, copy=True)  # type: ignore[union-attr]


@host_op("read_router_losses", mutates=("orders",), fake=lambda orders, _: torch.empty_like(orders[-1]))
def _read_op(orders: list[Tensor], handles: list[Tensor]) -> Tensor:
    routers = [RouterLosses.by_key[int(handle)] for handle in handles]
    for router in routers:
        router.has_indirect = False  # the graph was traced with an edge to every call
    value = _read(routers)
    if _is_cut(routers):
        _refuse_cut()
    return value.to(orders[-1].dtype)


@host_op("new_router_edge", fake=lambda handle, order: torch.empty_like(order))
def _new_edge_op(handle: Tensor, order: Tensor) -> Tensor:
    """An op, so that the tensor is not in the memory of a CUDA graph, which the next replay overwrites."""
    return RouterLosses.by_key[int(handle)].new_edge()

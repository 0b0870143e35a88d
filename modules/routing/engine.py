"""What the routers ask of autograd's engine. They use its private interface only here."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

after_backward = torch.autograd.Variable._execution_engine.queue_callback
current_node: Callable[[], Any] = torch._C._current_autograd_node
graph_is_retained = torch._C._autograd._get_current_graph_task_keep_graph


def in_backward() -> bool:
    """A forward pass that runs now is checkpointing's recomputation."""
    return torch._C._current_graph_task_id() != -1


def is_exporting() -> bool:
    """In torch 2.11 the compiler takes `torch.compiler.is_exporting()` for True in any graph."""
    return torch.compiler._is_exporting_flag


def enclosing_node() -> Any:
    """The node of the `autograd.Function` whose forward is running and will get a backward pass, or None.

    That is a compiled graph's or a reentrant checkpoint's. Inside either, gradients are off as under
    `no_grad`, and only the `ctx` on the stack shows the difference.
    """
    nodes = [] if torch._C._is_fwd_grad_enabled() else _running("forward")  # off inside a Function
    return next((node for node in nodes if node.next_functions), None)


def _running(method: str) -> list[Any]:
    """The nodes of the `autograd.Function`s that are in this method now, innermost first."""
    frame, found = inspect.currentframe().f_back, []  # type: ignore[union-attr]
    while frame is not None:
        if frame.f_code.co_name == method and (names := frame.f_code.co_varnames) and names[0] != "self":
            found.append(frame.f_locals.get(names[0]))
        frame = frame.f_back
    return [ctx for ctx in found if isinstance(ctx, torch.autograd.function.BackwardCFunction)]


def is_compiled(node: Any) -> bool:
    """Whether `enclosing_node` found a compiled graph's."""
    return hasattr(node._forward_cls, "_aot_id")


def position() -> int:
    """How many nodes the forward passes had made when the work that runs now was first done."""
    node = [current_node(), *_running("backward")][-1] if in_backward() else enclosing_node()
    return torch.autograd._get_sequence_nr() if node is None else node._sequence_nr()


def forget_writes(tensor: Tensor) -> None:
    """Hide in-place writes from a checkpoint that has saved `tensor` but does not need its value."""
    torch._C._autograd._unsafe_set_version_counter((tensor,), (0,))

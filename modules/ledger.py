"""What a router remembers between calls: its loss until the backward pass, and its counts until they are read.

The loss's gradient reaches a call by one of two roads. The latest call's loss is kept with its graph, and
autograd does the rest. Any other call (an earlier one of a layer that runs twice, or the recomputation under
reentrant checkpointing, whose first run builds no graph) finds it in `Ledger.loss_grad`, where `aux_loss`
leaves it for the length of the backward pass. It is there in time, because autograd runs later nodes first.
"""

import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn


def _in_backward() -> bool:
    """A forward pass that runs now is checkpointing's recomputation."""
    return torch._C._current_graph_task_id() != -1


def _in_reentrant_checkpoint() -> bool:
    """Unlike `no_grad`, the forward of an `autograd.Function` switches forward-mode gradients off too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


@torch.library.custom_op("moe_kernels::count_once", mutates_args=("totals",))
def _count_once(totals: Tensor, counts: Tensor) -> None:
    """An op, so that compiled code too asks at run time whether it is being recomputed."""
    if not _in_backward():
        totals.add_(counts)


class _Tie(torch.autograd.Function):
    """Passes the routing weights and the loss through, so that a backward pass to one also reaches the other."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, loss: Tensor, loss_grad: Tensor) -> tuple[Tensor, Tensor]:
        ctx.loss_grad = loss_grad
        return weights.clone(), loss.clone()

    @staticmethod
    def backward(ctx: Any, d_weights: Tensor, d_loss: Tensor) -> tuple[Tensor, Tensor, None]:
        return d_weights, torch.where(d_loss != 0, d_loss, ctx.loss_grad), None


class Ledger(nn.Module):
    """One router's losses and counts.

    Its tensors are no buffers: they differ between ranks, and DDP would overwrite them with rank 0's.

    Attributes:
        counts: `[3, E]` int64. The slots that chose each expert since `update_balance`; the same since
            `routing_statistics`; and the rows that each expert got since then.
    """

    def __init__(self, num_experts: int, device: torch.device | str | None) -> None:
        super().__init__()
        self.counts = torch.zeros(3, num_experts, dtype=torch.int64, device=device)
        self.loss_grad = torch.zeros((), dtype=torch.float32, device=device)
        self.__dict__.update(self._no_losses())

    @staticmethod
    def _no_losses() -> dict[str, Any]:
        return {"latest": None, "waiting": weakref.WeakKeyDictionary(), "deferred": None, "read": False}

    def reset_parameters(self) -> None:
        """Forget everything."""
        self.counts.zero_()
        self.__dict__.update(self._no_losses())

    def count(self, chosen: Tensor, load: Tensor) -> None:
        """Enter one call's `[E]` slots per expert, before and after drops."""
        if self.training:
            self._move(chosen.device)
            _count_once(self.counts, torch.stack([chosen, chosen, load]))

    def enter(self, weights: Tensor, loss: Tensor) -> Tensor:
        """Enter one call's loss, and return the routing weights to go on with."""
        self._move(loss.device)
        weights, loss = _Tie.apply(weights, loss, self.loss_grad)
        self.latest = loss
        return weights

    def _move(self, device: torch.device) -> None:
        """Follow the parameters, which FSDP and `load_state_dict(assign=True)` move behind a module's back."""
        if self.counts.device != device:
            self.counts = (
                torch.zeros_like(self.counts, device=device)
                if self.counts.is_meta
                else self.counts.to(device)
            )
            self.loss_grad = torch.zeros_like(self.loss_grad, device=device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._move(fn(self.counts).device)
        return self


def aux_loss(model: nn.Module) -> Tensor:
    """The weighted router losses of the last forward pass, summed over the layers."""
    losses = [m.latest for m in model.modules() if isinstance(m, Ledger) and m.latest is not None]
    return sum(losses, torch.zeros(()))

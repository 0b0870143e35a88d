"""What a router remembers between calls: its loss until the backward pass, its counts until they are read."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from moe_kernels.modules.routing.loss_book import LossBook, collect, in_backward
from moe_kernels.modules.settings import check_model


def _add_once(totals: Tensor, amounts: Tensor) -> None:
    if not in_backward():
        totals.add_(amounts)


def _pool(totals: Tensor, amounts: Tensor) -> Tensor:
    """Through `.data`: a compiled checkpoint saves `totals` for backward, and would check its version."""
    _add_once(totals.data, amounts)
    return totals.clone()


# Ops, so that compiled code too asks at run time whether it is being recomputed.
_add_once_op = torch.library.custom_op("moe_kernels::add_once", _add_once, mutates_args=("totals",))
_pool_op = torch.library.custom_op("moe_kernels::pool", _pool, mutates_args=())
_pool_op.register_fake(torch.add)


class Ledger(nn.Module):
    """One router's losses and counts. Only calls in training mode are counted.

    Its tensors are not buffers: they differ between ranks, and DDP would overwrite them with rank 0's.

    Attributes:
        counts: `[3, E]` int64. The slots that chose each expert since `update_balance`; the same since
            `routing_statistics`; and the rows that each expert got since then.
        pooled: `[E]` int64. The first row of `counts` again, for the global loss to read.
        targets: `[E + 1]` float32. Since `update_balance`, the sum of the biases that the quantile rule
            asked for, each times its number of tokens; and last, that number.
    """

    def __init__(self, num_experts: int, device: torch.device | str | None) -> None:
        super().__init__()
        self.counts = torch.zeros(3, num_experts, dtype=torch.int64, device=device)
        self.pooled = torch.zeros(num_experts, dtype=torch.int64, device=device)
        self.targets = torch.zeros(num_experts + 1, dtype=torch.float32, device=device)
        self.losses = LossBook(device)

    def reset_parameters(self) -> None:
        """Forget everything."""
        self.end_step()
        self.counts.zero_()
        self.losses = LossBook(self.counts.device)

    def end_step(self) -> None:
        """Forget what `update_balance` has used."""
        for totals in (self.counts[0], self.pooled, self.targets):
            totals.zero_()

    def add_counts(self, chosen: Tensor, load: Tensor) -> None:
        """Enter one call's `[E]` slots for each expert, before and after drops."""
        self._add(self.counts, chosen if load is chosen else torch.stack([chosen, chosen, load]))

    def pool(self, chosen: Tensor) -> Tensor:
        """Enter one call's `[E]` slots in the global batch, and return this rank's slots in it so far."""
        return _pool_op(self.pooled, chosen)

    def add_target(self, bias: Tensor, tokens: Tensor) -> None:
        """Enter the `[E]` bias that would have evened out one call's load."""
        self._add(self.targets, torch.cat([bias, bias.new_ones(1)]) * tokens)

    def _add(self, totals: Tensor, amounts: Tensor) -> None:
        if self.training:
            (_add_once_op if torch.compiler.is_compiling() else _add_once)(totals, amounts)

    def follow(self, device: torch.device) -> None:
        """Move to `device`. Each call asks, since FSDP and loaders move only parameters and buffers."""
        if self.counts.device != device:
            with torch.inference_mode(False):
                self.counts, self.pooled, self.targets, self.losses.grad = (
                    torch.zeros_like(t, device=device) if t.is_meta else t.to(device)
                    for t in (self.counts, self.pooled, self.targets, self.losses.grad)
                )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.follow(fn(self.counts).device)
        return self


def aux_loss(model: nn.Module) -> Tensor:
    """The weighted router losses of `model`'s last forward pass, summed. Add it to the loss of that pass.

    A layer that ran more than once counts each time. Without any router loss the result is 0.
    """
    check_model(model)
    return collect([module.losses for module in model.modules() if isinstance(module, Ledger)])

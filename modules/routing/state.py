"""What a router keeps between calls: its losses until the backward pass, its counts until they are read."""

from collections.abc import Callable
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_kernels.modules.routing import engine
from moe_kernels.modules.routing.aux_loss import RouterLosses, collect
from moe_kernels.modules.routing.losses import balance
from moe_kernels.modules.settings import check_model
from moe_kernels.ops.library import host_op

CALLS_IN_FLIGHT = 1024  # the most of one router's that can wait for a recomputation with the global loss


def _add_once(totals: Tensor, amounts: Tensor) -> None:
    if not engine.in_backward():
        totals.add_(amounts)


_add_once_op = host_op("add_once", lambda *_: None, mutates=("totals",))(_add_once)


@host_op("pool_counts", lambda handle, pooled, counts, *_: torch.empty_like(counts))
def _pool_op(
    handle: Tensor,
    pooled: Tensor | None,
    counts: Tensor,
    prob_sums: Tensor,
    group: str | None,
    grad_enabled: bool,
) -> Tensor:
    """A recomputation must get what its first run got, and finds that run by its `prob_sums`."""
    history, position = RouterLosses.by_key[int(handle)].global_counts, engine.position()
    if not engine.in_backward():
        totals = counts.clone()
        if pooled is not None:
            totals[:-2] = pooled.data.add_(counts[:-2])
            if group is not None:
                dist.all_reduce(totals, group=dist.distributed_c10d._resolve_process_group(group))  # type: ignore[arg-type]
        if grad_enabled or engine.enclosing_node():
            history[:] = [*history[1 - CALLS_IN_FLIGHT :], (position, prob_sums.clone(), totals.clone())]
        return totals
    if not history:
        raise RuntimeError("update_balance must come after backward: checkpointing needs the step's counts")
    if len(history) == CALLS_IN_FLIGHT and all(call[0] > position for call in history):
        raise RuntimeError(
            f"with global_balance_loss and checkpointing, at most {CALLS_IN_FLIGHT} calls of a router can "
            "wait for their backward pass"
        )
    # Calls on equal tokens tie, and then the last one up to this position wins.
    _, sums, found = zip(*sorted(history, key=lambda call: (call[0] > position, -call[0])), strict=True)
    nearest = (torch.stack(sums) - prob_sums).abs().sum(1).nan_to_num(torch.inf).argmin(0, keepdim=True)
    return torch.stack(found).index_select(0, nearest)[0]


class RouterState(nn.Module):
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
        self.losses = RouterLosses(device)

    def reset_parameters(self) -> None:
        """Forget everything."""
        self.end_step()
        self.counts.zero_()
        self.losses = RouterLosses(self.counts.device)

    def end_step(self) -> None:
        """Forget what `update_balance` has used."""
        for totals in (self.counts[0], self.pooled, self.targets):
            totals.zero_()
        self.losses.global_counts = []

    def add_counts(self, chosen: Tensor, load: Tensor) -> None:
        """Enter one call's `[E]` slots for each expert, before and after drops."""
        self._add(self.counts, chosen if load is chosen else torch.stack([chosen, chosen, load]))

    def add_target(self, bias: Tensor, tokens: Tensor) -> None:
        """Enter the `[E]` bias that would have evened out one call's load."""
        self._add(self.targets, torch.cat([bias, bias.new_ones(1)]) * tokens)

    def _add(self, totals: Tensor, amounts: Tensor) -> None:
        if self.training:
            (_add_once_op if torch.compiler.is_compiling() else _add_once)(totals, amounts)

    def global_balance(self, prob_sums: Tensor, counts: Tensor, tokens: Tensor, group: str | None) -> Tensor:
        """The balance loss with f from the step's calls on the named group's ranks (arXiv 2501.11873).

        The ranks' mean is their joint batch's loss. Only training pools: they need not evaluate in step.
        """
        counts = torch.cat([counts, tokens[None], counts.new_ones(1)])  # the 1 counts the ranks
        pooled = self.pooled if self.training else None
        totals = _pool_op(
            self.losses.handle, pooled, counts, prob_sums.detach(), group, torch.is_grad_enabled()
        )
        return balance(prob_sums, totals[:-2], totals[-2]) * totals[-1]

    def follow(self, device: torch.device) -> None:
        """Move to `device`. Each call asks, since FSDP and loaders move only parameters and buffers."""
        if self.counts.device != device:
            with torch.inference_mode(False):
                self.counts, self.pooled, self.targets = (
                    torch.zeros_like(t, device=device) if t.is_meta else t.to(device)
                    for t in (self.counts, self.pooled, self.targets)
                )
                self.losses = RouterLosses(device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.follow(fn(self.counts).device)
        return self


def aux_loss(model: nn.Module) -> Tensor:
    """The sum of the router losses of the calls with gradients since the last `aux_loss` or backward.

    Without such calls it gives the latest losses, for logging; and 0 for a model that has none.
    """
    check_model(model)
    routers = [module.losses for module in model.modules() if isinstance(module, RouterState)]
    return collect(routers) if routers else torch.zeros(())

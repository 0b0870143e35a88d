"""What the counts are for: the loss-free bias step, and statistics for logging."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_kernels.modules.ledger import Ledger
from moe_kernels.modules.router import TopKRouter


class RoutingStatistics(NamedTuple):
    """One layer's routing, as tensors on its device. The ratios are 0 if it saw no tokens.

    Attributes:
        load: `[E]` int64, the rows that each expert got.
        imbalance: the highest load over the mean load: 1 when even.
        dropped: the share of the chosen slots that were dropped.
        entropy: of the load, in nats: `log(E)` when even.
    """

    load: Tensor
    imbalance: Tensor
    dropped: Tensor
    entropy: Tensor


def _sum_over_ranks(counts: list[Tensor], group: "dist.ProcessGroup | None") -> list[Tensor]:
    """All layers' counts in one collective."""
    if not counts:
        return []
    joined = torch.cat([part.flatten().to(counts[0].device) for part in counts])
    dist.all_reduce(joined, group=group)
    totals = joined.split([part.numel() for part in counts])
    return [total.view_as(part).to(part.device) for total, part in zip(totals, counts, strict=True)]


@torch.no_grad()
def update_balance(model: nn.Module, group: "dist.ProcessGroup | None" = None) -> None:
    """End an optimizer step: move each selection bias by its router's `bias_step`, towards an even load.

    The method is DeepSeek's loss-free balancing (arXiv 2408.15664). The global batch ends here too.

    Args:
        group: the ranks whose counts are summed, which must all make this call. By default the router's
            `process_group`, or else all ranks.
    """
    routers = [module for module in model.modules() if isinstance(module, TopKRouter)]
    moving = [router for router in routers if router.bias_step]
    groups = [group or router.process_group for router in moving]
    for ranks in dict.fromkeys(groups):
        members = [router for router, its in zip(moving, groups, strict=True) if its is ranks]
        counts = [router.ledger.counts[0].to(router.selection_bias.device) for router in members]
        if ranks is not None:
            counts = _sum_over_ranks(counts, ranks)
        for router, chosen in zip(members, counts, strict=True):
            router.selection_bias.add_((chosen.sum() - len(chosen) * chosen).sign(), alpha=router.bias_step)
    for router in routers:
        router.ledger.counts[0].zero_()


def routing_statistics(
    model: nn.Module, group: "dist.ProcessGroup | None" = None, *, reset: bool = True
) -> dict[str, RoutingStatistics]:
    """Each router's statistics, over the calls in training mode since the last reset. No wait for the device.

    Args:
        group: the ranks whose counts are summed, which must all make this call. By default this rank alone.
        reset: start counting afresh.

    Returns:
        The statistics by the router's name in `model`, such as "blocks.0.mlp.router".
    """
    ledgers = {}
    for name, module in model.named_modules():
        if isinstance(ledger := module._modules.get("ledger"), Ledger):
            ledgers[name if isinstance(module, TopKRouter) else f"{name}.router".lstrip(".")] = ledger
    counts = [ledger.counts[1:].clone() for ledger in ledgers.values()]
    if group is not None:
        counts = _sum_over_ranks(counts, group)
    if reset:
        for ledger in ledgers.values():
            ledger.counts[1:].zero_()
    return {name: _summarise(*pair) for name, pair in zip(ledgers, counts, strict=True)}


def _summarise(chosen: Tensor, load: Tensor) -> RoutingStatistics:
    shares = load / load.sum().clamp(min=1)
    return RoutingStatistics(
        load=load,
        imbalance=shares.max() * len(load),
        dropped=(chosen - load).clamp(min=0).sum() / chosen.sum().clamp(min=1),
        entropy=-torch.xlogy(shares, shares).sum(),
    )

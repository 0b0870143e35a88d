"""What the counts are for: the loss-free bias step, and statistics for logging."""

from collections import defaultdict
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_kernels.modules.routing.router import TopKRouter
from moe_kernels.modules.routing.state import RouterState
from moe_kernels.modules.settings import check_model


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
    """All layers' counts in one collective, or without a group as they are."""
    if group is None or not counts:
        return counts
    joined = torch.cat([part.flatten().to(counts[0].device) for part in counts])
    dist.all_reduce(joined, group=group)
    totals = joined.split([part.numel() for part in counts])
    return [total.view_as(part).to(part.device) for total, part in zip(totals, counts, strict=True)]


@torch.no_grad()
def update_balance(model: nn.Module, group: "dist.ProcessGroup | None" = None) -> None:
    """End an optimizer step: move each selection bias towards an even load, and start a new global batch.

    The default rule is DeepSeek's loss-free balancing (arXiv 2408.15664).

    Args:
        group: the ranks whose counts are summed, which must all make this call. By default the router's
            `process_group`, or else all ranks.
    """
    check_model(model)
    routers = [module for module in model.modules() if isinstance(module, TopKRouter)]
    alike = defaultdict(list)  # routers that can share one collective
    for router in routers:
        router.follow(router.selection_bias.device)
        if router.bias_step:
            alike[router.process_group if group is None else group, router.bias_rule].append(router)
    for (ranks, rule), members in alike.items():
        sums = [
            router.router_state.counts[0] if rule == "sign" else router.router_state.targets
            for router in members
        ]
        for router, total in zip(members, _sum_over_ranks(sums, ranks), strict=True):
            bias = router.selection_bias
            if rule == "sign":
                bias.add_((total.sum() - len(total) * total).sign(), alpha=router.bias_step)
            else:
                target = total[:-1] / total[-1]
                bias.lerp_(torch.where(total[-1] > 0, target - target.mean(), bias), router.bias_step)
    for router in routers:
        router.router_state.end_step()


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
    check_model(model)
    states: dict[str, RouterState] = {}
    for name, module in model.named_modules():
        state = module._modules.get("router_state")  # a layer keeps it for other routers
        if isinstance(state, RouterState):
            router_name = name if isinstance(module, TopKRouter) else f"{name}.router".lstrip(".")
            states.setdefault(router_name, state)
    counts = _sum_over_ranks([state.counts[1:].clone() for state in states.values()], group)
    if reset:
        for state in states.values():
            state.counts[1:].zero_()
    return {name: _summarise(*pair) for name, pair in zip(states, counts, strict=True)}


def _summarise(chosen: Tensor, load: Tensor) -> RoutingStatistics:
    shares = load / load.sum().clamp(min=1)
    return RoutingStatistics(
        load=load,
        imbalance=shares.max() * len(load),
        dropped=(chosen - load).clamp(min=0).sum() / chosen.sum().clamp(min=1),
        entropy=-torch.xlogy(shares, shares).sum(),
    )

"""Tokens to the ranks that hold their experts, and the results back.

A token goes to a rank once, however many of its experts live there. The ranks stand as the "experts" of a
permutation, so the rows leave by its gather and are summed by its combine, in a fixed order.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from moe_kernels.backends import requested_backend
from moe_kernels.backends.protocol import Plan, shorten, sum_dtype
from moe_kernels.modules.parallel.transfer import Transfer
from moe_kernels.ops.permutation import gather_op, plan_op, unpermute


def plan_by_rank(expert_ids: Tensor, experts_per_rank: int, ranks: int) -> tuple[Plan, Tensor]:
    """A plan with one row for each token and rank that it needs, and the running totals of slots per rank."""
    backend = requested_backend()
    targets = (expert_ids // experts_per_rank).sort(dim=1).values  # "no expert" becomes "no rank"
    slot_ends = plan_op(targets, ranks, backend)[3]
    targets[:, 1:].masked_fill_(targets[:, 1:] == targets[:, :-1], -1)
    return Plan(*plan_op(targets, ranks, backend)), slot_ends


def pack(x: Tensor, plan: Plan) -> Tensor:
    """The plan's rows of `x [T, N]`."""
    return gather_op(x, None, plan.order, plan.tokens, plan.inverse, requested_backend())


class Dispatch:
    """One round trip. Construction waits for the device once, for the row counts, and sends the tokens off.

    Args:
        x: `[T, H]`.
        expert_ids: `[T, K]`, numbered over all ranks.
        weights: `[T, K]`.

    Attributes:
        slots: how many of the slots that arrive here have an expert here.
    """

    def __init__(
        self, x: Tensor, expert_ids: Tensor, weights: Tensor, experts_per_rank: int, group: dist.ProcessGroup
    ) -> None:
        self._group, self._first_expert = group, group.rank() * experts_per_rank
        plan, slot_ends = plan_by_rank(expert_ids, experts_per_rank, group.size())
        # The ids travel as floats beside the weights, which saves a collective. They are exact up to 2^24.
        wide = sum_dtype(x.dtype)
        choices = torch.cat([expert_ids.to(wide), weights.to(wide)], dim=1)
        trains = torch.is_grad_enabled() and (x.requires_grad or choices.requires_grad)

        outgoing = torch.stack([plan.group_ends, slot_ends, torch.full_like(slot_ends, trains)], dim=1)
        outgoing[1:, :2] = outgoing[:, :2].diff(dim=0)
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=group)
        self._sent, _, _, self._received, slots, others_train = torch.cat([outgoing, incoming], 1).T.tolist()
        self.slots = sum(slots)
        if any(others_train) and not trains:
            choices.requires_grad_()  # the others will wait for this rank in backward

        self._plan = shorten(plan, sum(self._sent))
        leaving = [pack(x, self._plan), pack(choices, self._plan)]
        self._transfer = Transfer(leaving, self._sent, self._received, group)

    def receive(self) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens sent here, with their ids and weights.

        The ids count from this rank's first expert, so those of other ranks mean "no expert".
        """
        x, choices = self._transfer.wait()
        expert_ids, weights = choices.tensor_split(2, dim=1)
        return x, (expert_ids - self._first_expert).clamp(-1, 2**24).int(), weights

    def combine(self, results: Tensor) -> Tensor:
        """Send each received token's result home, and sum what comes back for this rank's own: `[T, H]`."""
        (rows,) = Transfer([results], self._received, self._sent, self._group).wait()
        return unpermute(rows, self._plan)

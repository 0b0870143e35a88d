"""The processes of a run: one, or those that torchrun started."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from moe_kernels.recipes.errors import InputError, nearest_divisor

Result = TypeVar("Result")


@dataclass(frozen=True)
class Ranks:
    """This process's place among the others. Alone, it has no group and every collective is a plain call."""

    device: torch.device
    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None

    def sum(self, values: Tensor) -> Tensor:
        """`values`, added up in place over all ranks."""
        if self.group is not None:
            dist.all_reduce(values, group=self.group)
        return values

    def all_agree(self, holds: bool) -> bool:
        """Whether `holds` is true on every rank."""
        return self.sum(torch.tensor(int(holds), device=self.device)).item() == self.size

    def gather(self, value: Result) -> list[Result]:
        """Each rank's `value`."""
        values = [value] * self.size
        if self.group is not None:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def on_first(self, work: Callable[[], Result]) -> Result:
        """Do `work` on rank 0 while the others wait. All get its result, or its complaint."""
        if self.group is None:
            return work()
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except (InputError, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, group=self.group, group_src=0)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    def expert_degree(self, wanted: int, num_experts: int) -> int:
        """How many ranks share one set of experts: as many as can, if `wanted` is 0."""
        largest = math.gcd(self.size, num_experts)
        if wanted and largest % wanted:
            raise InputError(
                f"train.expert_parallel must divide both the {self.size} rank(s) that torchrun started and "
                f"the {num_experts} experts, got {wanted}; the nearest is {nearest_divisor(largest, wanted)}"
            )
        return wanted or largest


@contextmanager
def join(on_cpu: bool) -> Iterator[Ranks]:
    """Take the best device present and, under torchrun, join the other ranks."""
    accelerator = None if on_cpu else torch.accelerator.current_accelerator(check_available=True)
    device = torch.device("cpu")
    if accelerator is not None:
        index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.accelerator.device_count()
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > count:
            raise InputError(
                f"this machine has {count} device(s): start fewer ranks, or pass --train.device cpu"
            )
        device = torch.device(accelerator.type, index)
        if count > 1:
            torch.accelerator.set_device_index(index)
    with ExitStack() as held:
        if "WORLD_SIZE" in os.environ and not dist.is_initialized():
            dist.init_process_group(dist.get_default_backend_for_device(device))
            held.callback(dist.destroy_process_group)
        if dist.is_initialized():
            yield Ranks(device, dist.get_rank(), dist.get_world_size(), dist.group.WORLD)
        else:
            yield Ranks(device)

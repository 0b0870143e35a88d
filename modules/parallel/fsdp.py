"""What sharded experts need of FSDP2, which has no public hook for it."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.contract import REGISTRY_KEY
from torch.distributed.fsdp import FSDPModule

from moe_kernels.modules.shards import keep_routing_weights


def prepare_for_fsdp(experts: nn.Module, parent: nn.Module | None) -> None:
    """Let `fully_shard` on a module round `experts` pass them over, since they are not on its mesh."""
    vars(experts)[REGISTRY_KEY] = _Registry(vars(experts).get(REGISTRY_KEY, {}))
    if parent is not None:
        parent.register_forward_pre_hook(_BeforeExperts(experts))


class _Registry(OrderedDict):
    """The wrappers applied to a module. `fully_shard` leaves out a module that lists "replicate"."""

    def __contains__(self, name: object) -> bool:
        return not super().__contains__("fully_shard") if name == "replicate" else super().__contains__(name)


@dataclass(eq=False)
class _BeforeExperts:
    """A hook on the experts' parent, which runs before FSDP's hooks on the experts themselves."""

    experts: Any

    def __call__(self, parent: nn.Module, arguments: tuple) -> None:
        if isinstance(self.experts, FSDPModule):
            keep_routing_weights(self.experts)
        elif getattr(parent, "_is_fsdp_managed_module", False) and (reason := self._missed(arguments)):
            raise RuntimeError(
                f'{reason}: call fully_shard(layer.experts, mesh=mesh["dp"]) before fully_shard(layer), '
                'on a mesh with the axes ("dp", "ep")'
            )

    def _missed(self, arguments: tuple) -> str | None:
        """What the experts lack, now that FSDP has passed them over."""
        trains = torch.is_grad_enabled() and any(p.requires_grad for p in self.experts.parameters())
        if trains and self.experts.dispatcher.mesh.size() < dist.get_world_size():
            return "other ranks hold the same experts, and nothing averages their gradients"
        for x in arguments[:1]:
            narrower = x.dtype.itemsize < self.experts.down_proj.dtype.itemsize
            if narrower and not torch.is_autocast_enabled(x.device.type):
                return f"the tokens are in {x.dtype}, and no MixedPrecisionPolicy casts the experts"
        return None

"""What sharded experts need of FSDP2, which has no public hook for it."""

from collections import OrderedDict
from functools import partial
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
    experts.register_forward_pre_hook(_check_passed_over)
    if parent is not None:  # its hooks run before FSDP's on the experts
        parent.register_forward_pre_hook(partial(_before_experts, experts))


class _Registry(OrderedDict):
    """The wrappers applied to a module. FSDP leaves out a module that lists "replicate"."""

    passed_over = False

    def __contains__(self, name: object) -> bool:
        if name == "replicate" and "fully_shard" not in self:
            self.passed_over = True
            return True
        return super().__contains__(name)


def _before_experts(experts: nn.Module, parent: nn.Module, arguments: tuple) -> None:
    keep_routing_weights(experts)


def _check_passed_over(experts: nn.Module, arguments: tuple) -> None:
    passed_over = not isinstance(experts, FSDPModule) and getattr(experts, REGISTRY_KEY).passed_over
    if passed_over and (reason := _missed(experts, arguments)):
        raise RuntimeError(
            f'{reason}: call fully_shard(layer.experts, mesh=mesh["dp"]) before fully_shard(layer), '
            'on a mesh with the axes ("dp", "ep")'
        )


def _missed(experts: Any, arguments: tuple) -> str | None:
    """What the experts lack without FSDP."""
    trains = torch.is_grad_enabled() and any(p.requires_grad for p in experts.parameters())
    if trains and experts.dispatcher.mesh.size() < dist.get_world_size():
        return "other ranks hold the same experts, and nothing averages their gradients"
    for x in arguments[:1]:
        narrower = x.dtype.itemsize < experts.down_proj.dtype.itemsize
        if narrower and not torch.is_autocast_enabled(x.device.type):
            return f"the tokens are in {x.dtype}, and no MixedPrecisionPolicy casts the experts"
    return None

"""Mixture-of-experts layers and their parts, as `nn.Module`s."""

from moe_kernels.modules.experts import GroupedExpertFFN
from moe_kernels.modules.layer import MoELayer
from moe_kernels.modules.muon import ExpertMuon
from moe_kernels.modules.packing import pack_experts
from moe_kernels.modules.parallel import clip_grad_norm_, expert_parallel
from moe_kernels.modules.permuter import TokenPermuter
from moe_kernels.modules.routing.balance import RoutingStatistics, routing_statistics, update_balance
from moe_kernels.modules.routing.router import TopKRouter
from moe_kernels.modules.routing.slots import Routing
from moe_kernels.modules.routing.state import aux_loss

__all__ = [
    "ExpertMuon",
    "GroupedExpertFFN",
    "MoELayer",
    "Routing",
    "RoutingStatistics",
    "TokenPermuter",
    "TopKRouter",
    "aux_loss",
    "clip_grad_norm_",
    "expert_parallel",
    "pack_experts",
    "routing_statistics",
    "update_balance",
]

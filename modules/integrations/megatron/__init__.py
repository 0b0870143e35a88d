"""Megatron-Core's experts on our step: `MoESubmodules(experts=FusedExperts)`."""

from moe_kernels.modules.integrations.megatron.experts import FusedExperts

__all__ = ["FusedExperts"]

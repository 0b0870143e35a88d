"""Routers, their losses, and the load on their experts."""

from moe_kernels.modules.routing.slots import Routing

__all__ = ["Routing"]

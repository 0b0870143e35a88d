"""Checks of the modules' settings. Every error names the setting at fault."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from torch import nn

from moe_kernels.modules.routing.scores import SCORES


def check_sizes(*, least: int = 1, **sizes: int) -> None:
    """Each is a whole number of at least `least`."""
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, Integral):
            raise TypeError(f"{name} must be an int, got {type(size).__name__}")
        if size < least:
            raise ValueError(f"{name} must be at least {least}, got {size}")


def check_factors(*, positive: bool = False, **factors: float) -> None:
    """Each is a finite number that is not negative, and with `positive` not 0."""
    for name, factor in factors.items():
        if isinstance(factor, bool) or not isinstance(factor, Real):
            raise TypeError(f"{name} must be a number, got {type(factor).__name__}")
        if not 0 <= factor < math.inf or (positive and factor == 0):
            bound = "above 0" if positive else "at least 0"
            raise ValueError(f"{name} must be finite and {bound}, got {factor}")


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    """`value` is one of the names on offer."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def check_model(model: nn.Module) -> None:
    """`model` is a module."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")


def check_router(router: Any) -> None:
    """Each of a `TopKRouter`'s settings is valid, and they can work together."""

    def named(names: str) -> dict[str, Any]:
        return {name: getattr(router, name) for name in names.split()}

    check_sizes(**named("hidden_size num_experts top_k num_groups top_groups group_top_k"))
    check_choice("score", router.score, SCORES)
    check_choice("selection", router.selection, ("top_k", "sinkhorn", "expert_choice"))
    check_choice("drop", router.drop, ("position", "weight"))
    check_choice("bias_rule", router.bias_rule, ("sign", "quantile"))
    check_factors(**named("jitter bias_step balance_loss sequence_balance_loss global_balance_loss z_loss"))
    check_factors(scale=router.scale, positive=True)
    if router.capacity_factor is not None:
        check_factors(capacity_factor=router.capacity_factor, positive=True)
    if router.round_to is not None:
        check_sizes(round_to=router.round_to)
    if router.max_slots is not None:
        check_sizes(max_slots=router.max_slots, least=router.top_k)
    if router.jitter >= 1:
        raise ValueError(f"jitter must be below 1, got {router.jitter}")

    experts, k, groups, top_groups = router.num_experts, router.top_k, router.num_groups, router.top_groups
    if k > experts:
        raise ValueError(f"top_k must be at most num_experts, {experts}, got {k}")
    if experts % groups:
        raise ValueError(f"num_groups must divide num_experts, {experts}, got {groups}")
    if top_groups > groups:
        raise ValueError(f"top_groups must be at most num_groups, {groups}, got {top_groups}")
    if k > (held := top_groups * experts // groups):
        raise ValueError(f"top_k must be at most the {held} experts that top_groups groups hold, got {k}")

    expert_choice, limited = router.selection == "expert_choice", top_groups < groups
    if limited and (expert_choice or router.round_to):
        raise ValueError("num_groups cannot limit expert choice or round_to, where experts pick the tokens")
    if router.max_slots and not (expert_choice or router.round_to):
        raise ValueError("max_slots needs selection='expert_choice' or round_to")
    if expert_choice and (router.round_to or router.capacity_factor or router.bias_step):
        raise ValueError("expert choice fixes the load: it takes no round_to, capacity_factor or bias_step")
    if router.bias_rule == "quantile" and (limited or k == experts or not 0 < router.bias_step <= 1):
        raise ValueError(
            "bias_rule='quantile' needs 0 < bias_step <= 1, top_k < num_experts and no num_groups"
        )

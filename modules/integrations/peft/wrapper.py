"""PEFT's wrapper of an experts weight, made to hand its adapters to the step and build no dense sum."""

from functools import partial
from typing import Any

import torch
from peft.tuners.lora import layer as peft_layer
from torch import Tensor, nn

from moe_kernels.experts import LowRank
from moe_kernels.modules.lora import merging
from moe_kernels.modules.lora.adapter import Factors, from_peft
from moe_kernels.modules.lora.hosts import Hosts
from moe_kernels.modules.lora.sharding import Sharding
from moe_kernels.modules.lora.sites import Site, active_names, find_sites, runs_our_step
from moe_kernels.modules.shards import is_sharded

_SIDES = {"gate_up_proj": "lora_up", "up_proj": "lora_up", "down_proj": "lora_down"}


class ParamWrapper(peft_layer.ParamWrapper):
    """It keeps PEFT's name, by which PEFT knows it, and all of PEFT's state."""

    @property
    def side(self) -> str | None:
        """Where the experts hold the link to this wrapper. None for any other parameter, such as a bias."""
        return _SIDES.get(self.parameter_name)

    @property
    def in_step(self) -> bool:
        """Whether the step adds the adapters now. If not, PEFT's own forward decides what to do."""
        if self.side is None or self.disable_adapters or self.merged:
            return False
        return runs_our_step(self.get_base_layer())

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not self.in_step:
            return super().forward(x, *args, **kwargs)
        self._check_forward_args(x, *args, **kwargs)
        kwargs.pop("adapter_names", None)
        return self.base_layer(x, *args, **kwargs)

    def factors(self, name: str) -> Factors:
        """Views of one named adapter."""
        a, b = from_peft(self.lora_A[name].weight, self.lora_B[name].weight, self.num_experts)
        return Factors(a, b, self.scaling[name] * self.r[name])

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        for wrapper in nested(self):  # all before the first is merged
            if not is_sharded(getattr(wrapper.get_base_layer(), wrapper.parameter_name)):
                merging.check_writable(wrapper.get_base_layer(), wrapper.parameter_name)
        merging.unpack_(self.get_base_layer(), self.parameter_name)
        super().merge(safe_merge, adapter_names)

    def unload_and_optionally_merge_module(
        self, merge: bool, safe_merge: bool, adapter_names: list[str] | None
    ) -> nn.Module:
        experts = super().unload_and_optionally_merge_module(merge, safe_merge, adapter_names)
        for wrapper in nested(self):
            vars(experts).pop(wrapper.side, None)
        return experts

    def _load_from_state_dict(self, state: dict, prefix: str, *others: Any) -> None:
        """Take the keys of experts that hold their adapters themselves, as a checkpoint without PEFT has."""
        if f"{prefix}{self.side}.a" in state:
            name = active_names(self)[0]
            stored = Factors(state.pop(f"{prefix}{self.side}.a"), state.pop(f"{prefix}{self.side}.b"), 1.0)
            for key in [key for key in state if key.startswith(prefix)]:
                state[f"{prefix}base_layer.{key.removeprefix(prefix)}"] = state.pop(key)
            for matrix, value in zip(("lora_A", "lora_B"), stored.for_peft(), strict=True):
                state[f"{prefix}{matrix}.{name}.weight"] = value
        super()._load_from_state_dict(state, prefix, *others)


class Link:
    """Stands on the experts where an `Adapter` would. It is no module, as the wrapper is their parent."""

    def __init__(self, wrapper: ParamWrapper, sharding: Sharding | None) -> None:
        self.wrapper, self.sharding = wrapper, sharding

    def low_rank(self) -> LowRank | None:
        """The sum of the active adapters, as one whose rank is the sum of theirs."""
        wrapper = self.wrapper
        if not wrapper.in_step or not (names := active_names(wrapper)):
            return None
        a_parts, b_parts = [], []
        for name in names:
            a, b, _ = wrapper.factors(name)
            b = b.contiguous()  # PEFT keeps the experts innermost, where the tuned kernels need the rank
            if self.sharding is not None:
                a, b = self.sharding.gather(a), self.sharding.gather(b)
            a_parts.append(a)
            b_parts.append(b if wrapper.scaling[name] == 1 else b * wrapper.scaling[name])
        if len(names) == 1:
            return LowRank(a_parts[0], b_parts[0])
        return LowRank(torch.cat(a_parts, 1), torch.cat(b_parts, 2))


def merge_and_unload(
    tuner: Any,
    progressbar: bool = False,
    safe_merge: bool = False,
    adapter_names: list[str] | None = None,
    max_loss: float = merging.MAX_LOSS,
) -> nn.Module:
    """PEFT's, after the checks that it could not stop for halfway. Pickles name this function."""
    sites = [site for site in find_sites(tuner) if isinstance(site.wrapper, ParamWrapper)]
    sites = [site for site in sites if not (site.wrapper.merged or is_sharded(site.stored))]
    for site in sites:
        merging.check_writable(site.experts, site.parameter)
    changes = (
        change
        for site in sites
        for name in adapter_names or site.wrapper.active_adapters
        if name in site.wrapper.r and not site.stored.is_meta
        for change in merging.changes(site.weight, site.wrapper.factors(name))
    )
    with torch.no_grad():
        merging.check_rounding(changes, max_loss)
    return type(tuner).merge_and_unload(tuner, progressbar, safe_merge, adapter_names)


def nested(outermost: nn.Module) -> list[Any]:
    """PEFT wraps a module once for each parameter that it adapts."""
    return [module for module in outermost.modules() if isinstance(module, peft_layer.ParamWrapper)]


def link(host: nn.Module, sites: list[Site]) -> None:
    """Let the step run the sites' PEFT adapters. Under a wrapper of another class they keep PEFT's path."""
    wrappers: dict[nn.Module, list[Any]] = {}
    for wrapper in nested(host):
        wrappers.setdefault(wrapper.get_base_layer(), []).append(wrapper)
    links = []
    for site in sites:
        known = all(
            type(w) in (peft_layer.ParamWrapper, ParamWrapper) for w in wrappers.get(site.experts, [])
        )
        if site.wrapper is not None and known and not site.is_in_step:
            # Adapters that FSDP has sharded get their gradients reduced by it.
            managed = any(map(is_sharded, site.wrapper.lora_A.parameters()))
            links.append((site, None if managed else site.sharding([host])))
    for site, sharding in links:
        for wrapper in wrappers[site.experts]:
            wrapper.__class__ = ParamWrapper
        setattr(site.experts, site.side, Link(site.wrapper, sharding))
        if sharding is not None:
            for parameter in (*site.wrapper.lora_A.parameters(), *site.wrapper.lora_B.parameters()):
                sharding.broadcast_(parameter)
    for tuner in Hosts(host, sites).tuners if links else ():
        tuner.merge_and_unload = partial(merge_and_unload, tuner)

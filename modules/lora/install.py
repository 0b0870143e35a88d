"""Putting new adapters into a model, in the form that the model's host saves."""

from importlib import import_module
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from moe_kernels.modules.lora.adapter import Adapter, Factors
from moe_kernels.modules.lora.hosts import Hosts
from moe_kernels.modules.lora.sites import (
    Site,
    add_adapter,
    find_sites,
    has_dispatcher,
    is_from,
    use_our_step,
)
from moe_kernels.modules.shards import is_sharded, local
from moe_kernels.ops.checks import FLOATS
from moe_kernels.quant.packed import PackedWeight

_PROMPTS = "PEFT's prompt learning saves no adapters: train and merge the experts' before it"


def adaptable_sites(model: nn.Module) -> list[Site]:
    """The sites of a model that has experts."""
    if sites := find_sites(model):
        return sites
    raise ValueError("model has no GroupedExpertFFN, and no experts that use transformers' interface")


def check_dtype(site: Site) -> None:
    """The step can add an adapter to the site's weight."""
    if (dtype := site.stored.dtype) not in FLOATS:
        raise TypeError(f"{site.target} is quantised as {dtype}: open the model with hf.load_packed")


def check_free(hosts: Hosts, sites: list[Site]) -> None:
    """The sites can take new adapters."""
    if any(site.adapter is not None for site in sites):
        raise ValueError("model has adapters already: merge them first")
    if hosts.peft is not None:
        _handover().check_unwrapped(hosts.peft, sites)
    if hosts.learns_prompts:
        raise ValueError(_PROMPTS)
    if hosts.ddp:
        raise ValueError("DistributedDataParallel would not reduce new adapters' gradients: attach before it")
    for site in sites:
        check_dtype(site)
        if site.stored.dim() != 3:
            raise ValueError(f"{site.target} has been flattened and split over the ranks: attach before that")
        if hasattr(site.experts, "_is_fsdp_managed_module") and not is_sharded(site.stored):
            raise ValueError(
                f"FSDP holds {site.target} gathered, and would not reduce the gradients of a new "
                "adapter: attach before FSDP, or after fully_shard and before the first forward pass"
            )


def new_adapter(hosts: Hosts, site: Site, rank: int, alpha: float, dtype: torch.dtype) -> Adapter:
    """An untrained adapter for the site, sharded if the weight is."""
    sharding = site.sharding(hosts.pretrained)
    if sharding is not None and has_dispatcher(site.experts) and sharding.mesh.ndim == 1:
        sharding = None  # `expert_parallel` alone, whose dispatcher treats the adapter as it does the weight
    return Adapter(site.weight, rank, alpha, dtype, sharding)


def filled(hosts: Hosts, site: Site, factors: Factors, dtype: torch.dtype) -> Adapter:
    """A new adapter for the site, with these values."""
    adapter = new_adapter(hosts, site, factors.rank, factors.alpha, dtype)
    adapter.write(factors)
    return adapter


def install(model: nn.Module, hosts: Hosts, adapters: dict[Site, Adapter], freeze_rest: bool) -> None:
    """Make the adapters children of their experts, or part of the model's active PEFT adapter."""
    if (host := hosts.peft) is not None:
        handover = _handover()
        factors = {(site.experts, site.side): adapter.read() for site, adapter in adapters.items()}
        sites = handover.sites_in(host, list(adapters))
        handover.hand_over(
            host, handover.active_adapter(host), {s: factors[s.experts, s.side] for s in sites}
        )
        _train(handover.sites_in(host, sites))
        return
    hosts.save_adapters_too()
    for site in adapters:
        use_our_step(site.experts)
        site.experts.requires_grad_(False)
    if freeze_rest:
        model.requires_grad_(False)
    for site, adapter in adapters.items():
        add_adapter(site, adapter)


def _train(sites: list[Site]) -> None:
    """Train PEFT's adapters at these sites, in the step."""
    for site in sites:
        use_our_step(site.experts)
        site.experts.requires_grad_(False)
        for parameter in site.parameters():
            parameter.requires_grad_()


def was_attached(hosts: Hosts, sites: list[Site]) -> bool:
    """Whether PEFT or transformers has just opened a folder with adapters that `attach` once made."""
    if hosts.peft is None or not all(site.wrapper for site in sites):
        return False
    if any(site.is_in_step and not site.is_packed for site in sites):  # over packed experts they start there
        return False
    handover = _handover()
    config = hosts.peft.peft_config[handover.active_adapter(hosts.peft)]
    return all(handover.came_from_attach(config, s.target) for s in handover.sites_in(hosts.peft, sites))


def reopen(
    model: nn.Module, hosts: Hosts, sites: list[Site], freeze_rest: bool, dtype: torch.dtype = torch.float32
) -> None:
    """Bring the adapters that `was_attached` finds back to the form in which they were trained."""
    handover, host = _handover(), hosts.peft
    sites, (config, *others) = handover.sites_in(host, sites), host.peft_config.values()
    alone = not others and handover.is_only_ours(config) and len(config.target_parameters) == len(sites)
    if not (alone and getattr(host, "_hf_peft_config_loaded", False)):
        handover.link(host, sites)
        _train(sites)
        return
    # `from_pretrained` used PEFT only to put them in, and PEFT froze the model.
    adapters = {site._replace(wrapper=None): filled(hosts, site, site.read(), dtype) for site in sites}
    handover.take_back(host, sites)
    for parameter in host.parameters():
        parameter.requires_grad_(
            parameter.is_floating_point() and not isinstance(local(parameter), PackedWeight)
        )
    hosts.peft = None
    install(model, hosts, adapters, freeze_rest)


def _handover() -> ModuleType:
    """Imported once a PEFT model is met, since PEFT is optional and slow to import."""
    return import_module("moe_kernels.modules.integrations.peft.handover")


def lay_beside_adapters(model: nn.Module) -> bool:
    """Whether transformers read the model's weights from a folder that has a PEFT adapter too."""
    folder = vars(model).get("name_or_path")
    return bool(folder) and Path(str(folder), "adapter_config.json").is_file()


def notice_peft(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """torch calls this whenever a module gets a child, which is how PEFT begins to adapt a model."""
    if name not in ("model", "base_model") or child is None or not is_from(parent, "peft"):
        return
    has_ours = any(isinstance(module, Adapter) for module in child.modules())
    if name == "base_model" and has_ours:  # no tuner has taken them in
        raise ValueError(_PROMPTS)
    is_packed = any(isinstance(local(parameter), PackedWeight) for parameter in child.parameters())
    was_adapted = vars(child).get("_hf_peft_config_loaded") or lay_beside_adapters(child)
    if name == "model" and (has_ours or is_packed or was_adapted):
        from moe_kernels.modules.integrations.peft.injection import watch

        watch(parent, child)

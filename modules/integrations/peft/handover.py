"""Where a model has a PEFT adapter, the experts' adapters become part of it, so that PEFT's calls cover them.

The host is the model that PEFT was applied to, which holds `peft_config`.
"""

import copy
import re
from typing import Any

from peft import LoraConfig
from peft.tuners.lora import layer as peft_layer
from torch import nn
from torch.nn.utils import parametrize

from moe_kernels.modules.integrations.peft.keys import check_reloads
from moe_kernels.modules.integrations.peft.wrapper import link, nested
from moe_kernels.modules.lora.adapter import Factors
from moe_kernels.modules.lora.sites import Site, find_sites, remove_adapter
from moe_kernels.modules.lora.state import moving_biases

APART = "the experts' adapters cannot join this PEFT adapter, so train and merge one after the other"


def pattern(target: str) -> str:
    """The key of one weight in `rank_pattern` and `alpha_pattern`, by which we also know our entries.

    PEFT saves the keys sorted and takes the first that matches. The bracket puts ours before the user's.
    """
    return f"({re.escape(target)})"


def with_targets(config: LoraConfig, factors: dict[str, Factors]) -> LoraConfig:
    """A copy of `config` that adapts these weights too. The user may apply the original to another model."""
    config = copy.deepcopy(config)
    config.target_parameters = sorted({*(config.target_parameters or ()), *factors})
    power = 0.5 if config.use_rslora else 0  # its scale is alpha over the rank's root
    config.rank_pattern = {pattern(t): f.rank for t, f in factors.items()} | config.rank_pattern
    config.alpha_pattern = {
        pattern(t): f.alpha / f.rank**power for t, f in factors.items()
    } | config.alpha_pattern
    config.lora_dropout = 0.0  # PEFT opens no `target_parameters` with it. Layers that exist keep theirs.
    return config


def came_from_attach(config: Any, target: str) -> bool:
    """Whether PEFT adapts this weight because we handed it over, maybe in an earlier process."""
    return pattern(target) in getattr(config, "rank_pattern", ())


def is_only_ours(config: Any) -> bool:
    """Whether the configuration adapts nothing else."""
    targets = getattr(config, "target_parameters", None) or ()
    return bool(targets) and not config.target_modules and all(came_from_attach(config, t) for t in targets)


def active_adapter(host: Any) -> str:
    """The name of the adapter that takes ours in."""
    layers = [module for module in host.modules() if isinstance(module, peft_layer.LoraLayer)]
    names = layers[0].active_adapters if layers else list(host.peft_config)
    if len(names) != 1:
        raise ValueError(f"one PEFT adapter must be active, got {names}: call set_adapter")
    return names[0]


def sites_in(host: nn.Module, sites: list[Site]) -> list[Site]:
    """The same sites as they are now, under their names in `host`."""
    wanted = {(site.experts, site.side) for site in sites}
    return [site for site in find_sites(host) if (site.experts, site.side) in wanted]


def check_saved(host: nn.Module, sites: list[Site]) -> None:
    """PEFT's file would bring back all that training these sites changes. It holds no buffer."""
    check_reloads(host, sites)
    if names := moving_biases(host):
        raise ValueError(
            f"update_balance moves {names[0]}, which PEFT would not save: set the routers' bias_step to 0, "
            "or use lora.attach and lora.save without PEFT"
        )


def hand_over(host: Any, name: str, factors: dict[Site, Factors]) -> None:
    """Add adapters with these values to PEFT's adapter `name`. An error leaves the host as it was."""
    check_joinable(host.peft_config[name])
    check_saved(host, list(factors))
    config = with_targets(host.peft_config[name], {site.target: found for site, found in factors.items()})
    outermost: dict[nn.Module, nn.Module] = {}
    for site in sorted(factors, key=_nesting_order):
        inner = outermost.get(site.experts, site.experts)
        outermost[site.experts] = _wrap(inner, site, name, config, factors[site])
    for parent in list(host.modules()):
        for attribute, child in parent.named_children():
            if child in outermost:
                setattr(parent, attribute, outermost[child])
    host.peft_config[name] = config
    for site in factors:
        remove_adapter(site)
    link(host, sites_in(host, list(factors)))


def check_joinable(config: Any) -> None:
    """PEFT could open this configuration again with the experts among its targets."""
    if type(config) is not LoraConfig:
        raise ValueError(f"{APART}: only a LoraConfig adapts experts, not {type(config).__name__}")
    if config.init_lora_weights not in (True, False, "gaussian", "eva"):  # the others need a linear layer
        raise ValueError(f"{APART}: it has init_lora_weights={config.init_lora_weights!r}")


def _nesting_order(site: Site) -> int:
    """PEFT wraps the up weight first when it opens the saved adapter, but a parametrized module's by name."""
    return (site.side == "lora_down") != parametrize.is_parametrized(site.experts)


def _wrap(inner: nn.Module, site: Site, name: str, config: LoraConfig, factors: Factors) -> nn.Module:
    alpha = config.alpha_pattern[pattern(site.target)]
    try:
        wrapper = peft_layer.ParamWrapper(inner, name, site.parameter, config, factors.rank, alpha)
    except ValueError as error:  # DoRA, for one
        raise ValueError(f"{APART}: {error}") from error
    for matrices, values in zip((wrapper.lora_A, wrapper.lora_B), factors.for_peft(), strict=True):
        # Set directly, because PEFT may be sending every new parameter to the meta device.
        matrices[name]._parameters["weight"] = nn.Parameter(values, not config.inference_mode)
    wrapper.training = site.experts.training
    return wrapper


def check_removable(host: nn.Module, sites: list[Site]) -> None:
    """`take_back` removes the experts' wrappers whole, so these must hold nothing else."""
    experts, known = {site.experts for site in sites}, {site.wrapper for site in sites}
    for wrapper in nested(host):
        if wrapper.get_base_layer() in experts and (wrapper not in known or len(wrapper.r) > 1):
            raise ValueError(
                f"PEFT holds more than one adapter of the weights around {wrapper.parameter_name}: delete "
                "the others, or use PEFT's merge_and_unload"
            )


def take_back(host: Any, sites: list[Site]) -> None:
    """Remove PEFT's adapters from these sites of `host`, and from its configuration."""
    name, experts = active_adapter(host), {site.experts for site in sites}
    for parent in list(host.modules()):
        for attribute, child in parent.named_children():
            if isinstance(child, peft_layer.ParamWrapper) and child.get_base_layer() in experts:
                setattr(parent, attribute, child.get_base_layer())
    left = [site.target for site in find_sites(host) if site.wrapper is not None]
    config = host.peft_config[name] = copy.deepcopy(host.peft_config[name])
    for site in sites:
        vars(site.experts).pop(site.side, None)
        config.rank_pattern.pop(pattern(site.target), None)
        config.alpha_pattern.pop(pattern(site.target), None)
    gone = [site.target for site in sites]
    kept = [t for t in config.target_parameters if not any(f".{g}".endswith(f".{t}") for g in gone)]
    config.target_parameters = sorted({*kept, *left})
    if getattr(host, "_hf_peft_config_loaded", False) and not any(
        isinstance(module, peft_layer.LoraLayer) for module in host.modules()
    ):  # `from_pretrained` had put the adapter in, and the model is a plain one again
        del host.peft_config
        host._hf_peft_config_loaded = False
        # Loading left the adapter's renamings here, for `save_pretrained` to undo on the whole model. None
        # stands for the family's own, which would cut packed weights apart.
        is_packed = any(site.is_packed for site in find_sites(host))
        host._weight_conversions = [] if is_packed else None


def check_unwrapped(host: nn.Module, sites: list[Site]) -> None:
    """PEFT adapts none of these experts yet."""
    wrapped = {wrapper.get_base_layer() for wrapper in nested(host)}
    for site in sites:
        if site.experts in wrapped:
            raise ValueError(
                f"PEFT adapts the experts of {site.target} already, and two adapters cannot share a weight: "
                "use lora.accelerate in place of lora.attach, or take the experts out of PEFT's targets"
            )

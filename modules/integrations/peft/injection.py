"""PEFT is applied to a model that has our adapters, or packed experts.

Left alone, it would freeze the adapters and not save them, and it would decode the experts whole.
"""

from typing import Any

from peft import LoraModel

from moe_kernels.modules.integrations.peft import handover
from moe_kernels.modules.integrations.peft.wrapper import link
from moe_kernels.modules.integrations.transformers.saving import extend_save_pretrained
from moe_kernels.modules.lora import install
from moe_kernels.modules.lora.hosts import Hosts
from moe_kernels.modules.lora.sites import find_sites, remove_adapter


def watch(tuner: Any, host: Any) -> None:
    """Wrap the one call in which a new `tuner` will put its layers into `host`."""
    earlier = dict(vars(host).get("peft_config", {}))

    def inject_adapter(host: Any, name: str, **options: Any) -> None:
        del tuner.inject_adapter
        if list(earlier) == [name] and handover.is_only_ours(earlier[name]):
            _reopen(tuner, host, name, earlier)
        if any(site.adapter for site in find_sites(host)):
            _inject_beside(tuner, host, name, options)
        else:
            tuner.inject_adapter(host, name, **options)
            link(host, [site for site in find_sites(host) if site.wrapper and site.is_packed])
            if install.lay_beside_adapters(host) and handover.is_only_ours(tuner.peft_config[name]):
                extend_save_pretrained(host)

    tuner.inject_adapter = inject_adapter


def _reopen(tuner: Any, host: Any, name: str, earlier: dict) -> None:
    """`from_pretrained` put our adapters in through PEFT, which has just replaced their configuration."""
    configs, host.peft_config = {name: tuner.peft_config[name]}, earlier
    sites = [site for site in find_sites(host) if site.wrapper]
    install.reopen(host, Hosts(host, sites), sites, freeze_rest=True)
    tuner.peft_config = configs


def _inject_beside(tuner: Any, host: Any, name: str, options: dict) -> None:
    if type(tuner) is not LoraModel:
        raise ValueError(f"{handover.APART}: {type(tuner).__name__} does not adapt experts")
    handover.check_joinable(tuner.peft_config[name])  # before PiSSA, say, has rewritten any weight
    trained = [parameter for parameter in host.parameters() if parameter.requires_grad]
    tuner.inject_adapter(host, name, **options)
    host.peft_config = tuner.peft_config
    try:
        _join(host, name)
    except ValueError:
        tuner.unload()
        for parameter in trained:
            parameter.requires_grad_()
        raise


def _join(host: Any, name: str) -> None:
    sites, config = [site for site in find_sites(host) if site.adapter], host.peft_config[name]
    if any(hasattr(site.adapter, "_is_fsdp_managed_module") for site in sites):
        raise ValueError("FSDP has sharded the experts' adapters already: apply PEFT before FSDP")
    if not all(site.wrapper and handover.came_from_attach(config, site.target) for site in sites):
        handover.check_unwrapped(host, sites)
        handover.hand_over(host, name, {site: site.read() for site in sites})
        return
    for site in sites:  # PEFT is opening a folder that holds these same adapters, and loads its values next
        factors = site.read()
        remove_adapter(site)
        if factors.rank == site.rank:
            site.write(factors)
    link(host, sites)

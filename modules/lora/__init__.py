"""LoRA on the experts, of a `MoELayer` or of a transformers model, on its own or with PEFT."""

import os
from typing import Any

import torch
from torch import Tensor, nn

from moe_kernels.modules.lora import file, install, merging
from moe_kernels.modules.lora.adapter import Factors
from moe_kernels.modules.lora.hosts import Hosts
from moe_kernels.modules.lora.sharding import fill_, whole
from moe_kernels.modules.lora.sites import Site, adapted_sites, remove_adapter, use_our_step
from moe_kernels.modules.lora.sites import require_our_step as _require_our_forward  # noqa: F401  (in pickles)
from moe_kernels.modules.lora.state import named_state, trained_state
from moe_kernels.modules.settings import check_choice, check_factors, check_sizes
from moe_kernels.modules.shards import is_sharded
from moe_kernels.ops.checks import FLOATS, check_dtype

__all__ = ["accelerate", "attach", "export", "load", "merge", "save"]

nn.modules.module.register_module_module_registration_hook(install.notice_peft)


def attach(
    model: nn.Module,
    rank: int,
    *,
    alpha: float | None = None,
    dtype: torch.dtype = torch.float32,
    freeze_rest: bool = True,
) -> None:
    """Give both weights of every expert in `model` an adapter, and freeze the experts' own parameters.

    A transformers model is switched to `experts_implementation="moe_kernels"`. If PEFT is applied to the
    model, before or after, the adapters become part of its active adapter.

    Args:
        rank: of each expert's adapters.
        alpha: the adapters are scaled by `alpha / rank`; by default, by 1.
        dtype: of the adapters' parameters. Their matmuls run in the dtype of the experts'.
        freeze_rest: freeze every other parameter of `model` too. Under PEFT, they stay as PEFT set them.
    """
    check_sizes(rank=rank)
    alpha = rank if alpha is None else alpha
    check_factors(alpha=alpha, positive=True)
    check_dtype("dtype", dtype, FLOATS)
    sites = install.adaptable_sites(model)
    hosts = Hosts(model, sites)
    if install.was_attached(hosts, sites):
        for site in sites:
            if site.rank != rank or abs(site.alpha - alpha) > 1e-6 * alpha:
                raise ValueError(
                    f"model was loaded with adapters of rank {site.rank} and alpha {site.alpha:g}: "
                    "pass those to go on training them, or merge them first"
                )
        install.reopen(model, hosts, sites, freeze_rest, dtype)
    else:
        install.check_free(hosts, sites)
        adapters = {site: install.new_adapter(hosts, site, rank, alpha, dtype) for site in sites}
        install.install(model, hosts, adapters, freeze_rest)


def accelerate(model: nn.Module) -> None:
    """Run the adapters that PEFT has on the experts of `model` inside the experts' step, in place.

    They stay PEFT's in every other way, and so do adapters that are added to the same weights later.
    A transformers model is switched to `experts_implementation="moe_kernels"`.
    """
    sites = install.adaptable_sites(model)
    if (host := Hosts(model, sites).peft) is None:
        raise ValueError("model has no PEFT adapter: call get_peft_model first, or use lora.attach")
    from moe_kernels.modules.integrations.peft import handover

    sites = handover.sites_in(host, sites)
    for site in sites:
        install.check_dtype(site)
    if not all(config.inference_mode for config in host.peft_config.values()):
        handover.check_saved(host, [site for site in sites if site.wrapper])
    handover.link(host, sites)
    for site in sites:
        use_our_step(site.experts)


def save(model: nn.Module, path: str | os.PathLike) -> None:
    """Write the experts' adapters to one file, with any other tensor outside PEFT that training moves.

    Under FSDP or expert parallelism, call it on every rank.
    """

    def own(tensor: Tensor) -> Tensor:  # a view would bring all of its storage into the file
        return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)

    sites, state = adapted_sites(model), trained_state(model)
    tensors = [*state.values(), *(parameter for site in sites for parameter in site.parameters())]
    found = ((site.name, site.read()) for site in sites)
    adapters = {name: Factors(own(a), own(b), alpha) for name, (a, b, alpha) in found}
    content = file.Content(adapters, {name: own(whole(tensor)) for name, tensor in state.items()})
    if not any(map(is_sharded, tensors)) or torch.distributed.get_rank() == 0:
        file.write(content, path)


def load(model: nn.Module, path: str | os.PathLike, *, freeze_rest: bool = True) -> None:
    """Read a file of `save` into `model`. If it has no adapters, attach them as `attach` does."""
    content, sites, state = file.read(path), install.adaptable_sites(model), named_state(model)
    stored, hosts = content.adapters, Hosts(model, sites)
    reopened = install.was_attached(hosts, sites)
    if is_new := not reopened and not any(site.is_in_step for site in sites):
        install.check_free(hosts, sites)
    _check_fit(content, sites, state, path)
    if is_new:
        adapters = {
            site: install.filled(hosts, site, stored[site.name], stored[site.name].a.dtype) for site in sites
        }
        install.install(model, hosts, adapters, freeze_rest)
    else:
        if reopened:
            install.reopen(model, hosts, sites, freeze_rest, stored[sites[0].name].a.dtype)
        for site in install.adaptable_sites(model):
            site.write(stored[site.name])
    for name, tensor in content.state.items():
        fill_(state[name], tensor)


def _check_fit(content: file.Content, sites: list[Site], state: dict[str, Tensor], path: Any) -> None:
    present, names = any(site.is_adapted for site in sites), {site.name for site in sites}
    if differ := sorted((content.adapters.keys() ^ names) | (content.state.keys() - state.keys())):
        where = "the model" if differ[0] in names else "the file"
        raise ValueError(f"{path} is for another model: only {where} has a place for {differ[0]}")
    for site in sites:
        a, b, _ = content.adapters[site.name]
        if site.stored.is_meta or site.stored.dim() != 3:
            raise ValueError(f"the weight under {site.name} must be in memory, not flattened or on meta")
        if (shape := [a.shape[0], b.shape[1], a.shape[2]]) != list(site.weight.shape):
            raise ValueError(
                f"{path} is for another model: {site.name} fits a weight of shape {shape}, "
                f"not {list(site.weight.shape)}"
            )
        if present and (rank := site.rank if site.is_adapted else 0) != a.shape[1]:
            raise ValueError(f"{site.name} has rank {a.shape[1]} in {path}, but {rank} in the model")
    for name, tensor in content.state.items():
        if tensor.shape != state[name].shape:
            raise ValueError(f"{path} is for another model: its {name} has the shape {list(tensor.shape)}")


def merge(model: nn.Module, *, max_loss: float = merging.MAX_LOSS) -> None:
    """Add the experts' adapters to their weights in place, and remove them. What was frozen stays frozen.

    Packed weights become dense. `export` merges without holding all of them so.

    Args:
        max_loss: refuse if rounding the sums would lose more than this share of what the adapters add.
    """
    check_factors(max_loss=max_loss)
    sites = adapted_sites(model)
    hosts = Hosts(model, sites)
    if pefts := [site for site in sites if site.adapter is None]:
        from moe_kernels.modules.integrations.peft import handover

        handover.check_removable(hosts.peft, pefts)
    merging.add_to_weights(sites, max_loss)
    for site in sites:
        remove_adapter(site)
    if pefts:
        handover.take_back(hosts.peft, handover.sites_in(hosts.peft, pefts))
    hosts.save_adapters_too()  # which also clears a folder of the adapters that an earlier save left there


def export(
    model: nn.Module, folder: str | os.PathLike, layout: str = "peft", *, max_loss: float = merging.MAX_LOSS
) -> None:
    """Write the model's active adapters, ours and PEFT's, for programs without this package.

    Under FSDP or expert parallelism, call it on every rank.

    Args:
        layout: "peft" for `PeftModel.from_pretrained`; "vllm" for a `LoRARequest`; "merged" for a whole
            transformers checkpoint with dense weights, written a layer at a time.
        max_loss: as in `merge`, for "merged".
    """
    check_choice("layout", layout, ("peft", "vllm", "merged"))
    check_factors(max_loss=max_loss)
    sites = install.adaptable_sites(model)
    if (host := Hosts(model, sites).peft) is None:
        adapted_sites(model)
    if layout == "merged":
        from moe_kernels.modules.integrations.transformers.merged import write_merged

        write_merged(host or model, folder, max_loss)
    else:
        from moe_kernels.modules.integrations.peft.export import write_adapter

        write_adapter(model, host, folder, for_vllm=layout == "vllm")

"""`save_pretrained` for a model whose experts hold adapters.

The folder gets the whole state dict, which `Trainer` resumes from, and the adapters again as PEFT's two
files, which `from_pretrained` applies to the weights beside them.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from torch import contiguous_format

try:
    from peft import PeftConfig
    from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
except ImportError as error:
    raise ImportError("adapters on a transformers model need PEFT: pip install peft") from error

from moe_kernels.modules.integrations.peft.export import peft_adapter, write_folder
from moe_kernels.modules.integrations.peft.handover import is_only_ours
from moe_kernels.modules.lora.adapter import Factors, from_peft
from moe_kernels.modules.lora.sharding import whole
from moe_kernels.modules.lora.sites import Site, find_sites


def extend_save_pretrained(model: Any) -> None:
    """transformers has no hook for saving, so this one model gets an attribute of that name."""
    model.save_pretrained = partial(save_pretrained, model)


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike,
    is_main_process: bool = True,
    state_dict: dict | None = None,
    push_to_hub: bool = False,
    *args: Any,
    **options: Any,
) -> None:
    """The model's own, and then the adapters. Pickled models name this function, so it keeps its place."""
    reopened = _is_reopened(model)
    sites = [site for site in find_sites(model) if site.adapter is not None or (reopened and site.wrapper)]
    if sites and push_to_hub:
        raise ValueError("push_to_hub=True would leave the adapters behind: call model.push_to_hub")
    if sites:
        options.setdefault("save_original_format", False)  # `Trainer` resumes without undoing any renaming
    if reopened and state_dict != {}:
        state_dict = _as_first_saved(model.state_dict() if state_dict is None else state_dict, sites)
        options["save_original_format"] = False  # the renamings that it would undo are the adapter's
    factors = {site: _saved(site, state_dict) for site in sites if state_dict != {}}
    folder = Path(save_directory)
    if is_writer := model.should_save_on_this_rank(is_main_process):
        _remove_earlier_adapters(folder)
    with _peft_hidden(model) if reopened else nullcontext():
        type(model).save_pretrained(
            model, save_directory, is_main_process, state_dict, push_to_hub, *args, **options
        )
    if factors and is_writer:
        config, tensors = peft_adapter(model, factors)
        config.base_model_name_or_path = os.fspath(folder.resolve())  # other weights may have been trained
        write_folder(config, tensors, folder)


def _is_reopened(model: Any) -> bool:
    """Whether PEFT is there only because `from_pretrained` put our adapters in through it."""
    configs = list(model.peft_config.values()) if model._hf_peft_config_loaded else []
    return len(configs) == 1 and is_only_ours(configs[0])


@contextmanager
def _peft_hidden(model: Any) -> Iterator[None]:
    """transformers writes nothing but the adapters of a model that it knows to have PEFT's."""
    model._hf_peft_config_loaded = False
    try:
        yield
    finally:
        model._hf_peft_config_loaded = True


def _as_first_saved(state_dict: dict, sites: list[Site]) -> dict:
    """A reopened model's state without PEFT's wrappers, as if the experts held their adapters."""
    given = {key.removeprefix("_orig_mod."): value for key, value in state_dict.items()}
    state = {key.replace(".base_layer", ""): value for key, value in given.items() if ".lora_" not in key}
    for site in sites:
        if site.wrapper.merged:
            raise ValueError(f"PEFT has merged {site.target}, so its adapter would count twice: unmerge it")
        prefix = site.prefix + ("base_layer." if site.side == "lora_up" else "")  # down's wrapper holds up's
        pair = {key: value for key, value in given.items() if key.startswith(f"{prefix}lora_")}
        if len(pair) != 2:
            raise ValueError(f"state_dict lacks {site.target}'s adapter, so what it learnt would be lost")
        lora_a, lora_b = (whole(pair[key]) for key in sorted(pair))
        a, b = from_peft(lora_a, lora_b, site.wrapper.num_experts)
        state |= {f"{site.name}.a": a.clone(), f"{site.name}.b": b.clone(memory_format=contiguous_format)}
        if any(parameter.requires_grad for parameter in site.parameters()):  # `Trainer` resumes by name
            state |= pair
    return state


def _saved(site: Site, state_dict: dict | None) -> Factors:
    """A state dict is passed where the parameters are sharded, and perhaps on one rank only."""
    if state_dict is None:
        return site.read()
    values = {key.removeprefix("_orig_mod."): value for key, value in state_dict.items()}  # torch.compile's
    if missing := {f"{site.name}.a", f"{site.name}.b"} - values.keys():
        raise ValueError(f"state_dict lacks {min(missing)}, so what the experts learnt would be lost")
    return Factors(whole(values[f"{site.name}.a"]), whole(values[f"{site.name}.b"]), site.alpha)


def _remove_earlier_adapters(folder: Path) -> None:
    """They would be applied to the new weights, which after a merge hold them already."""
    is_ours = (folder / CONFIG_NAME).is_file() and (folder / "config.json").is_file()
    if is_ours and is_only_ours(PeftConfig.from_pretrained(os.fspath(folder))):
        (folder / CONFIG_NAME).unlink()
        (folder / SAFETENSORS_WEIGHTS_NAME).unlink(missing_ok=True)

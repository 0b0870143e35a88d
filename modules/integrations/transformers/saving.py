"""`save_pretrained` for a model whose experts hold adapters.

The folder gets the whole state dict, which `Trainer` resumes from, and the adapters again as PEFT's two
files, which `from_pretrained` applies to the weights beside them.
"""

import os
from functools import partial
from pathlib import Path
from typing import Any

try:
    from peft import PeftConfig
    from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
except ImportError as error:
    raise ImportError(
        "adapters on a transformers model need peft: pip install 'moe-training-kernels[transformers]'"
    ) from error

from moe_kernels.modules.integrations.peft.export import peft_adapter, write_folder
from moe_kernels.modules.integrations.peft.handover import is_only_ours
from moe_kernels.modules.lora.adapter import Factors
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
    sites = [site for site in find_sites(model) if site.adapter is not None]
    if sites and push_to_hub:
        raise ValueError("push_to_hub=True would leave the adapters behind: call model.push_to_hub")
    if sites:
        options.setdefault("save_original_format", False)  # `Trainer` resumes without undoing any renaming
    factors = {site: _saved(site, state_dict) for site in sites if state_dict != {}}
    folder = Path(save_directory)
    if is_writer := model.should_save_on_this_rank(is_main_process):
        _remove_earlier_adapters(folder)
    type(model).save_pretrained(
        model, save_directory, is_main_process, state_dict, push_to_hub, *args, **options
    )
    if factors and is_writer:
        config, tensors = peft_adapter(model, factors)
        config.base_model_name_or_path = os.fspath(folder.resolve())  # other weights may have been trained
        write_folder(config, tensors, folder)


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

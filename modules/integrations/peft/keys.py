"""The keys of the experts' adapters in PEFT's file.

On loading, PEFT renames them as transformers does a published checkpoint's. In most families that leaves the
model's own names as they are. In Mistral Large 4 it does not, and the adapters find no place.
"""

from typing import Any

import torch
from peft import LoraConfig
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

from moe_kernels.modules.integrations.transformers.published import published
from moe_kernels.modules.lora.sites import Site

PREFIX = "base_model.model."


def stored_prefix(model: Any, site: Site) -> str:
    """A prefix for the file's keys that PEFT will read as the site's."""
    if _is_read_as(model, site.prefix, site):
        return site.prefix
    (key,) = published(model, {f"{site.prefix}lora_A.weight": torch.empty(0)})
    if not _is_read_as(model, prefix := key.removesuffix("lora_A.weight"), site):
        raise ValueError(f"PEFT cannot load adapters for {site.target} under any name: use lora.save")
    return prefix


def check_reloads(host: Any, sites: list[Site]) -> None:
    """What PEFT saves for these sites, it can load again."""
    for site in sites[:1] + sites[-1:]:
        if not _is_read_as(host, site.prefix, site):
            raise ValueError(
                f"PEFT renames its adapters of {site.target} as it loads them, so what they learn would be "
                "lost: use lora.attach without PEFT"
            )


def _is_read_as(model: Any, prefix: str, site: Site) -> bool:
    stored = {f"{PREFIX}{prefix}lora_A.weight": torch.empty(0)}
    read = convert_peft_adapter_state_dict_for_transformers(model, LoraConfig(), stored)
    return list(read) == [f"{PREFIX}{site.prefix}lora_A.weight"]

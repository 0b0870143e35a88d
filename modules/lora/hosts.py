"""The models around some experts that have a say in their adapters.

Adapters can be attached to a part of a model, while it is the whole that saves them. A module does not know
its parents, so they are looked for among the objects that the garbage collector tracks.
"""

import gc
import sys
from typing import Any

from torch import nn

from moe_kernels.modules.lora.sites import Site, is_from


class Hosts:
    """What holds the experts of `sites`, in `model` or around it.

    Attributes:
        peft: the model that PEFT has put its layers into, or None.
        tuners: PEFT's objects around that model, which have its `merge_and_unload`.
        pretrained: the transformers models, whose `save_pretrained` must write the adapters.
        learns_prompts: whether it is under one of PEFT's prompt-learning methods.
        ddp: whether `DistributedDataParallel` has taken its list of parameters.
    """

    def __init__(self, model: nn.Module, sites: list[Site]) -> None:
        pretrained = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
        ddp, experts = nn.parallel.DistributedDataParallel, {site.experts for site in sites}
        tracked = (found for found in gc.get_objects() if issubclass(type(found), nn.Module))
        modules = {id(module): module for module in (*model.modules(), *tracked)}  # `gc.freeze` hides some
        around = [
            module
            for module in modules.values()
            if isinstance(module, (pretrained, ddp)) or vars(module).keys() & {"peft_config", "_peft_config"}
            if "_modules" in vars(module) and not experts.isdisjoint(module.modules())
        ]
        adapted = (
            module for module in around if "peft_config" in vars(module) and not is_from(module, "peft")
        )
        self.peft: Any = next(adapted, None)
        self.tuners: list[Any] = [module for module in around if hasattr(type(module), "merge_and_unload")]
        self.pretrained = [module for module in around if isinstance(module, pretrained)]
        self.learns_prompts = any(vars(module).get("_is_prompt_learning") for module in around)
        self.ddp = any(isinstance(module, ddp) for module in around)

    def save_adapters_too(self) -> None:
        """Extend the transformers models' `save_pretrained`."""
        for model in self.pretrained:
            from moe_kernels.modules.integrations.transformers.saving import extend_save_pretrained

            extend_save_pretrained(model)

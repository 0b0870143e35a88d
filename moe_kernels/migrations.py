"""Opens what release 0.1.0 pickled. A pickle names each class by its import path, and holds its attributes.

Importing the package adds a finder for the paths that are gone, so `pickle` and `torch.load` need no help.
"""

import gc
import sys
from collections.abc import Callable
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, NamedTuple

import torch

State = dict[str, Any]


class Moved(NamedTuple):
    """Where a class is now, and what brings an instance's attributes up to date, in place."""

    to: str
    upgrade: Callable[[State], None] | None = None


def _find(path: str) -> Any:
    return resolve_name(f"moe_kernels.{path}")


def _sharded_experts(state: State) -> None:
    state["dispatcher"] = _find("modules.parallel.dispatcher:AllToAll")(state.pop("mesh"))


def _router_state(state: State) -> None:
    """Its owner loads next. That may be a user's subclass, which no old path names, so the bases are told."""
    state["losses"] = _find("modules.routing.aux_loss:RouterLosses")(state["counts"].device)
    for owner in ("TopKRouter", "MoELayer"):
        _find(f"modules:{owner}").__setstate__ = _restore_owner


def _restore_owner(module: Any, state: State) -> None:
    if "ledger" in state:
        state["router_state"] = state.pop("ledger")
    state["_modules"] = {{"ledger": "router_state"}.get(k, k): v for k, v in state["_modules"].items()}
    if "selection_bias" in state["_buffers"] and "straight_through" not in state:
        state.update(straight_through=False, _float32_bias=state["_buffers"]["selection_bias"].data)
    torch.nn.Module.__setstate__(module, state)


def _adapter(state: State) -> None:
    """A transformers model around it must save it too. That is being loaded, and has no attributes yet."""
    if (library := sys.modules.get("transformers.modeling_utils")) is not None:
        for found in gc.get_objects():
            if issubclass(type(found), library.PreTrainedModel) and not vars(found):
                vars(found)["save_pretrained"] = partial(save_pretrained, found)


def save_pretrained(model: Any, *args: Any, **options: Any) -> None:
    """Ours, which needs PEFT, imported only once it is called. Pickled models name this function."""
    _find("modules.integrations.transformers.saving:save_pretrained")(model, *args, **options)


_MOVED = {
    "activations": {"ClampedSwiGLU": Moved("experts.activations:ClampedSwiGLU")},
    "modules.balance": {"RoutingStatistics": Moved("modules:RoutingStatistics")},
    "modules.ledger": {"Ledger": Moved("modules.routing.state:RouterState", _router_state)},
    "modules.lora_adapter": {"Adapter": Moved("modules.lora.adapter:Adapter", _adapter)},
    "modules.lora_ffn": {"AdaptedExpertFFN": Moved("modules:GroupedExpertFFN")},
    "modules.loss_book": {"LossBook": Moved("modules.routing.aux_loss:RouterLosses")},
    "modules.parallel.experts": {"ShardedExperts": Moved("modules:GroupedExpertFFN", _sharded_experts)},
    "modules.router": {"TopKRouter": Moved("modules:TopKRouter")},
}


def _stand_in(moved: Moved) -> Any:
    """What the old name stands for: the present class, or one whose instances turn into it as they load."""
    target, upgrade = _find(moved.to), moved.upgrade
    if upgrade is None:
        return target

    def restore(instance: Any, state: State) -> None:
        upgrade(state)
        instance.__class__ = target
        instance.__setstate__(state)

    return type(target.__name__, (target,), {"__setstate__": restore})


class _OldPaths(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        package, _dot, path = name.partition(".")
        return ModuleSpec(name, self) if package == "moe_kernels" and path in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        for name, moved in _MOVED[module.__name__.partition(".")[2]].items():
            setattr(module, name, _stand_in(moved))


sys.meta_path.append(_OldPaths())

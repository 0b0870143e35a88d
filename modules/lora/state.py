"""What training changes in an adapted model, other than the adapters."""

from torch import Tensor, nn

from moe_kernels.modules.layer import MoELayer
from moe_kernels.modules.lora.adapter import Adapter
from moe_kernels.modules.lora.sites import is_from, plain_name
from moe_kernels.modules.routing.router import TopKRouter


def named_state(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and persistent buffers, by their names in the plain model, less all adapters'."""
    skipped = _adapter_modules(model)
    state = {}
    for path, module in model.named_modules():
        if module not in skipped:
            prefix = f"{plain_name(model, path)}.".lstrip(".")
            for name, tensor in (module._parameters | module._buffers).items():
                if tensor is not None and name not in module._non_persistent_buffers_set:
                    state[prefix + name] = tensor
    return state


def trained_state(model: nn.Module) -> dict[str, Tensor]:
    """The part of `named_state` that training moves: what is not frozen, and the routers' buffers."""
    routers = {module.router for module in model.modules() if isinstance(module, MoELayer)}
    routers |= {module for module in model.modules() if isinstance(module, TopKRouter)}
    moving = {id(buffer) for router in routers if _has_moved(router) for buffer in router.buffers()}
    return {name: t for name, t in named_state(model).items() if t.requires_grad or id(t) in moving}


def moving_biases(model: nn.Module) -> list[str]:
    """The names of the selection biases that `update_balance` moves."""
    routers = [module for module in model.modules() if isinstance(module, TopKRouter) and module.bias_step]
    biases = {id(router.selection_bias) for router in routers}
    return [name for name, tensor in named_state(model).items() if id(tensor) in biases]


def _has_moved(router: nn.Module) -> bool:
    """Of another router than ours it is not known, so it is taken for granted."""
    return not isinstance(router, TopKRouter) or bool(router.bias_step or router.selection_bias.any())


def _adapter_modules(model: nn.Module) -> set[nn.Module]:
    """Ours, and all that PEFT has added beside the modules that it wraps."""
    added: set[nn.Module] = set()
    for module in model.modules():
        if isinstance(module, Adapter):
            added.add(module)
        elif is_from(module, "peft"):
            for name, child in module.named_children():
                if name not in ("base_model", "model", "base_layer", "original_module"):
                    added.update(child.modules())
    return added

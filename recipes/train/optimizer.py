"""AdamW, alone or beside Muon, and their learning rate."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer

from moe_kernels.modules import ExpertMuon
from moe_kernels.recipes.config.recipe import TrainConfig


def _is_matrix(name: str, parameter: Tensor) -> bool:
    return parameter.dim() > 1 and not name.endswith("bias")


def takes_muon(config: TrainConfig, name: str, parameter: Tensor) -> bool:
    """Muon is for the hidden layers: not for the embeddings, the routers or the shared experts' gates."""
    hidden = name.startswith("blocks.") and not name.endswith(("router.weight", "gate.weight"))
    return config.optimizer == "muon" and hidden and _is_matrix(name, parameter)


def build_optimizers(model: nn.Module, config: TrainConfig) -> list[Optimizer]:
    """Matrices decay; norms and biases do not. A fused step takes one mesh, so each gets its own groups."""
    groups, hidden, decay = defaultdict(list), [], config.weight_decay
    for name, parameter in model.named_parameters():
        if takes_muon(config, name, parameter):
            hidden.append(parameter)
        else:
            groups[_is_matrix(name, parameter), getattr(parameter, "device_mesh", None)].append(parameter)
    options = [{"params": group, "weight_decay": decay * decays} for (decays, _), group in groups.items()]
    adamw = AdamW(options, betas=(config.beta1, config.beta2), fused=True)
    if not hidden:
        return [adamw]
    # Moonshot's scaling (arXiv 2502.16982) gives Muon's updates the size of AdamW's, so one rate serves both.
    scaling = {"adjust_lr_fn": "match_rms_adamw", "weight_decay": decay}
    return [adamw, ExpertMuon(hidden, momentum=config.muon_momentum, **scaling)]


def moments(model: nn.Module, optimizers: list[Optimizer]) -> dict[str, dict[str, Tensor]]:
    """The optimizers' state by its name, then by the parameter's: nothing particular to a torch release."""
    found: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, parameter in model.named_parameters():
        for optimizer in optimizers:
            for moment, tensor in optimizer.state.get(parameter, {}).items():
                if moment != "step":
                    found[moment][name] = tensor
    return found


def allocate_moments(optimizers: list[Optimizer], step: int) -> None:
    """Give each optimizer the state that it has after `step`, in zeros for a checkpoint to fill."""
    for optimizer in optimizers:
        is_adamw = isinstance(optimizer, AdamW)
        names = ("exp_avg", "exp_avg_sq") if is_adamw else ("momentum_buffer",)
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            state = optimizer.state[parameter] = {name: torch.zeros_like(parameter) for name in names}
            if is_adamw:
                state["step"] = torch.tensor(float(step), device=parameter.device)


def learning_rate(config: TrainConfig, step: int) -> float:
    """The rate for `step`, which counts from 1."""
    if step <= config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps
    done = (step - config.warmup_steps) / (config.steps - config.warmup_steps)
    left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "none": 1}[config.decay]
    return config.learning_rate * (config.final_rate_share + (1 - config.final_rate_share) * left)

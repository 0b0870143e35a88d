"""AdamW and its learning rate."""

import math
from collections import defaultdict

from torch import nn
from torch.optim import AdamW

from moe_kernels.recipes.config.recipe import TrainConfig


def build_optimizer(model: nn.Module, config: TrainConfig) -> AdamW:
    """Matrices decay; norms and biases do not. A fused step takes one mesh, so each gets its own groups."""
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        decays = parameter.dim() > 1 and not name.endswith("bias")
        groups[decays, getattr(parameter, "device_mesh", None)].append(parameter)
    decay = config.weight_decay
    options = [{"params": group, "weight_decay": decay * decays} for (decays, _), group in groups.items()]
    return AdamW(options, betas=(config.beta1, config.beta2), fused=True)


def learning_rate(config: TrainConfig, step: int) -> float:
    """The rate for `step`, which counts from 1."""
    if step <= config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps
    done = (step - config.warmup_steps) / (config.steps - config.warmup_steps)
    left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "none": 1}[config.decay]
    return config.learning_rate * (config.final_rate_share + (1 - config.final_rate_share) * left)

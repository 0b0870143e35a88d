"""What a recipe costs, worked out on the meta device."""

from dataclasses import dataclass

import torch
from torch import nn

from moe_kernels.modules import GroupedExpertFFN
from moe_kernels.recipes.config.recipe import Recipe
from moe_kernels.recipes.decoder import Decoder


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """A model's parameter counts, and what a training step of it takes.

    Args:
        experts: the routed experts' parameters.
        active: those that one token meets, with both embeddings.
        flops: of the matmuls, forward and backward, for one token.
        activation_bytes: about what one token keeps for the backward pass.
    """

    total: int
    experts: int
    active: int
    flops: int
    activation_bytes: int

    @property
    def state_bytes(self) -> int:
        """Float32 weights, gradients and AdamW's two moments."""
        return 16 * self.total


def _count(*modules: nn.Module) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def measure(recipe: Recipe) -> Sizes:
    """The sizes of a recipe's model, which is never allocated."""
    with torch.device("meta"):
        model = Decoder(recipe)
    config, moe = recipe.model, recipe.moe
    groups = [module for module in model.modules() if isinstance(module, GroupedExpertFFN)]
    total, experts = _count(model), _count(*groups)
    active = total - experts + experts // moe.num_experts * moe.top_k
    # PaLM's count (arXiv 2204.02311, appendix B), which takes no credit for the causal mask.
    attention = 12 * config.layers * config.heads * config.head_size * recipe.train.seq_len

    linears = sum(m.in_features + m.out_features for m in model.blocks.modules() if isinstance(m, nn.Linear))
    rows = sum(config.hidden_size + moe.top_k * group.gate_up_proj.shape[1] for group in groups)
    float32 = (3 * config.layers + 1) * config.hidden_size + 3 * config.vocab_size  # norms, router and loss
    return Sizes(
        total=total,
        experts=experts,
        active=active,
        flops=6 * (active - _count(model.embedding)) + attention,
        activation_bytes=(4 if recipe.train.dtype == "float32" else 2) * (linears + rows) + 4 * float32,
    )


def describe(recipe: Recipe) -> list[str]:
    """The lines of the dry run's report."""
    sizes, train = measure(recipe), recipe.train
    tokens = -(-train.batch_size // train.accumulation) * train.seq_len
    return [
        f"total parameters    {sizes.total:,}",
        f"expert parameters   {sizes.experts:,}",
        f"active parameters   {sizes.active:,}",
        f"FLOPs a token       {sizes.flops:,} (forward and backward)",
        f"memory, state       {in_units(sizes.state_bytes)} (weights, gradients and AdamW, over all ranks)",
        f"memory, activations {in_units(sizes.activation_bytes * tokens)} "
        f"(an estimate for {tokens:,} tokens a micro-batch, over all ranks)",
    ]


def in_units(count: float) -> str:
    """A number of bytes, for people."""
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"

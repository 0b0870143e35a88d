"""What a recipe costs, worked out on the meta device."""

from dataclasses import dataclass

import torch
from torch import nn

from moe_kernels.modules import GroupedExpertFFN
from moe_kernels.recipes.config.recipe import Recipe
from moe_kernels.recipes.decoder import Decoder
from moe_kernels.recipes.train.optimizer import takes_muon


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """A model's parameter counts, and what a training step of it takes.

    Args:
        experts: the routed experts' parameters.
        active: those that one token meets, with both embeddings.
        flops: of the matmuls, forward and backward, for one token.
        activation_bytes: about what one token keeps for the backward pass.
        checkpoint_bytes: float32 weights, and the optimizer's one or two moments.
    """

    total: int
    experts: int
    active: int
    flops: int
    activation_bytes: int
    checkpoint_bytes: int

    @property
    def state_bytes(self) -> int:
        """The checkpoint's tensors, and the gradients."""
        return self.checkpoint_bytes + 4 * self.total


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
    kept = 0 if moe.low_memory else moe.top_k
    rows = sum(config.hidden_size + kept * group.gate_up_proj.shape[1] for group in groups)
    norms = 3 * config.layers * config.hidden_size  # in float32, as are the router's input and the loss
    blocks = (4 if recipe.train.dtype == "float32" else 2) * (linears + rows) + 4 * norms
    if recipe.train.activation_checkpointing:
        blocks = blocks // config.layers + 4 * config.layers * config.hidden_size
    muon = sum(p.numel() for name, p in model.named_parameters() if takes_muon(recipe.train, name, p))
    return Sizes(
        total=total,
        experts=experts,
        active=active,
        flops=6 * (active - _count(model.embedding)) + attention,
        activation_bytes=blocks + 4 * (config.hidden_size + 3 * config.vocab_size),
        checkpoint_bytes=12 * total - 4 * muon,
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
        f"memory, state       {in_units(sizes.state_bytes)} (weights, gradients, moments; over all ranks)",
        f"memory, activations {in_units(sizes.activation_bytes * tokens)} "
        f"(an estimate for {tokens:,} tokens a micro-batch, over all ranks)",
    ]


def in_units(count: float) -> str:
    """A number of bytes, for people."""
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"

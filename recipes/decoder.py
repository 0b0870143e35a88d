"""A plain pre-norm decoder: RMSNorm, grouped-query attention with rotary positions, and `MoELayer`s."""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moe_kernels import ClampedSwiGLU
from moe_kernels.modules import MoELayer, TopKRouter
from moe_kernels.modules.experts import SharedExpert
from moe_kernels.recipes.config.recipe import ModelConfig, Recipe
from moe_kernels.recipes.errors import explained

NORM_EPS = 1e-5
Part = TypeVar("Part", bound=nn.Module)


class Attention(nn.Module):
    """Causal self-attention."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        kv_heads = config.kv_heads or config.heads
        self.heads, self.head_size = (config.heads, kv_heads, kv_heads), config.head_size
        self.qkv = nn.Linear(config.hidden_size, sum(self.heads) * config.head_size, bias=False)
        self.out = nn.Linear(config.heads * config.head_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor, rotation: Tensor) -> Tensor:
        """`x [B, S, H]`, and the rotary angles' cosines and sines `[2, S, 1, head_size / 2]`."""
        q, k, v = rearrange(self.qkv(x), "b s (h d) -> b s h d", d=self.head_size).split(self.heads, dim=2)
        cos, sin = rotation.to(q.dtype)
        # The heads stay innermost in memory, which is the order that attention's kernels read and write.
        q, k, v = (part.transpose(1, 2) for part in (_rotate(q, cos, sin), _rotate(k, cos, sin), v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape[1] != k.shape[1])
        return self.out(rearrange(mixed, "b h s d -> b s (h d)"))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


def _router(recipe: Recipe) -> TopKRouter:
    options = recipe.router.model_dump()
    options |= {name: options[name] or None for name in ("capacity_factor", "round_to", "max_slots")}
    if options.pop("layer_losses") == "mean":
        options |= {
            name: options[name] / len(recipe.model.moe_blocks) for name in options if name.endswith("_loss")
        }
    return TopKRouter(recipe.model.hidden_size, recipe.moe.num_experts, recipe.moe.top_k, **options)


def _feed_forward(recipe: Recipe, has_experts: bool) -> nn.Module:
    hidden, dense_size, moe = recipe.model.hidden_size, recipe.model.dense_ffn_size, recipe.moe
    clamped = ClampedSwiGLU(limit=moe.swiglu_limit, alpha=moe.swiglu_alpha, up_offset=moe.swiglu_up_offset)
    activation = clamped if moe.activation == "clamped_swiglu" else moe.activation
    common: dict = {"activation": activation, "bias": moe.bias}
    if recipe.model.dense or not has_experts:
        width = moe.top_k * moe.ffn_size + moe.shared_ffn_size if has_experts else dense_size
        return SharedExpert(hidden, width, gate=False, device=None, dtype=None, **common)
    options = moe.model_dump(include={"shared_ffn_size", "shared_gate", "low_memory"})
    options["precision"] = None if moe.precision == "none" else moe.precision
    with explained("in [moe] and [router]", ValueError):
        return MoELayer(
            hidden, moe.ffn_size, moe.num_experts, moe.top_k, router=_router(recipe), **options, **common
        )


def _initialised(module: Part, std: float) -> Part:
    """With a deviation, every matrix is drawn anew: the experts' and routers' too, though no `Linear`s."""
    for name, parameter in module.named_parameters() if std else ():
        if name.endswith("bias"):
            nn.init.zeros_(parameter)
        elif parameter.dim() > 1:
            nn.init.normal_(parameter, std=std)
    return module


class Block(nn.Module):
    """Attention, then experts or a dense network."""

    def __init__(self, recipe: Recipe, number: int) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(recipe.model.hidden_size, NORM_EPS)
        self.attention = Attention(recipe.model)
        self.ffn_norm = nn.RMSNorm(recipe.model.hidden_size, NORM_EPS)
        self.ffn = _feed_forward(recipe, number in recipe.model.moe_blocks)

    def forward(self, x: Tensor, rotation: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), rotation)
        return x + self.ffn(self.ffn_norm(x))


class Decoder(nn.Module):
    """Tokens `[B, S]` → the next tokens' logits `[B, S, vocab_size]`.

    Args:
        place: gets each block as soon as it exists, and may shard it: so no device holds the whole model.
    """

    def __init__(self, recipe: Recipe, place: Callable[[Block], Block] = lambda block: block) -> None:
        super().__init__()
        config = self.config = recipe.model
        self.recomputes, std = recipe.train.activation_checkpointing, config.init_std
        self.embedding = _initialised(nn.Embedding(config.vocab_size, config.hidden_size), std)
        self.blocks = nn.ModuleList(place(_initialised(Block(recipe, n), std)) for n in range(config.layers))
        self.norm = nn.RMSNorm(config.hidden_size, NORM_EPS)
        self.head = _initialised(nn.Linear(config.hidden_size, config.vocab_size, bias=False), std)

    def forward(self, tokens: Tensor) -> Tensor:
        size, device = self.config.head_size, tokens.device
        speeds = self.config.rope_base ** (-torch.arange(0, size, 2, device=device) / size)
        angles = torch.arange(tokens.shape[1], device=device)[:, None] * speeds
        x, rotation = self.embedding(tokens), torch.stack([angles.cos(), angles.sin()])[:, :, None]
        for block in self.blocks:
            if self.recomputes and self.training:
                x = checkpoint(block, x, rotation, use_reentrant=False)
            else:
                x = block(x, rotation)
        return self.head(self.norm(x))

"""A plain pre-norm decoder: RMSNorm, grouped-query attention with rotary positions, and `MoELayer`s."""

from collections.abc import Callable
from dataclasses import asdict

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from moe_kernels import ClampedSwiGLU
from moe_kernels.modules import MoELayer, TopKRouter
from moe_kernels.modules.experts import SharedExpert
from moe_kernels.recipes.config.recipe import ModelConfig, Recipe
from moe_kernels.recipes.errors import InputError

_NORM_EPS = 1e-5


class Attention(nn.Module):
    """Causal self-attention."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        kv_heads = config.kv_heads or config.heads
        self.heads, self.head_size = (config.heads, kv_heads, kv_heads), config.head_size
        self.qkv = nn.Linear(config.hidden_size, sum(self.heads) * config.head_size, bias=False)
        self.out = nn.Linear(config.heads * config.head_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        """`x [B, S, H]`, and the rotary angles `[S, head_size / 2]`."""
        q, k, v = rearrange(self.qkv(x), "b s (h d) -> b h s d", d=self.head_size).split(self.heads, dim=1)
        cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
        q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape[1] != k.shape[1])
        return self.out(rearrange(mixed, "b h s d -> b s (h d)"))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


def _router(recipe: Recipe) -> TopKRouter:
    options: dict = asdict(recipe.router) | {"capacity_factor": recipe.router.capacity_factor or None}
    try:
        return TopKRouter(recipe.model.hidden_size, recipe.moe.num_experts, recipe.moe.top_k, **options)
    except ValueError as error:
        raise InputError(f"in [moe] and [router], {error}") from None


def _feed_forward(recipe: Recipe, has_experts: bool) -> nn.Module:
    hidden, dense_size, moe = recipe.model.hidden_size, recipe.model.dense_ffn_size, recipe.moe
    clamped = ClampedSwiGLU(limit=moe.swiglu_limit, alpha=moe.swiglu_alpha, up_offset=moe.swiglu_up_offset)
    activation = clamped if moe.activation == "clamped_swiglu" else moe.activation
    common: dict = {"activation": activation, "bias": moe.bias}
    if not has_experts:
        return SharedExpert(hidden, dense_size, gate=False, device=None, dtype=None, **common)
    sizes = hidden, moe.ffn_size, moe.num_experts, moe.top_k
    return MoELayer(*sizes, shared_ffn_size=moe.shared_ffn_size, router=_router(recipe), **common)


class Block(nn.Module):
    """Attention, then experts or a dense network."""

    def __init__(self, recipe: Recipe, number: int) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(recipe.model.hidden_size, _NORM_EPS)
        self.attention = Attention(recipe.model)
        self.ffn_norm = nn.RMSNorm(recipe.model.hidden_size, _NORM_EPS)
        self.ffn = _feed_forward(recipe, number in recipe.model.moe_blocks)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), angles)
        return x + self.ffn(self.ffn_norm(x))


class Decoder(nn.Module):
    """Tokens `[B, S]` → the next tokens' logits `[B, S, vocab_size]`.

    Args:
        place: gets each block as soon as it exists, and may shard it: so no device holds the whole model.
    """

    def __init__(self, recipe: Recipe, place: Callable[[Block], Block] = lambda block: block) -> None:
        super().__init__()
        config = self.config = recipe.model
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(place(Block(recipe, number)) for number in range(config.layers))
        self.norm = nn.RMSNorm(config.hidden_size, _NORM_EPS)
        self.head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        size, device = self.config.head_size, tokens.device
        speeds = self.config.rope_base ** (-torch.arange(0, size, 2, device=device) / size)
        angles = torch.arange(tokens.shape[1], device=device)[:, None] * speeds
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, angles)
        return self.head(self.norm(x))

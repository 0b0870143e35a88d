"""The decoder's weights under transformers' names. What an architecture has beyond them stays zero."""

from collections.abc import Iterator
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from moe_kernels.modules import MoELayer
from moe_kernels.recipes.decoder import Decoder

Named = Iterator[tuple[str, Tensor]]

_NO_SINK = -1e4  # the logit of gpt-oss's attention sink, at which it takes no attention


@torch.no_grad()
def copy_weights(ours: Decoder, theirs: nn.Module, model_type: str) -> None:
    """Fill `theirs`. A feed-forward network that is wider there is padded with zeros, which add nothing."""
    targets = theirs.state_dict()
    for target in targets.values():
        target.zero_()
    for name, tensor in _decoder(ours, model_type):
        targets[name][tuple(map(slice, tensor.shape))] = tensor


def _decoder(model: Decoder, model_type: str) -> Named:
    yield "model.embed_tokens.weight", model.embedding.weight
    yield "model.norm.weight", model.norm.weight
    yield "lm_head.weight", model.head.weight
    for number, block in enumerate(model.blocks):
        yield from _under(f"model.layers.{number}", _block(block, model_type))


def _block(block: Any, model_type: str) -> Named:
    attention = block.attention
    yield "input_layernorm.weight", block.attention_norm.weight
    yield "post_attention_layernorm.weight", block.ffn_norm.weight
    parts = attention.qkv.weight.split([count * attention.head_size for count in attention.heads])
    for name, weight in zip("qkvo", (*parts, attention.out.weight), strict=True):
        yield f"self_attn.{name}_proj.weight", weight
    is_sparse = isinstance(block.ffn, MoELayer)
    if is_sparse and model_type != "glm4_moe" and block.ffn.router.selection_bias.any():
        raise ValueError("the run has a selection bias from train.init_from")
    if model_type == "gpt_oss":
        yield "self_attn.sinks", torch.full([attention.heads[0]], _NO_SINK)
        yield from _under("mlp", _gpt_oss_layer(block.ffn))
    else:
        yield from _under("mlp", _layer(block.ffn, model_type) if is_sparse else _network(block.ffn))


def _network(network: Any, factor: float = 1.0) -> Named:
    for kind, tensor in network.gate_up_proj.named_parameters():
        yield from zip((f"gate_proj.{kind}", f"up_proj.{kind}"), tensor.chunk(2), strict=True)
    yield from (
        (f"down_proj.{kind}", tensor * factor) for kind, tensor in network.down_proj.named_parameters()
    )


def _layer(layer: Any, model_type: str) -> Named:
    """The router's `scale` goes into the experts' last projection."""
    yield "gate.weight", layer.router.weight
    yield "experts.gate_up_proj", layer.experts.gate_up_proj
    yield "experts.down_proj", layer.experts.down_proj * layer.router.scale
    if model_type == "glm4_moe":
        # Some releases mask scores with 0, so none may be negative. A shift changes no choice.
        bias = layer.router.selection_bias
        yield "gate.e_score_correction_bias", bias - bias.min()
    if layer.shared is None:
        return
    if model_type == "glm4_moe":
        yield from _under("shared_experts", _network(layer.shared))
    elif layer.shared.gate is None:
        yield from _under("shared_expert", _network(layer.shared, factor=2))  # a gate of zeros halves it
    else:
        yield from _under("shared_expert", _network(layer.shared))
        yield "shared_expert_gate.weight", layer.shared.gate.weight


def _gpt_oss_layer(layer: Any) -> Named:
    """Its matrices are `[in, out]`, and its gate and up columns alternate."""
    experts, scale = layer.experts, layer.router.scale
    yield from _under("router", layer.router.named_parameters())
    yield "experts.gate_up_proj", rearrange(experts.gate_up_proj, "e (part i) h -> e h (i part)", part=2)
    yield "experts.down_proj", experts.down_proj.mT * scale
    if experts.down_proj_bias is not None:
        yield (
            "experts.gate_up_proj_bias",
            rearrange(experts.gate_up_proj_bias, "e (part i) -> e (i part)", part=2),
        )
        yield "experts.down_proj_bias", experts.down_proj_bias * scale


def _under(prefix: str, named: Named) -> Named:
    return ((f"{prefix}.{name}", tensor) for name, tensor in named)

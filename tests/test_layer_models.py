"""With the same weights, MoELayer equals the MoE blocks of transformers."""

from importlib import import_module

import pytest
import torch
from einops import rearrange

from moe_kernels import ClampedSwiGLU
from moe_kernels.modules import MoELayer, TopKRouter
from tests.oracle import assert_close

transformers = pytest.importorskip("transformers")

H, I, E, K = 16, 12, 16, 4  # noqa: E741
DEEPSEEK = {
    "n_routed_experts": E,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "n_shared_experts": 2,
}
MODELS = {  # name -> block, config, router settings, layer settings
    "mixtral": ("MixtralSparseMoeBlock", {"num_local_experts": E}, {}, {}),
    "olmoe": ("OlmoeSparseMoeBlock", {"num_experts": E}, {"normalize": False}, {}),
    "qwen2_moe": (
        "Qwen2MoeSparseMoeBlock",
        {"num_experts": E, "shared_expert_intermediate_size": 20},
        {"normalize": False},
        {"shared_ffn_size": 20, "shared_gate": True},
    ),
    "qwen3_moe": ("Qwen3MoeSparseMoeBlock", {"num_experts": E, "norm_topk_prob": True}, {}, {}),
    "deepseek_v3": (
        "DeepseekV3MoE",
        DEEPSEEK,
        {"score": "sigmoid", "scale": 2.5, "num_groups": 4, "top_groups": 2},
        {"shared_ffn_size": 2 * I},
    ),
    "gpt_oss": (
        "GptOssMLP",
        {"num_local_experts": E},
        {"bias": True},
        {"bias": True, "activation": ClampedSwiGLU(limit=7.0, alpha=1.702, up_offset=1.0)},
    ),
}
RENAMES = {
    "gate.weight": "router.weight",
    "gate.e_score_correction_bias": "router.selection_bias",
    "shared_expert_gate.weight": "shared.gate.weight",
}


def in_our_layout(name, tensors):
    ours = {}
    for key, tensor in tensors.items():
        key = RENAMES.get(key, key).replace("shared_experts.", "shared.").replace("shared_expert.", "shared.")
        if name == "gpt_oss" and key.endswith("proj"):
            tensor = tensor.mT
        if name == "gpt_oss" and "gate_up" in key:
            tensor = rearrange(tensor, "e (i two) ... -> e (two i) ...", two=2)
        ours[key] = tensor
    if "shared.up_proj.weight" in ours:
        ours["shared.gate_up_proj.weight"] = torch.cat(
            [ours.pop(f"shared.{p}_proj.weight") for p in ("gate", "up")]
        )
    return ours


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_equal_those_of_transformers(device, name):
    block_name, sizes, routing, options = MODELS[name]
    config = transformers.AutoConfig.for_model(
        name, hidden_size=H, intermediate_size=I, moe_intermediate_size=I, num_experts_per_tok=K, **sizes
    )
    config._experts_implementation = "eager"
    module = import_module(f"transformers.models.{name}.modeling_{name}")
    block = getattr(module, block_name)(config).to(device)
    for key, tensor in block.state_dict().items():
        tensor.normal_(std=1.0 if "experts." in key else 0.3)  # large enough to reach gpt-oss's clamp
    layer = MoELayer(H, I, E, K, router=TopKRouter(H, E, K, **routing), **options).to(device)
    layer.load_state_dict({"router.selection_bias": torch.zeros(E)} | in_our_layout(name, block.state_dict()))

    x = torch.randn(2, 25, H, device=device, requires_grad=True)
    got, want, grad = layer(x), block(x), torch.randn_like(x)
    want = want[0] if isinstance(want, tuple) else want
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(out, x, grad, retain_graph=True)[0] for out in (got, want)))
    torch.autograd.backward([got, want], [grad, grad])
    expected = in_our_layout(name, {key: p.grad for key, p in block.named_parameters()})
    for key, parameter in layer.named_parameters():
        assert_close(parameter.grad, expected[key], name=key)

"""The transformers hook in the ways that scripts use it."""

import copy
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from moe_kernels import ClampedSwiGLU
from tests.hf_models import (
    assert_same,
    causal_lm,
    experts_of,
    results,
    tiny_config,
    token_ids,
    trainer,
    transformers,
)
from tests.oracle import assert_close

from moe_kernels.modules.integrations.transformers import experts as hf  # isort: skip  (after the import that skips without transformers)
from moe_kernels.modules.integrations.transformers.gates import fused_activation  # isort: skip

pytestmark = pytest.mark.filterwarnings("ignore:moe_kernels.*runs unfused")
hf.register()


def one_layer(family, device):
    """An experts module, and arguments for it."""
    experts = experts_of(causal_lm(family))[0].to(device)
    x = torch.randn(9, 32, device=device, requires_grad=True)
    ids = torch.rand(9, 4, device=device).argsort()[:, :2]
    return experts, (x, ids, torch.rand(9, 2, device=device, requires_grad=True))


def run(experts, implementation, x, ids, weights):
    experts.config._experts_implementation = implementation
    x.grad = weights.grad = None
    return results(experts, experts(x, ids, weights)) | {"x": x.grad, "weights": weights.grad}


def assert_matches_eager(experts, arguments):
    assert_same(run(experts, "moe_kernels", *arguments), run(experts, "eager", *arguments))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_checkpoints_go_both_ways(family, tmp_path, device):
    ours = causal_lm(family, experts_implementation="moe_kernels").to(device).eval()
    ids = token_ids(device)
    logits = ours(ids).logits
    ours.save_pretrained(tmp_path / "ours")
    load = transformers.AutoModelForCausalLM.from_pretrained
    plain = load(tmp_path / "ours", experts_implementation="eager").to(device)
    assert_close(logits, plain(ids).logits)
    plain.save_pretrained(tmp_path / "plain")
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / "ours" / name).read_bytes() == (tmp_path / "plain" / name).read_bytes()
    back = load(tmp_path / "plain", experts_implementation="moe_kernels").to(device)
    assert back.get_experts_implementation() == {"": "moe_kernels"}
    assert torch.equal(back(ids).logits, logits)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "nemotron_h"])
def test_each_layout_on_each_back_end(family, backend, device):
    assert_matches_eager(*one_layer(family, device))


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_sentinel_ids_add_nothing(family, fused, device):
    experts, (x, ids, weights) = one_layer(family, device)
    if not fused:
        experts._apply_gate = functools.partial(type(experts)._apply_gate, experts)
    away = torch.rand(ids.shape, device=device) < 0.5
    got = run(experts, "moe_kernels", x, ids.masked_fill(away, experts.num_experts), weights)
    want = run(experts, "eager", x, ids, weights.detach().masked_fill(away, 0).requires_grad_())
    assert not got["weights"][away].any()
    assert_same(got, want | {"weights": want["weights"].masked_fill(away, 0)})


def test_gpt_oss_is_fused_and_its_weights_are_never_copied(device):
    experts, arguments = one_layer("gpt_oss", device)
    assert fused_activation(experts) == (ClampedSwiGLU(limit=7.0, alpha=1.702, up_offset=1.0), True)
    sizes, made = {experts.gate_up_proj.numel(), experts.down_proj.numel()}, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **kwargs or {})
            for tensor in out if isinstance(out, tuple | list) else [out]:
                if isinstance(tensor, torch.Tensor) and tensor.numel() in sizes:
                    made.append(tensor.data_ptr())
            return out

    experts.config._experts_implementation = "moe_kernels"
    with Watch():
        experts(*arguments).sum().backward()
    kept = experts.gate_up_proj, experts.down_proj, experts.gate_up_proj.grad, experts.down_proj.grad
    assert set(made) == {t.data_ptr() for t in kept}


@pytest.mark.parametrize("family", ["qwen3_moe", "nemotron_h", "deepseek_v4"])
def test_every_activation_of_transformers_matches_eager(family, device):
    experts, arguments = one_layer(family, device)
    fused = set()
    for name in sorted(transformers.activations.ACT2FN.keys() - {"xielu"}):  # xielu has bfloat16 constants
        experts.act_fn = transformers.activations.ACT2FN[name].to(device)
        assert_matches_eager(experts, arguments)
        fused |= {name} if fused_activation(experts) else set()
    assert {"silu", "swish"} <= fused
    assert not {"quick_gelu", "gelu_10", "prelu"} & fused


def patch_instance(experts, monkeypatch):
    experts._apply_gate = lambda pre: pre[..., ::2].tanh() * pre[..., 1::2]


def patch_class(experts, monkeypatch):
    original = type(experts)._apply_gate
    monkeypatch.setattr(type(experts), "_apply_gate", functools.wraps(original)(lambda *a: 2 * original(*a)))


def release_changes_the_gate(experts, monkeypatch):
    def _apply_gate(self, gate_up):
        return gate_up[..., ::2] * gate_up[..., 1::2] * self.alpha

    monkeypatch.setattr(type(experts)._apply_gate, "__code__", _apply_gate.__code__)


def learn_a_constant(experts, monkeypatch):
    experts.alpha = torch.nn.Parameter(experts.down_proj.new_tensor(1.5))


@pytest.mark.parametrize("change", [patch_instance, patch_class, release_changes_the_gate, learn_a_constant])
def test_a_changed_gate_runs_unfused(change, device, monkeypatch):
    experts, arguments = one_layer("gpt_oss", device)
    assert_matches_eager(experts, arguments)
    change(experts, monkeypatch)
    assert fused_activation(experts) is None
    assert_matches_eager(experts, arguments)


def test_a_hook_on_the_activation_still_runs(device):
    experts, arguments = one_layer("qwen3_moe", device)
    experts.act_fn.register_forward_hook(lambda module, inputs, out: -out)
    assert_matches_eager(experts, arguments)


def test_an_option_of_a_later_transformers_is_refused(device, monkeypatch):
    assert not hf._UNKNOWN_OPTIONS
    experts, arguments = one_layer("qwen3_moe", device)
    monkeypatch.setitem(hf._UNKNOWN_OPTIONS, "has_input_scale", False)
    experts.has_input_scale = True
    with pytest.raises(ValueError, match="has_input_scale"):
        run(experts, "moe_kernels", *arguments)


@pytest.mark.parametrize("autocast", [False, True])
def test_float32_inputs_give_float32_results_from_bfloat16_matmuls(autocast, device):
    experts, arguments = one_layer("qwen3_moe", device)
    want = run(experts, "eager", *arguments)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        got = run(experts if autocast else experts.bfloat16(), "moe_kernels", *arguments)
    assert got["output"].dtype == torch.float32
    assert torch.equal(got["output"], got["output"].bfloat16().float())
    assert_same(got, want, 2e-2)


@pytest.mark.parametrize(("family", "dynamic"), [("qwen3_moe", False), ("gpt_oss", True)])
def test_compiles_to_one_graph(family, dynamic, device):
    torch.compiler.reset()
    experts, arguments = one_layer(family, device)
    want = run(experts, "eager", *arguments)
    experts.compile(fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert_same(run(experts, "moe_kernels", *arguments), want)


def test_generate(device):
    model, ids = causal_lm().to(device).eval(), token_ids(device)
    found = []
    for implementation in ("eager", "moe_kernels"):
        model.set_experts_implementation(implementation)
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        found.append(model.generate(ids, min_new_tokens=4, max_new_tokens=4, **options))
    assert torch.equal(found[1].sequences, found[0].sequences)
    assert_close(torch.stack(found[1].logits), torch.stack(found[0].logits))


def test_trainer_with_gradient_checkpointing(tmp_path):
    pytest.importorskip("accelerate")
    start, updates = causal_lm(), []
    for implementation in ("eager", "moe_kernels"):
        model = copy.deepcopy(start)
        model.set_experts_implementation(implementation)
        trainer(model, tmp_path, save_strategy="no").train()
        updates.append({name: p.cpu() - start.get_parameter(name) for name, p in model.named_parameters()})
    assert updates[0]["model.layers.0.mlp.experts.gate_up_proj"].any()
    assert_same(updates[1], updates[0], 2e-3)


def test_peft_target_parameters(device):
    peft = pytest.importorskip("peft")
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False)
    model, ids = peft.get_peft_model(causal_lm().to(device), config), token_ids(device)
    for _ in range(2):  # the second round would show weights that were cached
        found = []
        for implementation in ("eager", "moe_kernels"):
            model.set_experts_implementation(implementation)
            found.append(results(model, model(ids).logits))
        assert_same(found[1], found[0])
        assert sum("lora_" in name and bool(grad.any()) for name, grad in found[1].items()) == 8
        torch.optim.Adam(model.parameters(), lr=0.05).step()


def test_the_norm_after_each_expert_as_transformers_5_20_has_it(device):
    experts, (x, ids, weights) = one_layer("qwen3_moe", device)
    each = [experts(x, ids[:, [k]], torch.ones_like(weights[:, :1])) for k in range(2)]
    experts.has_post_expert_norm, experts.post_expert_norm = True, torch.nn.RMSNorm(32, device=device)
    want = sum(weights[:, [k]] * experts.post_expert_norm(rows) for k, rows in enumerate(each))
    assert_close(run(experts, "moe_kernels", x, ids, weights)["output"], want)


@pytest.mark.parametrize(("block", "width"), [((128, 128), 128), ((128, 128), 16), ((8, 16), 16), (None, 16)])
def test_the_experts_of_an_fp8_checkpoint(block, width, device):
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    config = tiny_config(transformers.Qwen3MoeConfig, moe_intermediate_size=width)
    dense = transformers.Qwen3MoeModel(config).layers[0].mlp.experts.to(device)
    settings = transformers.FineGrainedFP8Config(weight_block_size=block)
    model = replace_with_fp8_linear(transformers.Qwen3MoeModel(config), quantization_config=settings)
    experts = model.layers[0].mlp.experts.to_empty(device=device)
    for name in ("gate_up_proj", "down_proj"):
        codes, scales = getattr(experts, name).data, getattr(experts, f"{name}_scale_inv").data.uniform_()
        values = codes.copy_(torch.randn(codes.shape)).float()
        for row, across in zip(values.chunk(scales.shape[1], 1), scales.unbind(1), strict=True):
            for part, scale in zip(row.chunk(scales.shape[2], 2), across.unbind(1), strict=True):
                part *= scale[:, None, None]
        getattr(dense, name).requires_grad_(False).copy_(values)
    _, arguments = one_layer("qwen3_moe", device)
    assert_same(run(experts, "moe_kernels", *arguments), run(dense, "eager", *arguments))

"""Adapters that leave the package: for PEFT, for vLLM, and merged into a checkpoint."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file

from moe_kernels.backends import warn_once
from moe_kernels.modules import hf, lora, pack_experts
from tests.adapted import (
    IDS,
    base,
    beside_peft,
    differ,
    load_model,
    logits,
    on_attention,
    on_experts,
    peft,
    trained,
)
from tests.hf_models import assert_same, experts_of, results, trainer
from tests.oracle import assert_close
from tests.test_lora import assert_refused


def attached(model):
    lora.attach(model, 3, alpha=5)
    return trained(model)


def with_peft(model, **options):
    model = peft.get_peft_model(model, on_experts(**options))
    lora.accelerate(model)
    return trained(model)


@pytest.mark.parametrize(
    ("family", "adapt"),
    [("mixtral", attached), ("gpt_oss", attached), ("nemotron_h", attached), ("olmoe", with_peft)],
)
def test_plain_peft_opens_the_export(family, adapt, tmp_path):
    model = adapt(base(family))
    lora.export(torch.compile(model, backend="eager"), tmp_path)
    assert differ(logits(model), logits(base(family)))
    assert_close(logits(peft.PeftModel.from_pretrained(base(family), tmp_path)), logits(model), 1e-4)


def served(folder):
    """Each module's name in an adapter's folder -> its lora_A, and its lora_B times vLLM's scale."""
    config = json.loads((folder / "adapter_config.json").read_text())
    tensors = load_file(folder / "adapter_model.safetensors")
    names = {key.removeprefix("base_model.model.").rsplit(".", 2)[0] for key in tensors}
    pairs = {name: [tensors[f"base_model.model.{name}.lora_{x}.weight"] for x in "AB"] for name in names}
    return config["r"], {name: (a, b * config["lora_alpha"] / config["r"]) for name, (a, b) in pairs.items()}


@pytest.mark.parametrize(
    ("family", "adapt", "example"),
    [
        ("qwen3_moe", lambda model: with_peft(model, rank_pattern={"q_proj": 1}), "mlp.experts.3.gate_proj"),
        ("mixtral", attached, "block_sparse_moe.experts.3.w3"),
        ("phimoe", lambda m: with_peft(m, target_parameters=["down_proj"]), "block_sparse_moe.experts.0.w1"),
        ("nemotron_h", attached, "mixer.experts.3.up_proj"),
    ],
)
def test_vllms_adapters_add_to_the_published_checkpoints_own_matrices(family, adapt, example, tmp_path):
    model = adapt(base(family))
    lora.export(model, tmp_path / "adapter", layout="vllm")
    base(family).save_pretrained(tmp_path)
    weights, (rank, pairs) = load_file(tmp_path / "model.safetensors"), served(tmp_path / "adapter")
    assert any(name.endswith(example) for name in pairs)
    for name, (a, b) in pairs.items():
        assert len(a) == rank
        weights[f"{name}.weight"] += b @ a
    other = type(base(family)).from_pretrained(None, config=base(family).config, state_dict=weights)
    assert_close(logits(other), logits(model), 1e-4)


def test_vllm_gets_gpt_oss_stacked(tmp_path):
    model, plain = attached(base("gpt_oss")), base("gpt_oss")
    lora.export(model, tmp_path, layout="vllm")
    rank, pairs = served(tmp_path)
    assert len(pairs) == 4
    for name, (a, b) in pairs.items():
        experts = plain.get_submodule(name.removesuffix(".base_layer"))
        weight = experts.gate_up_proj if name.endswith("base_layer") else experts.down_proj
        weight.data += torch.einsum("ore,eri->eio", b.view(-1, rank, 4), a.view(4, rank, -1))
    assert_close(logits(plain), logits(model), 1e-4)


@pytest.mark.parametrize(
    ("make", "layout", "match"),
    [
        (base, "peft", "no adapters"),
        (lambda: attached(base()), "gguf", "layout must be one of"),
        (lambda: attached(base()).requires_grad_(), "peft", "embed_tokens.weight was trained too"),
        (lambda: with_peft(base(), modules_to_save=["lm_head"]), "vllm", "modules_to_save"),
        (lambda: peft.get_peft_model(base(), on_attention(use_dora=True)), "merged", "DoRA"),
    ],
)
def test_an_export_that_would_lack_something_is_refused(make, layout, match, tmp_path):
    with pytest.raises(ValueError, match=match):
        lora.export(make(), tmp_path / "out", layout)
    assert not list(tmp_path.iterdir())


def packed_and_decoded(family, format="nf4"):
    packed, dense = base(family), base(family)
    pack_experts(packed, format)
    for source, experts in zip(experts_of(packed), experts_of(dense), strict=True):
        for name in ("gate_up_proj", "down_proj"):
            getattr(experts, name).data = getattr(source, name).dequantize()
    return packed, dense


@pytest.mark.parametrize("adapt", [attached, with_peft])
@pytest.mark.parametrize(("family", "format"), [("mixtral", "nf4"), ("gpt_oss", "mxfp4")])
def test_adapters_over_packed_experts_train_and_merge(family, format, adapt, tmp_path):
    model, dense = map(adapt, packed_and_decoded(family, format))
    assert_same(results(model, model(IDS).logits), results(dense, dense(IDS).logits))
    want = logits(model)
    lora.export(model, tmp_path / "merged", layout="merged")
    assert len(list(tmp_path.glob("merged/*.safetensors"))) == 3  # two layers, and the rest
    assert_close(logits(load_model(tmp_path / "merged")), want, 1e-4)
    assert torch.equal(logits(model), want)
    merged = model.merge_and_unload() if adapt is with_peft else lora.merge(model) or model
    merged.save_pretrained(tmp_path / "in_place")
    assert_close(logits(load_model(tmp_path / "in_place")), want, 1e-4)


@pytest.mark.filterwarnings("error:.*decoded whole")
def test_plain_peft_over_packed_experts_runs_in_the_step_and_merges():
    warn_once.cache_clear()
    model, dense = (trained(peft.get_peft_model(m, on_experts())) for m in packed_and_decoded("qwen3_moe"))
    assert_same(results(model, model(IDS).logits), results(dense, dense(IDS).logits))
    assert_same(model.merge_and_unload().state_dict(), dense.merge_and_unload().state_dict())


def test_a_packed_model_resumes_and_reopens_with_its_adapters(tmp_path):
    base("mixtral").save_pretrained(tmp_path / "base")
    model, resumed = (attached(hf.load_packed(tmp_path / "base", "int4")) for _ in range(2))
    trainer(model, tmp_path, save_steps=1).train()
    trainer(resumed, tmp_path, save_strategy="no").train(str(tmp_path / "checkpoint-1"))
    assert_close(logits(resumed), logits(model))
    reopened = hf.load_packed(tmp_path / "checkpoint-2")
    assert_close(logits(reopened), logits(model), 1e-4)
    lora.attach(reopened, 3, alpha=5)  # to train on
    assert_same(reopened.state_dict(), model.state_dict())


def test_the_merged_checkpoint_holds_all_of_pefts_adapter(tmp_path):
    options = {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}
    model = with_peft(base(), target_parameters=["experts.down_proj", "gate.weight"], **options)
    lora.export(model, tmp_path, layout="merged")
    assert_same(load_model(tmp_path).state_dict(), copy.deepcopy(model).merge_and_unload().state_dict())
    with pytest.raises(FileExistsError, match="not an empty folder"):
        lora.export(model, tmp_path, layout="merged")


def test_adapters_that_rounding_would_take_are_not_merged(tmp_path):
    model = trained(beside_peft(base().bfloat16(), True))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data *= 1e-6
    assert_refused(model, ValueError, "would lose", lambda: lora.merge(model))
    assert_refused(model, ValueError, "would lose", lambda: lora.export(model, tmp_path / "out", "merged"))
    assert not list(tmp_path.iterdir())
    lora.merge(model, max_loss=1)
    assert not any(".experts.lora" in name for name in model.state_dict())

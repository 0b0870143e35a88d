"""LoRA on transformers' experts, against their eager code on merged weights."""

import copy
from functools import partial

import pytest
import torch

from moe_kernels.modules import lora
from tests.hf_models import assert_same, causal_lm, experts_of, results, token_ids, trainer, transformers
from tests.oracle import assert_close
from tests.test_lora import attach_trained


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "nemotron_h"])
def test_merged_checkpoint_runs_in_plain_transformers(family, tmp_path, device):
    model, ids = causal_lm(family).to(device).eval(), token_ids(device)
    before, names = model(ids).logits, list(model.state_dict())
    adapted = attach_trained(model, alpha=2)(ids).logits
    assert (adapted - before).norm() > 0.01 * before.norm()
    lora.merge(model)
    assert list(model.state_dict()) == names
    model.set_experts_implementation("eager")
    model.save_pretrained(tmp_path)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    assert_close(adapted, plain.to(device)(ids).logits, 1e-4)
    assert torch.equal(model(ids).logits, plain(ids).logits)


@pytest.mark.filterwarnings("ignore:moe_kernels.*runs unfused")
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_an_unknown_gate_takes_adapters_too(family, device):
    model, ids = attach_trained(causal_lm(family).to(device).eval()), token_ids(device)
    want = results(model, model(ids).logits)
    for experts in experts_of(model):
        experts._apply_gate = partial(type(experts)._apply_gate, experts)
    assert_same(results(model, model(ids).logits), want)


def test_gradients_equal_pefts(device):
    peft = pytest.importorskip("peft")
    base, ids = causal_lm(experts_implementation="eager").to(device), token_ids(device)
    ours = attach_trained(copy.deepcopy(base), alpha=2)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    theirs = peft.get_peft_model(
        base, peft.LoraConfig(r=3, lora_alpha=2, target_modules=[], target_parameters=targets)
    )
    pairs = []  # our parameter, theirs, and our layout -> theirs
    for name, wrapper in base.named_modules():
        if hasattr(wrapper, "parameter_name"):
            side = "lora_down" if wrapper.parameter_name == "down_proj" else "lora_up"
            adapter = ours.get_submodule(f"{name.removesuffix('.base_layer')}.{side}")
            pairs.append((adapter.a, wrapper.lora_A.default.weight, lambda a: a.flatten(0, 1)))
            pairs.append((adapter.b, wrapper.lora_B.default.weight, lambda b: b.permute(1, 2, 0).flatten(1)))
    assert len(pairs) == 8
    for mine, other, arrange in pairs:
        other.data.copy_(arrange(mine))
    got, want = (results(model, model(ids).logits) for model in (ours, theirs))
    assert_close(got["output"], want["output"], 1e-4)
    for mine, other, arrange in pairs:
        assert_close(arrange(mine.grad), other.grad, 1e-4)


def test_trainer_trains_only_the_adapters_and_resumes(tmp_path):
    pytest.importorskip("accelerate")
    start = attach_trained(causal_lm())
    model, resumed = copy.deepcopy(start), copy.deepcopy(start)
    trainer(model, tmp_path, save_steps=1).train()
    for name, parameter in model.named_parameters():
        assert torch.equal(parameter.cpu(), start.get_parameter(name)) == ("lora" not in name), name
    trainer(resumed, tmp_path, save_strategy="no").train(
        resume_from_checkpoint=str(tmp_path / "checkpoint-1")
    )
    assert_same(resumed.state_dict(), model.state_dict())


def test_another_implementation_cannot_skip_the_adapters():
    model = attach_trained(causal_lm())
    model.set_experts_implementation("grouped_mm")
    with pytest.raises(ValueError, match=r"until lora\.merge"):
        model(token_ids("cpu"))


def test_beside_peft_on_the_attention(tmp_path):
    peft = pytest.importorskip("peft")
    base, ids = causal_lm(), token_ids("cpu")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    model = attach_trained(peft.get_peft_model(copy.deepcopy(base), config), freeze_rest=False)
    found = results(model, model(ids).logits)
    assert len(found) == 1 + 2 * (2 + 4)
    model.save_pretrained(tmp_path)
    lora.save(model.get_base_model(), tmp_path / "experts.pt")
    lora.load(base, tmp_path / "experts.pt")
    assert_close(peft.PeftModel.from_pretrained(base, tmp_path)(ids).logits, found["output"])

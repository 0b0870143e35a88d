"""LoRA on transformers' experts, against their eager code on merged weights."""

import copy
import pickle
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from moe_kernels.modules import hf, lora, pack_experts
from tests.adapted import base, differ, load_model, logits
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


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "granitemoe", "nemotron_h"])
def test_from_pretrained_gives_the_trained_model(family, tmp_path):
    model = attach_trained(base(family), alpha=2)
    model.save_pretrained(tmp_path)
    assert differ(logits(model), logits(base(family)))
    assert_close(logits(load_model(tmp_path)), logits(model), 1e-4)


@pytest.mark.parametrize(
    ("family", "packed"), [("mixtral", False), ("nemotron_h", False), ("gpt_oss", False), ("mixtral", True)]
)
def test_a_reopened_folder_saves_whole_again(family, packed, tmp_path):
    model, load = base(family), hf.load_packed if packed else load_model
    if packed:
        pack_experts(model, "nf4")
    attach_trained(model, alpha=2, freeze_rest=False).save_pretrained(tmp_path / "first")
    first, other = load_file(tmp_path / "first/model.safetensors"), load(tmp_path / "first")
    shutil.rmtree(tmp_path / "first")
    other.save_pretrained(tmp_path / "second")
    torch.testing.assert_close(load_file(tmp_path / "second/model.safetensors"), first, rtol=0, atol=0)
    assert_close(logits(load(tmp_path / "second")), logits(model), 1e-4)
    assert_close(logits(other), logits(model), 1e-4)


def test_a_model_that_release_0_1_0_pickled_saves_its_adapters(tmp_path):
    model = attach_trained(base("mixtral"), alpha=2)
    del model.save_pretrained, model.model.save_pretrained
    old = pickle.dumps(model).replace(b"modules.lora.adapter", b"modules.lora_adapter")
    copy.deepcopy(pickle.loads(old)).save_pretrained(tmp_path)
    assert_close(logits(load_model(tmp_path)), logits(model), 1e-4)


def test_the_whole_model_saves_adapters_that_were_attached_to_a_part(tmp_path):
    model = base()
    attach_trained(model.model.layers[1])
    pickle.loads(pickle.dumps(model)).save_pretrained(tmp_path, state_dict=model.state_dict())
    assert differ(logits(model), logits(base()))
    assert_close(logits(load_model(tmp_path)), logits(model), 1e-4)
    with pytest.raises(ValueError, match="state_dict lacks"):
        model.save_pretrained(tmp_path, state_dict=base().state_dict())


@pytest.mark.parametrize("how", ["attach", "load", "merge"])
def test_a_reopened_model_takes_our_calls_and_counts_its_adapters_once(how, tmp_path):
    model = attach_trained(base("mixtral"), alpha=2)
    model.save_pretrained(tmp_path)
    lora.save(model, tmp_path / "a.pt")
    other = load_model(tmp_path)
    if how == "attach":
        with pytest.raises(ValueError, match="rank 3 and alpha 2"):
            lora.attach(other, 4)
        lora.attach(other, 3, alpha=2)
    elif how == "load":
        lora.load(other, tmp_path / "a.pt")
    if how != "merge":
        assert_same(*({n: p for n, p in m.named_parameters() if p.requires_grad} for m in (other, model)))
    lora.merge(other)
    other.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("adapter_*"))
    assert_close(logits(load_model(tmp_path)), logits(model), 1e-4)


def test_trainer_resumes_all_that_trains_under_renamed_keys(tmp_path):
    start = attach_trained(base("mixtral"), freeze_rest=False)
    model, resumed = copy.deepcopy(start), copy.deepcopy(start)
    trainer(model, tmp_path, save_steps=1).train()
    for name, parameter in model.named_parameters():
        assert torch.equal(parameter.cpu(), start.get_parameter(name)) == name.endswith("_proj"), name
    trainer(resumed, tmp_path, save_strategy="no").train(str(tmp_path / "checkpoint-1"))
    assert_same(resumed.state_dict(), model.state_dict())


def test_another_implementation_cannot_skip_the_adapters():
    model = attach_trained(causal_lm())
    model.set_experts_implementation("grouped_mm")
    with pytest.raises(ValueError, match=r"until lora\.merge"):
        model(token_ids("cpu"))

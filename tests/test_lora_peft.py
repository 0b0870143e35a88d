"""PEFT's own calls cover the experts' adapters, whether PEFT made them or `lora.attach` did."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from moe_kernels.modules import MoELayer, TopKRouter, lora
from tests.adapted import (
    EXPERTS,
    IDS,
    base,
    beside_peft,
    differ,
    learnt,
    load_model,
    logits,
    on_attention,
    on_experts,
    peft,
    trained,
)
from tests.hf_models import FAMILIES, assert_same, experts_of, results, strengthen, tiny_model, trainer
from tests.oracle import assert_close
from tests.test_lora import assert_refused

either_order = pytest.mark.parametrize("peft_first", [True, False])


def plain_and_accelerated(config, family="qwen3_moe"):
    plain = trained(peft.get_peft_model(base(family), config))
    fast = copy.deepcopy(plain)
    lora.accelerate(fast)
    return plain, fast


def assert_same_step(fast, plain):
    ids = IDS.to(plain.device)
    assert_same(*(results(model, model(ids).logits) for model in (fast, plain)))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3_moe", peft.LoraConfig(r=2, target_modules="all-linear")),
        ("mixtral", on_experts(target_parameters=["experts.down_proj"], use_rslora=True)),
        ("gpt_oss", on_experts(target_parameters=[*EXPERTS, "experts.down_proj_bias", "router.weight"])),
        ("nemotron_h", on_experts(r=1, target_modules=[])),
    ],
)
def test_accelerate_gives_pefts_numbers(family, config, device):
    plain, fast = plain_and_accelerated(config, family)
    assert differ(logits(plain), logits(base(family)))
    assert fast.state_dict().keys() == plain.state_dict().keys()
    assert_same_step(fast.to(device), plain.to(device))


def test_accelerate_builds_nothing_of_a_weights_size():
    def sizes_made(model):
        stored, sizes = {p.data_ptr() for p in model.parameters()}, set()

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                out = op(*args, **kwargs or {})
                if torch.is_tensor(out) and out.data_ptr() not in stored:
                    sizes.add(out.shape)
                return out

        with Watch():
            model(IDS).logits.sum().backward()
        return sizes

    plain, fast = plain_and_accelerated(on_experts())
    assert (4, 32, 32) in sizes_made(plain) - sizes_made(fast)


def test_named_adapters_and_their_switches():
    models = plain_and_accelerated(on_experts())
    for model in models:
        torch.manual_seed(1)
        model.add_adapter("other", on_experts(r=2, init_lora_weights=False))
    seen = []
    for switch in [
        lambda model: model.set_adapter("other"),
        lambda model: model.base_model.set_adapter(["default", "other"]),
        lambda model: (model.set_adapter("default"), model.merge_adapter()),
        lambda model: (model.unmerge_adapter(), model.disable_adapter_layers()),
    ]:
        for model in models:
            switch(model)
        want, got = map(logits, models)
        assert_close(got, want, 1e-4)
        assert all(differ(got, earlier) for earlier in seen)
        seen.append(got)
    assert_close(seen[-1], logits(base()), 1e-4)


def test_another_implementation_keeps_pefts_path():
    plain, fast = plain_and_accelerated(on_experts())
    fast.set_experts_implementation("eager")
    assert torch.equal(logits(fast), logits(plain))


def test_copies_keep_their_own_adapters():
    _, model = plain_and_accelerated(on_experts())
    want, copies = logits(model), [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert_close(logits(model.unload()), logits(base()))
    assert all(torch.equal(logits(other), want) for other in copies)


def test_accelerate_compiles_to_one_graph_inside_a_checkpoint(device):
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=EXPERTS, init_lora_weights=False)
    model = peft.get_peft_model(MoELayer(16, 12, 4, 2, device=device), config)
    experts, x = model.experts, torch.randn(5, 16, device=device)
    arguments = x, torch.randint(4, (5, 2), device=device), torch.rand(5, 2, device=device)
    want = results(experts, experts(*arguments))
    lora.accelerate(model)
    step = torch.compile(
        lambda *inputs: checkpoint(experts, *inputs, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    assert_same(results(experts, step(*arguments)), want)


@either_order
@pytest.mark.parametrize(
    ("family", "options"),
    [("mixtral", {"lora_dropout": 0.1}), ("gpt_oss", {"use_rslora": True, "alpha_pattern": {".*_proj": 7}})],
)
def test_pefts_calls_cover_attached_adapters(family, options, peft_first, tmp_path):
    config = on_attention(**options)
    model, untrained = trained(beside_peft(base(family), peft_first, config)), logits(base(family))
    want = logits(model)
    assert not config.target_parameters and learnt(model) == {"experts", "attention"}
    with model.disable_adapter():
        assert_close(logits(model), untrained)
    model.save_pretrained(tmp_path)
    assert_close(logits(peft.PeftModel.from_pretrained(base(family), tmp_path)), want, 1e-4)
    merged = model.merge_and_unload()
    assert merged.state_dict().keys() == base(family).state_dict().keys()
    assert_close(logits(merged), want, 1e-4)


def test_peft_takes_the_values_of_adapters_trained_before_it():
    model = base()
    lora.attach(model, 3, alpha=5)
    want = logits(trained(model))
    assert_close(logits(peft.get_peft_model(model, on_attention(use_rslora=True))), want)


@pytest.mark.parametrize("part", ["base_model.model", "base_model.model.model.layers.1.mlp"])
def test_attaching_to_a_part_of_a_peft_model(part, tmp_path):
    model = peft.get_peft_model(base(), on_attention())
    lora.attach(model.get_submodule(part), 3)
    trained(model).save_pretrained(tmp_path)
    assert learnt(model) == {"experts", "attention"}
    assert_close(logits(peft.PeftModel.from_pretrained(base(), tmp_path)), logits(model), 1e-4)


def test_transformers_own_add_adapter_takes_ours_in(tmp_path):
    model = base()
    lora.attach(model, 3)
    model.add_adapter(on_attention())
    trained(model).save_pretrained(tmp_path)
    assert learnt(model) == {"experts", "attention"}
    assert_close(logits(peft.PeftModel.from_pretrained(base(), tmp_path)), logits(model), 1e-4)


@either_order
@pytest.mark.parametrize("merged_first", [False, True])
@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_our_file_beside_pefts_folder_counts_once(peft_first, merged_first, tmp_path):
    model = trained(beside_peft(base(), True))
    want = logits(model)
    lora.save(model, tmp_path / "experts.pt")
    if merged_first:  # PEFT's folder then holds only the attention's
        lora.merge(model)
        assert_close(logits(model), want, 1e-4)
    model.save_pretrained(tmp_path)
    other = base()
    if not peft_first:
        lora.load(other, tmp_path / "experts.pt")
    other = peft.PeftModel.from_pretrained(other, tmp_path, is_trainable=True, low_cpu_mem_usage=True)
    if peft_first:
        lora.load(other, tmp_path / "experts.pt")
    assert_close(logits(other), want, 1e-4)
    assert all(p.requires_grad == ("lora" in name) for name, p in other.named_parameters())


def test_peft_takes_in_the_adapters_that_from_pretrained_opened(tmp_path):
    model = base()
    lora.attach(model, 3)
    trained(model).save_pretrained(tmp_path)
    second = peft.get_peft_model(load_model(tmp_path), on_attention())
    assert_close(logits(second), logits(model), 1e-4)
    trained(second).save_pretrained(tmp_path / "second")
    for saved in load_model(tmp_path / "second"), peft.AutoPeftModel.from_pretrained(tmp_path / "second"):
        assert_close(logits(saved), logits(second), 1e-4)


def test_a_state_dict_without_peft_loads_into_the_wrappers():
    source, model = base(), beside_peft(base(), True, on_attention(target_modules=["lm_head"]))
    lora.attach(source, 3, alpha=5)
    model.get_base_model().model.load_state_dict(trained(source).model.state_dict())
    assert_close(logits(model), logits(source))


def test_trainer_saves_and_resumes_both_sides(tmp_path):
    model, resumed = beside_peft(base("mixtral"), True), beside_peft(base("mixtral"), False)
    first = trainer(model, tmp_path, save_steps=1)
    first.train()
    first.save_model(tmp_path / "final")
    trainer(resumed, tmp_path, save_strategy="no").train(str(tmp_path / "checkpoint-1"))
    assert learnt(model) == {"experts", "attention"}
    assert_same(resumed.state_dict(), model.state_dict())
    saved = peft.PeftModel.from_pretrained(base("mixtral"), tmp_path / "final")
    assert_close(logits(saved), logits(model), 1e-4)


@either_order
@pytest.mark.parametrize(
    ("config", "match"),
    [
        (lambda: peft.LoraConfig(target_modules="all-linear"), "two adapters"),
        (lambda: on_experts(target_parameters=["experts.down_proj"]), "two adapters"),
        (lambda: on_attention(use_dora=True), "cannot join.*use_dora"),
        (lambda: on_attention(init_lora_weights="pissa"), "cannot join.*init_lora_weights"),
        (lambda: peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), "cannot join.*IA3"),
        (lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "merge"),
    ],
)
def test_what_peft_could_not_save_is_refused(config, match, peft_first):
    model = base()
    if peft_first:
        model = peft.get_peft_model(model, config())
        assert_refused(model, ValueError, match, lambda: lora.attach(model, 3))
    else:
        lora.attach(model, 3)
        assert_refused(model, ValueError, match, lambda: peft.get_peft_model(model, config()))


def test_our_file_does_not_overwrite_pefts_own_adapters(tmp_path):
    lora.save(beside_peft(base(), True), tmp_path / "a.pt")
    model = trained(peft.get_peft_model(base(), on_experts()))
    assert_refused(model, ValueError, "two adapters", lambda: lora.load(model, tmp_path / "a.pt"))


def test_a_selection_bias_that_peft_would_lose_is_refused():
    def layer():
        return MoELayer(16, 12, 4, 2, shared_ffn_size=4, router=TopKRouter(16, 4, 2, bias_step=1e-3))

    model = peft.get_peft_model(layer(), on_experts(target_modules=[]))
    assert_refused(model, ValueError, "router.selection_bias", lambda: lora.accelerate(model))
    model = peft.get_peft_model(layer(), on_attention(target_modules=["shared.down_proj"]))
    assert_refused(model, ValueError, "router.selection_bias", lambda: lora.attach(model, 2))


@pytest.mark.skipif("mistral_large4" not in FAMILIES, reason="needs a later transformers")
def test_names_that_peft_changes_on_loading(tmp_path):
    model = strengthen(tiny_model("mistral_large4")).eval()
    other = peft.get_peft_model(copy.deepcopy(model), on_experts(target_modules=[]))
    assert_refused(other, ValueError, "renames", lambda: lora.accelerate(other))
    lora.attach(model, 3)
    trained(model).save_pretrained(tmp_path)
    assert_close(type(model).from_pretrained(tmp_path)(IDS)[0], model(IDS)[0], 1e-4)


def test_accelerate_needs_peft():
    model = base()
    assert_refused(model, ValueError, "no PEFT adapter", lambda: lora.accelerate(model))


def test_merge_and_unload_over_a_parametrization_keeps_the_sum():
    model = base()
    for experts in experts_of(model):
        parametrize.register_parametrization(experts, "down_proj", nn.Tanh())
    model = trained(beside_peft(model, True))
    assert_refused(model, ValueError, "parametrized", model.merge_and_unload)


def test_merge_and_unload_refuses_to_round_the_adapters_away():
    model = trained(beside_peft(base().bfloat16(), True))
    merged = copy.deepcopy(model).merge_and_unload()
    assert_close(logits(merged), logits(model), 3e-2)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data *= 1e-6
    assert_refused(model, ValueError, "would lose", model.merge_and_unload)
    assert model.merge_and_unload(max_loss=1).state_dict().keys() == base().state_dict().keys()

"""PEFT and TRL over packed experts."""

import copy
import json
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.hf_models import VOCABULARY, assert_same, results, token_ids, transformers
from tests.oracle import assert_close
from tests.packed import writers
from tests.parallel.ranks import Ranks

peft = pytest.importorskip("peft")

from moe_kernels.modules import hf, lora  # noqa: E402
from moe_kernels.modules.lora.sharding import whole  # noqa: E402
from moe_kernels.modules.shards import is_sharded  # noqa: E402

TARGETS = ["experts.gate_up_proj", "experts.down_proj"]
TEXTS = [" ".join(str((i * j) % 50) for j in range(1, 7)) for i in range(1, 9)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """gpt-oss in MXFP4, with a tokenizer of numbers."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = writers.save_packed(
        tmp_path_factory.mktemp("gpt-oss"), writers.mxfp4_gpt_oss, "gpt_oss", hidden=32
    )
    words = Tokenizer(
        models.WordLevel({"<end>": 0} | {str(i): i + 1 for i in range(VOCABULARY - 1)}, "<end>")
    )
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", pad_token="<end>"
    ).save_pretrained(folder)
    return folder


def adapted(folder, packed=True, attach=False, **options):
    """The checkpoint or its decoded twin, with PEFT's adapters or ours."""
    load = hf.load_packed if packed else transformers.AutoModelForCausalLM.from_pretrained
    model = load(folder if packed else folder.parent / "dense", dtype=torch.float32)
    torch.manual_seed(0)
    if attach:
        lora.attach(model, 2)
        return model
    config = peft.LoraConfig(
        r=2, target_modules=[], target_parameters=TARGETS, task_type="CAUSAL_LM", **options
    )
    return peft.get_peft_model(model, config)


def adapters(model):
    found = [p for name, p in model.named_parameters() if name.endswith(("lora_B.default.weight", ".b"))]
    return torch.cat([whole(p).flatten() for p in found])


def test_the_manuals_script_runs(folder, tmp_path, monkeypatch):
    pytest.importorskip("trl")
    script = re.search(
        r"```py\n(.*?)```", (Path(__file__).parents[2] / "docs/packed.md").read_text("utf-8"), re.S
    )[1]
    assert script.count("\n") <= 30
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    monkeypatch.setattr(sys, "argv", ["finetune.py", str(folder), "data.jsonl"])
    exec(script, {})
    trained = [
        b
        for key, b in load_file("adapter/adapter_model.safetensors").items()
        if "experts" in key and "lora_B" in key
    ]
    assert trained and all(b.any() for b in trained)


def train_and_resume(folder, output, method, attach=False, **options):
    """Two steps give the dense model's adapters, and the second gives them again from a checkpoint."""
    import datasets
    import trl

    pairs = {"prompt": ["1 2 "] * 8, "chosen": TEXTS, "rejected": TEXTS[::-1]}
    options = {"use_cpu": not torch.cuda.is_available(), "bf16": False, "disable_tqdm": True} | options
    options |= {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 2}
    options |= {"learning_rate": 0.1, "adam_epsilon": 1e-2, "gradient_checkpointing": True}

    def train(run, packed=True, resume=None):
        trainer = getattr(trl, f"{method}Trainer")(
            model := adapted(folder, packed, attach),
            args=getattr(trl, f"{method}Config")(output / run, **copy.deepcopy(options)),
            train_dataset=datasets.Dataset.from_dict({"text": TEXTS} if method == "SFT" else pairs),
            processing_class=transformers.AutoTokenizer.from_pretrained(folder),
        )
        trainer.train(resume)
        assert is_sharded(next(model.parameters())) == ("fsdp" in options)
        return adapters(model)

    got = train("packed")
    assert_close(got, train("dense", packed=False), 1e-3)
    assert_close(train("resumed", resume=str(output / "packed/checkpoint-1")), got, 1e-5)


@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_trl_trains_and_resumes_as_on_the_dense_model(folder, tmp_path, method):
    pytest.importorskip("trl")
    train_and_resume(folder, tmp_path, method)


def _under_fsdp2(folder, output):
    from accelerate.state import AcceleratorState, PartialState

    rank, plain = str(torch.distributed.get_rank()), AcceleratorState.__init__
    os.environ.update(
        RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", ACCELERATE_USE_FSDP="true"
    )

    def as_on_cards(state, *args, fsdp_plugin=None, **kwargs):  # accelerate offers CPUs no FSDP
        plain(state, *args, **kwargs)
        if fsdp_plugin is not None:
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = PartialState().distributed_type = type(state.distributed_type).FSDP

    AcceleratorState.__init__ = as_on_cards
    sharded = {"state_dict_type": "SHARDED_STATE_DICT", "cpu_ram_efficient_loading": True}
    for method, attach, config in ("SFT", True, {}), ("DPO", False, sharded):
        options = {"use_cpu": True, "fsdp": True, "fsdp_config": {"version": 2} | config}
        train_and_resume(folder, output / method, method, attach, **options)


def test_trl_trains_and_resumes_under_fsdp2(folder, tmp_path):
    pytest.importorskip("trl")
    with Ranks() as ranks:
        ranks(2, _under_fsdp2, folder, tmp_path)


def test_generate_gives_the_dense_models_logits(folder):
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    ids, models = (
        token_ids("cpu"),
        [adapted(folder, packed, init_lora_weights=False) for packed in (True, False)],
    )
    with torch.inference_mode():
        got = torch.stack(models[0].generate(input_ids=ids, **options).logits)
    assert_close(got, torch.stack(models[1].generate(input_ids=ids, **options).logits), 1e-4)


def test_a_peft_model_compiles_to_one_graph(folder):
    model, ids = adapted(folder, init_lora_weights=False).eval(), token_ids("cpu")
    compiled = torch.compile(model.get_base_model(), fullgraph=True, backend="aot_eager")
    got, want = (results(model, run(ids, use_cache=False).logits) for run in (compiled, model))
    assert_same(got, want)

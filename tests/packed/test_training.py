"""PEFT and TRL over packed experts."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.hf_models import VOCABULARY, token_ids, transformers
from tests.oracle import assert_close
from tests.packed import writers

peft = pytest.importorskip("peft")

from moe_kernels.modules import hf, lora  # noqa: E402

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


def adapted(folder, packed=True, accelerate=True, **options):
    if packed:
        model = hf.load_packed(folder, dtype=torch.float32)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder.parent / "dense", dtype=torch.float32
        )
    torch.manual_seed(0)
    model = peft.get_peft_model(
        model,
        peft.LoraConfig(r=2, target_modules=[], target_parameters=TARGETS, task_type="CAUSAL_LM", **options),
    )
    if packed and accelerate:
        lora.accelerate(model)
    return model


def adapters(model):
    return torch.cat(
        [p.detach().flatten() for name, p in model.named_parameters() if "lora_B.default" in name]
    )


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


@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_trl_trains_and_resumes_as_on_the_dense_model(folder, tmp_path, method):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    columns = (
        {"text": TEXTS}
        if method == "SFT"
        else {"prompt": ["1 2 "] * 8, "chosen": TEXTS, "rejected": TEXTS[::-1]}
    )

    def train(model, run, resume=None):
        options = {
            "max_steps": 2,
            "save_steps": 1,
            "per_device_train_batch_size": 4,
            "learning_rate": 0.1,
            "optim": "sgd",
        }
        options |= {
            "bf16": False,
            "use_cpu": not torch.cuda.is_available(),
            "gradient_checkpointing": True,
            "disable_tqdm": True,
        }
        trainer = getattr(trl, f"{method}Trainer")(
            model,
            args=getattr(trl, f"{method}Config")(tmp_path / run, **options),
            train_dataset=datasets.Dataset.from_dict(columns),
            processing_class=transformers.AutoTokenizer.from_pretrained(folder),
        )
        trainer.train(resume)
        return adapters(model)

    got = train(adapted(folder), "packed")
    assert_close(got, train(adapted(folder, packed=False), "dense"), 1e-3)
    assert_close(train(adapted(folder), "resumed", str(tmp_path / "packed/checkpoint-1")), got, 1e-5)


@pytest.mark.parametrize("accelerate", [True, False])
def test_generate_gives_the_dense_models_logits(folder, accelerate):
    ids, options = (
        token_ids("cpu"),
        {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True},
    )
    models = [adapted(folder, packed, accelerate, init_lora_weights=False) for packed in (True, False)]
    with torch.inference_mode(accelerate):
        got, want = (torch.stack(model.generate(input_ids=ids, **options).logits) for model in models)
    assert_close(got, want, 1e-4)


def test_plain_peft_cannot_round_its_adapters_away(folder):
    with pytest.raises(RuntimeError, match=r"lora\.merge"):
        adapted(folder, accelerate=False).merge_and_unload()

"""What can be done with a run afterwards: export, evaluate, generate, compare, and start another."""

import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from moe_kernels.recipes.config.request import saved_request
from moe_kernels.recipes.export import write
from moe_kernels.recipes.export.architectures import configuration
from moe_kernels.recipes.trained import open_trained
from tests.oracle import assert_close
from tests.recipes.runs import MICRO, column, command, recipe, snapshot, train

pytestmark = pytest.mark.usefixtures("no_picture")

OUT = Path("out")
BRIEF = ("--steps", 2, "--log.sample_length", 0, "--train.device", "cpu")
PLAIN = "--router.bias_step 0 --moe.shared_ffn_size 0"
SIGMOID = "--router.score sigmoid --router.bias_step 0.4 --moe.num_experts 8"


def exported(printed, *words):
    train(OUT, *BRIEF, "--model.init_std", 0.3, *words)
    printed("--out", OUT, "--export", "hf")
    return AutoModelForCausalLM.from_pretrained("hf", experts_implementation="eager")


@pytest.mark.parametrize(
    ("model_type", "words"),
    [
        ("mixtral", f"{PLAIN} --router.scale 2 --model.rope_base 100 --model.head_size 6"),
        ("mixtral", f"{PLAIN} --moe.top_k 1 --moe.activation geglu --router.selection sinkhorn"),
        ("qwen2_moe", f"{PLAIN} --router.normalize false --model.moe_every 2 --model.dense_ffn_size 24"),
        ("qwen2_moe", "--router.bias_step 0 --moe.activation reglu"),
        ("qwen2_moe", "--router.bias_step 0 --moe.shared_gate"),
        ("glm4_moe", f"{SIGMOID} --router.num_groups 4 --router.top_groups 2 --model.dense_layers 1"),
        ("glm4_moe", f"{SIGMOID} --moe.shared_ffn_size 20 --router.normalize false --router.scale 2.5"),
        ("gpt_oss", f"{PLAIN} --moe.activation clamped_swiglu --moe.bias --router.bias"),
        ("mistral", "--model.dense --model.dense_layers 1 --model.dense_ffn_size 8 --model.heads 3"),
        ("llama", "--model.dense --moe.bias --moe.activation geglu_tanh"),
    ],
)
def test_an_export_gives_the_runs_logits(model_type, words, printed):
    theirs = exported(printed, *words.split())
    tokens = torch.randint(256, (3, 16))
    with open_trained(saved_request(OUT), OUT) as trained:
        assert_close(theirs(tokens).logits, trained.trainer.model.eval()(tokens), 1e-5)
    assert theirs.config.model_type == model_type
    assert "moe_kernels" not in Path("hf/config.json").read_text()
    tokenizer, text = AutoTokenizer.from_pretrained("hf"), " a\u0301 雪 ,\n\n\0"
    assert tokenizer(text).input_ids == list(text.encode())
    assert tokenizer.decode(list(text.encode())) == text


def test_the_shipped_recipes_export_but_for_switch():
    names = "tiny", "small", "mixtral-8x7b", "olmoe-1b-7b", "qwen3-30b-a3b", "deepseek-v3", "gpt-oss-20b"
    found = [configuration(recipe(name))["model_type"] for name in names]
    assert found == ["mixtral", "mixtral", "mixtral", "qwen2_moe", "mixtral", "glm4_moe", "gpt_oss"]


def test_what_no_architecture_computes_is_refused_and_nothing_is_written(refusal, monkeypatch):
    train(Path("capped"), *BRIEF, *PLAIN.split(), "--router.capacity_factor", 1, "--moe.activation", "relu")
    message = refusal("--out", "capped", "--export", "hf")
    assert "moe.activation = 'relu' or router.capacity_factor = 1.0" in message
    train(OUT, *BRIEF, *PLAIN.split())
    assert "not an empty folder" in refusal("--out", OUT, "--export", "capped")
    train(Path("biased"), *BRIEF, "--moe.shared_ffn_size", 0, "--router.bias_step", 1e-4)
    train(Path("heir"), *BRIEF, *PLAIN.split(), "--train.init_from", "biased")
    assert "selection bias from train.init_from" in refusal("--out", "heir", "--export", "hf")
    monkeypatch.setattr(write, "copy_weights", lambda *_: None)
    assert "its logits differ" in refusal("--out", OUT, "--export", "hf")
    assert not Path("hf").exists()


def test_evaluate_and_generate_agree_with_transformers_and_need_only_the_run(
    small_tokenizer, printed, refusal
):
    shutil.copytree(small_tokenizer, "mine")
    Path("a.txt").write_text("a class of objects, and " * 99)
    theirs = exported(printed, *PLAIN.split(), "--data.tokenizer", "mine", "--data", "a.txt")
    shutil.rmtree("mine")
    Path("a.txt").unlink()
    tokenizer, before = AutoTokenizer.from_pretrained("hf"), snapshot(OUT)

    Path("b.txt").write_text(text := "The other text, which fills no whole number of windows. " * 3)
    ids = torch.tensor([*tokenizer(text).input_ids, theirs.config.eos_token_id])
    windows = (ids[start : start + 17] for start in range(0, len(ids) - 1, 16))
    total = sum(
        F.cross_entropy(theirs(w[None, :-1]).logits[0], w[1:], reduction="sum").item() for w in windows
    )
    loss = total / (len(ids) - 1)
    wanted = {"step": 2, "tokens": len(ids) - 1, "loss": loss, "perplexity": math.exp(loss)}
    assert json.loads(printed("--out", OUT, "--evaluate", "b.txt")) == pytest.approx(wanted, rel=1e-4)

    greedy = theirs.generate(**tokenizer("The class", return_tensors="pt"), max_new_tokens=5, do_sample=False)
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", tokenizer.decode(greedy[0]))
    assert (
        printed("--out", OUT, "--generate", "The class", "--log.temperature", 0, "--log.sample_length", 5)
        == text + "\n"
    )
    assert "cannot change data.tokenizer" in refusal(
        "--out", OUT, "--resume", "--data.tokenizer", small_tokenizer
    )
    assert snapshot(OUT) == before


def test_a_run_on_token_files_takes_numbers_or_a_tokenizer(small_tokenizer, printed, refusal):
    np.save("a.npy", np.arange(2000) % 7 + 290)
    Path("b.txt").write_text("some text")
    found = train(OUT, "--data", "a.npy", "--model.vocab_size", 300, "--data.held_out", 0.0485)
    assert json.loads(printed("--out", OUT, "--evaluate"))["loss"] == pytest.approx(
        found[-1]["held_out_loss"], rel=1e-5
    )
    words = printed("--out", OUT, "--generate", "290 291").split()
    assert (words[:2], len(words)) == (["290", "291"], 5)
    for action in (("--generate", "text"), ("--evaluate", "b.txt")):
        assert "data.tokenizer" in refusal("--out", OUT, *action)
    assert printed("--out", OUT, "--generate", "text", "--data.tokenizer", small_tokenizer).startswith("text")


def test_a_run_starts_from_another_runs_weights(small_tokenizer, refusal):
    first = train(Path("first"))
    still = train(
        OUT,
        "--train.init_from",
        "first",
        "--train.learning_rate",
        0,
        "--router.bias_step",
        0,
        "--stop-after",
        3,
    )
    assert column(still, "held_out_loss") == column(first, "held_out_loss")[-1:]
    assert "another model: model.blocks.0.ffn.experts.down_proj" in refusal(
        MICRO, "--train.init_from", "first", "--moe.ffn_size", 8
    )
    assert "another model: model.blocks.1" in refusal(
        MICRO, "--train.init_from", "first/checkpoints/step-6", "--model.layers", 1
    )
    assert "another data.tokenizer" in refusal(
        MICRO, "--train.init_from", "first", "--data.tokenizer", small_tokenizer
    )
    shutil.rmtree("first")
    assert len(train(OUT, "--resume")) == 6
    assert not Path("runs").exists()


def test_compare_draws_runs_together(printed, refusal):
    runs = {"_moe $x^$": train(Path("_moe $x^$")), "dense": train(Path("dense"), "--model.dense")}
    lines = printed("--compare", *runs, "--out", "both.svg").splitlines()
    for line, (name, found) in zip(lines, runs.items(), strict=False):
        assert line.startswith(f"{name}: step 6, loss {found[-1]['loss']:.4f}, held_out_loss")
        assert name in Path("both.svg").read_text()
    assert "no run with metrics in nowhere" in refusal("--compare", "dense", "nowhere")


def test_an_exported_tokenizer_adds_no_token_that_training_did_not(small_tokenizer):
    source = AutoTokenizer.from_pretrained(small_tokenizer, bos_token="<begin>", add_bos_token=True)
    source.save_pretrained("with-bos")
    assert AutoTokenizer.from_pretrained("with-bos").encode("a class")[0] == source.bos_token_id
    train(Path("run"), "--data.tokenizer", "with-bos", "--steps", 1, "--model.dense")
    assert command("--out", "run", "--export", "model") == 0
    exported = AutoTokenizer.from_pretrained("model")
    assert exported.encode("a class") == source.encode("a class", add_special_tokens=False)
    assert exported.eos_token_id == source.eos_token_id

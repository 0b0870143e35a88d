"""Recipe files and the command line."""

import inspect
import os
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import get_args

import pytest
import torch

from moe_kernels.modules import MoELayer, TopKRouter
from moe_kernels.recipes import cli
from moe_kernels.recipes.config.settings import KEYS, SHIPPED, read_recipe
from moe_kernels.recipes.sizes import measure
from tests.recipes.runs import MICRO, command, recipe

TEXT = '[about]\nsummary = "größer"\n\n[moe]\nnum_experts = 4\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n\n"])
def test_how_a_recipe_was_saved_changes_nothing(encoding, newline):
    Path("MINE.TOML").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_recipe(Path("MINE.TOML")) == (2, {"about.summary": "größer", "moe.num_experts": 4})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("moe.num_expert = 4", "unknown key moe.num_expert; the nearest is moe.num_experts"),
        ("model.top_k = 4", "the nearest is moe.top_k"),
        ("step = 4", "the nearest is train.steps"),
        ("[trian]\nseed = 4", "the nearest is train.seed"),
        ("train = 4", "unknown key train"),
        ("moe.activation = 'swigu'", "moe.activation = 'swigu': Input should be 'swiglu', "),
        ("train.steps = 'many'", "train.steps = 'many': Input should be a valid integer"),
        ("train.steps = true", "should be a valid integer"),
        ("train.steps = 1.5", "should be a valid integer"),
        ("train.steps = 0", "train.steps = 0: Input should be greater than 0"),
        ("train.learning_rate = nan", "should be a finite number"),
        ("data.held_out = 5", "less than or equal to 0.5"),
        ("model.layers = 1e9", "model.layers = 1000000000.0: Input should be less than or equal to 1024"),
        ("model.hidden_size = 1e30", "model.hidden_size = 1e+30: Input should be less than or equal"),
        ("model.heads = " + "9" * 5000, "mine.toml: Exceeds the limit"),
        ("a = " + "[" * 5000, "mine.toml: it is nested too deeply"),
        ("a." * 5000 + "a = 1", "mine.toml: it is nested too deeply"),
        ("moe.shared_gate = true", "shared_gate needs a shared expert"),
        ("data.paths = [1]", "data.paths = (1,): Input should be a valid string"),
        ("model.kv_heads = 3", "must divide model.heads = 4, got 3; the nearest is 2"),
        ("model.head_size = 7", "a multiple of 2"),
        ("model.dense_layers = 2", "no block has experts"),
        ("moe.top_k = 9", "top_k must be at most num_experts, 8, got 9"),
        ("data.paths = '~draft of it.txt'", "~draft of it.txt is neither a file nor a folder"),
        ("format = 3", "format 3 needs a newer moe_kernels"),
        ("\n[train", "line 2"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_recipe_is_refused_with_its_cause(refusal, text, message):
    Path("mine.toml").write_text(text + "\n")
    assert message in refusal("mine.toml")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tinny", "the nearest is tiny"),
        ("--steps 3", "name a recipe"),
        ("tiny --train.step=3", "unknown option --train.step=3; the nearest is --train.steps"),
        ("tiny --top-k 3", "the nearest is --moe.top_k"),
        ("tiny --dryrun", "the nearest is --dry-run"),
        ("tiny --lr 0.01", "the nearest is --train.learning_rate"),
        ("tiny train.steps=3", "unexpected 'train.steps=3' after the recipe"),
        ("tiny --backend tritn", "'triton'"),
        ("tiny --backend hopper --train.device cpu", "cannot run on cpu"),
        ("tiny --moe.bias maybe", "invalid boolean value"),
        ("tiny --train.compile maybe", "invalid switch value"),
        ("tiny --stop-after 0", "--stop-after must be at least 1"),
        ("tiny --resume", "need --out"),
        ("tiny --resume --out nowhere", "no run in nowhere"),
        ("tiny --expert-parallel 2", "the nearest is 1"),
        ("tiny --train.accumulation 17", "train.batch_size must be at least 17"),
        ("deepseek-v3", "--scale gpu"),
        (
            "tiny --train.batch_size 1e6 --train.seq_len 4096",
            "a batch of 1,000,000 sequences of 4,096 tokens",
        ),
        ("tiny --train.learning_rate inf", "should be a finite number"),
        ("--out nowhere --generate a --evaluate", "not allowed with"),
    ],
)
def test_a_bad_command_is_refused_with_its_cause(refusal, words, message):
    assert message in refusal(*words.split())
    assert not list(Path().iterdir())


def test_options_beat_the_scale_which_beats_the_file(capsys):
    words = "--scale cpu --steps 1e3 --router.normalize false --train.compile --model.layers=3 --dry-run"
    assert command("mixtral-8x7b", *words.split()) == 0
    shown = tomllib.loads(capsys.readouterr().out)
    assert (shown["train"]["steps"], shown["train"]["compile"]) == (1000, True)
    assert shown["router"]["normalize"] is False
    assert (shown["model"]["layers"], shown["model"]["hidden_size"], shown["moe"]["ffn_size"]) == (3, 64, 224)


def test_a_dry_run_prints_the_same_recipe_as_a_file_and_writes_nothing(capsys):
    assert command(MICRO, "--dry-run", "--about.summary", 'a "b"\n😀') == 0
    assert not list(Path().iterdir())
    Path("copy.toml").write_text(printed := capsys.readouterr().out, encoding="utf-8")
    assert recipe("copy.toml") == recipe(about__summary='a "b"\n😀')
    assert f"total parameters    {measure(recipe()).total:,}" in printed


def test_data_paths_in_a_file_count_from_its_folder(tmp_path):
    Path("sub").mkdir()
    Path("sub/mine.toml").write_text("data.paths = 'a.txt'")
    assert recipe("sub/mine.toml").data.paths == (str(tmp_path.resolve() / "sub" / "a.txt"),)


def test_list_and_help_show_every_recipe_and_key(capsys):
    assert command("--list") == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(SHIPPED)
    with pytest.raises(SystemExit):
        command("--help")
    shown = capsys.readouterr().out
    assert all(f"--{key}" in shown for key in KEYS)


@pytest.mark.parametrize("key", ["moe.activation", "router.score"])
def test_the_modules_take_every_choice_on_offer(key):
    assert all(measure(recipe(**{key: choice})).total for choice in get_args(KEYS[key].annotation))


def test_every_argument_of_the_layer_and_the_router_is_a_key():
    elsewhere = {"hidden_size", "router", "process_group", "device", "dtype"}
    names = {*inspect.signature(MoELayer).parameters, *inspect.signature(TopKRouter).parameters} - elsewhere
    assert [name for name in names if f"moe.{name}" not in KEYS and f"router.{name}" not in KEYS] == []


def test_without_the_extra_the_layer_trains_and_the_command_says_what_to_install():
    script = f"""
import sys
sys.modules.update(dict.fromkeys({set(cli._EXTRA) - {"filelock"}}))  # torch itself needs filelock
import torch
from moe_kernels.modules import ExpertMuon, MoELayer, TopKRouter
from moe_kernels.recipes.cli import main
layer = MoELayer(8, 8, 4, 2, router=TopKRouter(8, 4, 2, num_groups=2))
layer(torch.randn(3, 8)).sum().backward()
ExpertMuon(layer.experts.parameters()).step()
sys.exit(main(["tiny"]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 2, done.stderr
    assert "xxhash not found: pip install 'moe-training-kernels[train]'" in done.stderr


def test_the_command_restarts_once_so_that_idle_threads_sleep(monkeypatch):
    restarts = []
    monkeypatch.setattr(os, "execve", lambda *given: restarts.append(given))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(sys, "argv", ["bin/moe-train", "--list"])
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    cli.main()
    ((_, words, environment),) = restarts
    assert (words[1:], environment["OMP_WAIT_POLICY"]) == (sys.orig_argv[1:], "PASSIVE")
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    cli.main()
    assert len(restarts) == 1

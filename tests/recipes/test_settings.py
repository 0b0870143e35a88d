"""Recipe files and the command line."""

import tomllib
from pathlib import Path

import pytest

from moe_kernels.recipes.config.settings import KEYS, SHIPPED, read_recipe
from moe_kernels.recipes.sizes import measure
from tests.recipes.runs import MICRO, command, recipe

TEXT = '[about]\nsummary = "größer"\n\n[moe]\nnum_experts = 4\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n\n"])
def test_how_a_recipe_was_saved_changes_nothing(encoding, newline):
    Path("MINE.TOML").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_recipe(Path("MINE.TOML")) == {"about.summary": "größer", "moe.num_experts": 4}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("moe.num_expert = 4", "unknown key moe.num_expert; the nearest is moe.num_experts"),
        ("model.top_k = 4", "the nearest is moe.top_k"),
        ("step = 4", "the nearest is train.steps"),
        ("[trian]\nseed = 4", "the nearest is train.seed"),
        ("train = 4", "unknown key train"),
        ("moe.activation = 'swigu'", "got 'swigu'; the nearest is 'swiglu'"),
        ("train.steps = 'many'", "train.steps must be a whole number"),
        ("train.steps = true", "train.steps must be a whole number"),
        ("train.steps = 1.5", "train.steps must be a whole number"),
        ("train.steps = 0", "train.steps must be at least 1, got 0"),
        ("train.learning_rate = nan", "train.learning_rate must be a number"),
        ("data.held_out = 5", "data.held_out must be at most 0.5"),
        ("data.paths = [1]", "data.paths must be a path or a list of paths"),
        ("model.kv_heads = 3", "must divide model.heads = 4, got 3; the nearest is 2"),
        ("model.head_size = 7", "must be even"),
        ("model.dense_layers = 2", "no block has experts"),
        ("moe.top_k = 9", "top_k must be at most num_experts, 8, got 9"),
        ("data.paths = '~draft of it.txt'", "~draft of it.txt is neither a file nor a folder"),
        ("format = 2", "format 2 needs a newer moe_kernels"),
        ("\n[train", "line 2"),
    ],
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
        ("tiny --backend tritn", "the nearest is 'triton'"),
        ("tiny --backend hopper --train.device cpu", "cannot run on cpu"),
        ("tiny --train.compile maybe", "must be true or false"),
        ("tiny --stop-after 0", "--stop-after must be at least 1"),
        ("tiny --resume", "--resume needs --out"),
        ("tiny --resume --out nowhere", "no run to resume in nowhere"),
        ("tiny --expert-parallel 2", "the nearest is 1"),
        ("tiny --train.accumulation 17", "train.batch_size must be at least 17"),
        ("deepseek-v3", "--scale gpu"),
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
    assert all(measure(recipe(**{key: choice})).total for choice in KEYS[key].metadata["choices"])

"""Stopping, resuming, and never losing what is saved."""

import json
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from tqdm import tqdm

from moe_kernels.recipes.data import corpus
from moe_kernels.recipes.io import checkpoint
from moe_kernels.recipes.io.checkpoint import saved_steps
from moe_kernels.recipes.train.trainer import Trainer
from tests.recipes.runs import MICRO, column, command, records, snapshot, train

pytestmark = pytest.mark.usefixtures("no_picture")

NOISY = ("--router.jitter", 0.1, "--train.accumulation", 2, "--train.checkpoint_every", 2)
OUT = Path("out")


@pytest.fixture
def whole():
    """The losses of the uninterrupted run."""
    return column(train(Path("whole"), *NOISY))


def after_step(monkeypatch, number, action):
    step = Trainer.step

    def patched(trainer, current, batch):
        record = step(trainer, current, batch)
        if current == number:
            action(trainer)
        return record

    monkeypatch.setattr(Trainer, "step", patched)


def test_stop_after_then_resume_gives_exactly_the_same_losses(whole):
    assert len(train(OUT, *NOISY, "--stop-after", 1)) == 1
    assert len(train(OUT, *NOISY, "--resume", "--stop-after", 2)) == 3
    assert command("--resume", "--out", OUT) == 0  # the folder knows the recipe and the options
    assert column(records(OUT)) == whole
    assert saved_steps(OUT) == [4, 6]
    assert column(train(OUT, "--resume")) == whole  # nothing is left to do


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_leaves_even_if_it_comes_twice(number, whole, monkeypatch):
    before = signal.getsignal(number)
    after_step(monkeypatch, 3, lambda _: [signal.raise_signal(number) for _ in range(2)])
    assert len(train(OUT, *NOISY, status=128 + number)) == saved_steps(OUT)[-1] == 3
    assert signal.getsignal(number) is before
    assert column(train(OUT, "--resume")) == whole


def test_ctrl_c_saves_although_it_also_ends_the_reader_of_the_output(monkeypatch):
    """As in `moe-train ... 2>&1 | tee log`."""

    def broken(*_):
        raise BrokenPipeError

    def interrupt(_):
        monkeypatch.setattr(tqdm, "update", broken)
        signal.raise_signal(signal.SIGINT)

    after_step(monkeypatch, 2, interrupt)
    command(MICRO, "--out", OUT)
    assert saved_steps(OUT) == [2]


def _killed_in_save(folder, call):
    """Train, and die without any clean-up just before that save is complete."""
    os.chdir(folder)
    calls, function = iter(range(1, 99)), checkpoint.rename_durably

    def dying(*given):
        if next(calls) == call:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*given)

    checkpoint.rename_durably = dying
    train(OUT, *NOISY, "--train.keep_checkpoints", 1)


@pytest.mark.parametrize(("call", "kept"), [(1, []), (2, [2])])
def test_a_kill_during_a_save_loses_nothing_saved(call, kept, whole, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "moe_kernels.recipes.train.run", "torch._dynamo"])
    process = context.Process(target=_killed_in_save, args=(tmp_path, call))
    process.start()
    process.join()
    assert (process.exitcode, saved_steps(OUT)) == (-signal.SIGKILL, kept)
    os.truncate(next(OUT.glob("checkpoints/partial/*.distcp")), 100)
    with (OUT / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    assert column(train(OUT, "--resume")) == whole


@pytest.mark.parametrize("names", [["step-2"], ["step-2", "partial"]])
def test_a_run_that_starts_from_a_link_leaves_the_linked_checkpoint_alone(names):
    train(first := Path("first"), *NOISY, "--stop-after", 2)
    before = snapshot(first)
    shutil.copytree(first, OUT, ignore=shutil.ignore_patterns("step-2"))
    for name in names:
        (OUT / "checkpoints" / name).symlink_to(first.absolute() / "checkpoints/step-2")
    train(OUT, "--resume")
    assert snapshot(first) == before
    assert sorted(os.listdir(OUT / "checkpoints")) == ["step-4", "step-6"]


def test_a_log_that_begins_late_gets_no_step_twice():
    train(OUT, *NOISY, "--stop-after", 2)
    (OUT / "metrics.jsonl").unlink()
    train(OUT, "--resume", "--stop-after", 3)
    shutil.rmtree(OUT / "checkpoints/step-5")
    assert column(train(OUT, "--resume"), "step") == [3, 4, 5, 6]


@pytest.mark.parametrize(
    ("step", "value", "message"),
    [
        (4, torch.nan, "loss is not finite at step 5"),
        (5, torch.inf, "a weight or moment is not finite after step 5"),
        (5, 3e38, "the held-out loss is not finite after step 5"),
    ],
)
def test_a_value_that_is_not_finite_stops_the_run_before_it_saves(step, value, message, monkeypatch, capsys):
    train(OUT, "--train.keep_checkpoints", 1, "--stop-after", 2)
    before = snapshot(OUT / "checkpoints")
    after_step(monkeypatch, step, lambda trainer: trainer.model.head.weight.data.fill_(value))
    assert all(np.isfinite(column(train(OUT, "--resume", "--stop-after", 3, status=1))))
    assert f"{message}; the checkpoint of step 2 is intact" in capsys.readouterr().err
    assert snapshot(OUT / "checkpoints") == before


def test_a_bad_token_met_late_saves_before_it_stops(refusal, monkeypatch):
    monkeypatch.setattr(corpus.Corpus, "fingerprint", lambda self: "as if its probes missed the token")
    np.save("a.npy", np.where(np.arange(640) == 100, 999, 1))
    assert "holds token 999" in refusal(MICRO, "--out", OUT, "--data", "a.npy", "--steps", 9)
    assert saved_steps(OUT) == [len(records(OUT))]


def test_a_run_inside_its_data_folder_resumes():
    Path("a.txt").write_text("some words " * 50)
    train(OUT, "--data", ".", "--stop-after", 1)
    assert len(train(OUT, "--resume", "--stop-after", 1)) == 2


@pytest.mark.parametrize(("key", "warned"), [("train.batch_size", True), ("train.accumulation", False)])
def test_a_change_that_moves_the_place_in_the_data_is_warned_of(key, warned, capsys):
    train(OUT, "--stop-after", 1)
    train(OUT, "--resume", f"--{key}", 3, "--stop-after", 1)
    assert ("repeated or skipped" in capsys.readouterr().out) == warned


def test_what_would_spoil_a_run_is_refused_and_changes_nothing(refusal):
    shutil.copy(MICRO, "mine.toml")
    Path("a.txt").write_text("some words " * 50)
    again = ("mine.toml", "--out", OUT, "--resume")
    assert command("mine.toml", "--out", OUT, "--data", "a.txt", "--stop-after", 2) == 0
    before = snapshot(OUT)
    assert "already holds a run" in refusal("tiny", "--out", OUT)
    assert "cannot change moe.top_k from 2 to 1" in refusal(*again, "--moe.top_k", 1)
    assert "cannot change model.hidden_size" in refusal("tiny", "--out", OUT, "--resume")
    assert "at least the 2 that are done" in refusal(*again, "--steps", 1)
    with FileLock(OUT / ".lock"):
        assert "another run is writing" in refusal(*again)
    Path("a.txt").write_text("same wards " * 50)
    assert "the data has changed" in refusal(*again)
    assert snapshot(OUT) == before

    Path("mine.toml").write_text(MICRO.read_text().replace("steps = 6", "steps = 4"))
    assert command(*again, "--new-data") == 0
    assert len(records(OUT)) == 4


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "checkpoint.json"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_resumes(name, whole, refusal):
    train(OUT, *NOISY, "--stop-after", 4)
    os.truncate(OUT / "checkpoints/step-4" / name, 20)
    assert "step-4" in refusal("--resume", "--out", OUT)
    shutil.move(OUT / "checkpoints/step-4", "aside")
    assert column(train(OUT, "--resume")) == whole


@pytest.mark.parametrize("name", ["run.json", "checkpoints/step-1/checkpoint.json"])
def test_a_newer_format_is_refused(name, refusal):
    train(OUT, "--stop-after", 1)
    (OUT / name).write_text(json.dumps(json.loads((OUT / name).read_text()) | {"format": 2}))
    assert "format 2 needs a newer moe_kernels" in refusal("--resume", "--out", OUT)

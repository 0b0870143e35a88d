"""Stopping, resuming, and never losing what is saved."""

import json
import multiprocessing
import os
import resource
import shutil
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from tqdm import tqdm

from moe_kernels.recipes.io import checkpoint
from moe_kernels.recipes.io.checkpoint import saved_steps
from moe_kernels.recipes.train.trainer import Trainer
from tests.recipes.runs import MICRO, column, command, records, snapshot, train

pytestmark = pytest.mark.usefixtures("no_picture")

NOISY = ("--router.jitter", 0.1, "--train.accumulation", 2, "--train.checkpoint_every", 2)
OUT = Path("out")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The losses of the uninterrupted run."""
    return column(train(tmp_path_factory.mktemp("whole"), *NOISY))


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


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_saves_and_leaves_even_if_it_comes_twice(number, whole, monkeypatch, request):
    request.addfinalizer(partial(signal.signal, number, signal.signal(number, before := signal.SIG_DFL)))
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


def test_under_nohup_a_run_outlives_its_terminal(monkeypatch, request):
    request.addfinalizer(partial(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.SIG_IGN)))
    monkeypatch.setattr(tqdm, "update", lambda *_: os.write(-1, b"gone"))
    after_step(monkeypatch, 2, lambda _: signal.raise_signal(signal.SIGHUP))
    assert len(train(OUT)) == 6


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


def test_data_that_changes_during_the_run_stops_it_with_a_checkpoint(refusal, monkeypatch):
    np.save("a.npy", np.ones(640, int))
    after_step(monkeypatch, 2, lambda _: np.save("a.npy", np.zeros(640, int)))
    assert "a.npy has changed during the run" in refusal(MICRO, "--out", OUT, "--data", "a.npy")
    assert saved_steps(OUT) == [len(records(OUT))] == [2]


def test_one_changed_token_anywhere_is_refused_but_moved_data_is_not(refusal):
    (tokens := np.ones(2**24, "uint8")).tofile("a.bin")
    train(OUT, "--data", "a.bin", "--data.token_dtype", "uint8", "--stop-after", 1)
    Path("a.bin").rename("b.bin")
    train(OUT, "--resume", "--data", "b.bin", "--stop-after", 1)
    tokens[100_000] = 2
    tokens.tofile("b.bin")
    assert "the data has changed" in refusal("--resume", "--out", OUT)


def test_the_last_good_checkpoint_outlives_any_number_of_bad_ones(whole):
    train(OUT, *NOISY, "--stop-after", 2)
    wild = "--resume", "--train.checkpoint_every", 1, "--train.keep_checkpoints", 1, "--train.learning_rate"
    assert column(train(OUT, *wild, 30, "--stop-after", 2))[-1] > 50
    train(OUT, *wild, 0.01, "--stop-after", 1)
    assert saved_steps(OUT) == [2, 5]
    shutil.rmtree(OUT / "checkpoints/step-5")
    assert column(train(OUT, "--resume")) == whole
    assert saved_steps(OUT) == [6]


def test_a_resume_that_fails_leaves_its_options_out_of_the_run(whole):
    train(OUT, *NOISY, "--stop-after", 2)
    before = (OUT / "run.json").read_bytes()
    train(OUT, "--resume", "--train.learning_rate", 1e30, status=1)
    assert (OUT / "run.json").read_bytes() == before
    assert column(train(OUT, "--resume")) == whole


def test_a_limit_on_file_size_is_named_before_training_or_at_the_save(refusal, monkeypatch, request):
    def limit(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, before[1]))

    np.save("a.npy", np.ones(640, int))
    train(OUT, "--data", "a.npy", "--stop-after", 1)
    request.addfinalizer(
        partial(
            resource.setrlimit, resource.RLIMIT_FSIZE, before := resource.getrlimit(resource.RLIMIT_FSIZE)
        )
    )
    after_step(monkeypatch, 2, limit)
    late, early = refusal("--resume", "--out", OUT), refusal("--resume", "--out", OUT)
    resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "cannot save step 6" in late and "File too large" in late
    assert "ulimit -f" in early
    assert os.listdir(OUT / "checkpoints") == ["step-1"]


def test_a_run_inside_its_data_folder_resumes():
    Path("a.txt").write_text("some words " * 50)
    train(OUT, "--data", ".", "--stop-after", 1)
    assert len(train(OUT, "--resume", "--stop-after", 1)) == 2


def test_another_batch_size_goes_on_where_the_run_was(monkeypatch):
    seen, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *given: seen.append(given[2]) or step(*given))
    train(OUT, "--stop-after", 2)
    train(OUT, "--resume", "--train.batch_size", 2, "--stop-after", 1)
    train(OUT, "--resume", "--train.batch_size", 5, "--stop-after", 2, "--new-data")
    train(Path("whole"), "--train.batch_size", 24, "--steps", 1)
    assert torch.equal(torch.cat(seen[:-1]), seen[-1])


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
    assert "train.seq_len has changed" in refusal(*again, "--train.seq_len", 8)
    assert "data.held_out has changed" in refusal(*again, "--data.held_out", 0.3)
    assert "cannot change train.optimizer" in refusal(*again, "--train.optimizer", "muon")
    with FileLock(OUT / ".lock"):
        assert "another run is writing" in refusal(*again)
    Path("a.txt").write_text("same wards " * 50)
    assert "the data has changed since" in refusal(*again)
    assert snapshot(OUT) == before

    Path("mine.toml").write_text(MICRO.read_text().replace("steps = 6", "steps = 4"))
    assert command(*again, "--new-data") == 0
    assert len(records(OUT)) == 4


def test_any_damage_to_a_checkpoint_is_named_and_the_one_before_it_resumes(whole, refusal):
    train(OUT, *NOISY, "--stop-after", 4)
    for path in (OUT / "checkpoints/step-4").iterdir():
        good, earlier = path.read_bytes(), (OUT / "checkpoints/step-2" / path.name).read_bytes()
        flipped = bytearray(good)
        flipped[good.find(b"24,") if path.suffix == ".json" else len(good) // 2] ^= 1
        for damaged in (good[:20], flipped, earlier, None):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            assert "cannot trust out/checkpoints/step-4" in refusal("--resume", "--out", OUT)
        path.write_bytes(good)
    shutil.move(OUT / "checkpoints/step-4", "aside")
    assert column(train(OUT, "--resume")) == whole


def test_a_run_file_that_does_not_fit_its_checkpoint_is_refused(refusal):
    train(OUT, "--stop-after", 1)
    good = (OUT / "run.json").read_text()
    for text, message in [
        (good.replace('"moe.top_k": 2', '"moe.top_k": 3'), "trained with moe.top_k = 2, but run.json says 3"),
        (good.replace('"base"', '"case"'), "run.json is damaged"),
        ("[" * 200_000, "run.json: it is nested too deeply"),
    ]:
        (OUT / "run.json").write_text(text)
        assert message in refusal("--resume", "--out", OUT)


@pytest.mark.parametrize("name", ["run.json", "checkpoints/step-1/checkpoint.json"])
def test_a_newer_format_is_refused(name, refusal):
    train(OUT, "--stop-after", 1)
    (OUT / name).write_text(json.dumps(json.loads((OUT / name).read_text()) | {"format": 3}))
    assert "format 3 needs a newer moe_kernels" in refusal("--resume", "--out", OUT)

"""Training on several ranks: real processes over gloo."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
import torch.distributed as dist

from moe_kernels.recipes.io.checkpoint import saved_steps
from moe_kernels.recipes.train import run
from moe_kernels.recipes.train.trainer import Trainer
from tests.parallel.ranks import Ranks
from tests.recipes.runs import MICRO, column, command, records, train

pytestmark = pytest.mark.usefixtures("no_picture")

CPU = ("--train.device", "cpu")


@pytest.fixture(scope="module")
def ranks():
    launcher = Ranks()
    launcher.context.set_forkserver_preload([__name__, "torch._dynamo"])
    yield launcher
    launcher.stop()
    launcher.folder.cleanup()


def on_rank(out, *words, terminated_at=None):
    """Run the micro recipe. Only the last rank gets the SIGTERM."""
    step = Trainer.step

    def patched(trainer, number, batch):
        if number == terminated_at and dist.get_rank() == dist.get_world_size() - 1:
            signal.raise_signal(signal.SIGTERM)
        return step(trainer, number, batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "step", patched)
        patch.setattr(run, "draw", lambda folder: None)
        return command(MICRO, "--out", out, *CPU, *words)


def assert_same_run(found, wanted):
    for key in ("loss", "aux_loss", "grad_norm", "held_out_loss", "max_load"):
        for got, want in zip(column(found, key), column(wanted, key), strict=True):
            assert got == pytest.approx(want, rel=1e-4), key


def test_a_run_moves_from_four_ranks_to_two_to_one(ranks, tmp_path):
    """The 6 sequences of a batch do not even divide over 4 ranks."""
    out = tmp_path / "out"
    assert ranks(4, on_rank, out, "--expert-parallel", 2, "--stop-after", 2) == [0] * 4
    assert ranks(4, on_rank, out, "--resume", "--expert-parallel", 4, "--stop-after", 1) == [0] * 4
    assert ranks(2, on_rank, out, "--resume", "--expert-parallel", 1, "--stop-after", 2) == [0] * 2
    assert_same_run(train(out, "--resume"), train(tmp_path / "alone", *CPU))


def test_one_ranks_signal_stops_all_and_they_resume_exactly(ranks, tmp_path):
    whole, out = tmp_path / "whole", tmp_path / "out"
    noisy = "--router.jitter", 0.1, "--train.accumulation", 2
    assert ranks(2, on_rank, whole, *noisy) == [0] * 2
    assert ranks(2, on_rank, out, *noisy, terminated_at=2) == [128 + signal.SIGTERM] * 2
    assert saved_steps(out) == [2]
    assert ranks(2, on_rank, out) == [2] * 2  # all ranks refuse to overwrite it
    assert ranks(2, on_rank, out, "--resume") == [0] * 2
    assert records(out) == records(whole)


def test_muon_on_four_ranks_follows_one_process(ranks, tmp_path):
    """Its iteration is in bfloat16, which magnifies the rounding of the ranks' sums."""
    out, words = tmp_path / "out", ("--train.optimizer", "muon", "--steps", 4)
    assert ranks(4, on_rank, out, *words, "--expert-parallel", 2, "--stop-after", 2) == [0] * 4
    assert column(train(out, "--resume", "--expert-parallel", 1)) == pytest.approx(
        column(train(tmp_path / "alone", *CPU, *words)), rel=2e-4
    )


def on_own_disk(folder):
    os.mkdir(own := folder / str(dist.get_rank()))
    with chdir(own):
        return on_rank("out")


def test_ranks_that_do_not_share_the_folder_are_refused(ranks, tmp_path):
    """Each would write its part of a checkpoint to its own disk, and no checkpoint would be whole."""
    assert ranks(2, on_own_disk, tmp_path) == [2] * 2
    assert saved_steps(tmp_path / "0/out") == []


def test_torchrun_trains_tiny_as_one_process_does():
    words = ["tiny", "--steps", "3", "--log.sample_length", "2", "--log.eval_batches", "1", *CPU]
    launch = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    paths = os.pathsep.join(sys.path)
    done = subprocess.run(
        [sys.executable, "-m", *launch, "-m", "moe_kernels.recipes", *words, "--expert-parallel", "2"],
        env=os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("sample:") == 1
    assert command(*words) == 0
    assert_same_run(records(Path("runs/tiny")), records(Path("runs/tiny-2")))

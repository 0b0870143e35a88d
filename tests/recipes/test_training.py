"""What a run computes and writes."""

import math
from contextlib import nullcontext
from functools import partialmethod
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from moe_kernels.backends import requested_backend
from moe_kernels.recipes.io.metrics import read_metrics
from moe_kernels.recipes.sizes import measure
from moe_kernels.recipes.train import hardware
from moe_kernels.recipes.train.optimizer import learning_rate
from moe_kernels.recipes.train.ranks import Ranks
from moe_kernels.recipes.train.trainer import Trainer
from tests.recipes.runs import MICRO, column, command, recipe, records, snapshot, train

NO_BALANCE = ("--router.global_balance_loss", 0)  # that loss depends on how a batch is split


def test_tiny_learns_and_a_second_run_leaves_the_first_alone(capsys):
    assert command("tiny", "--steps", 25, "--train.batch_size", 8, "--log.sample_length", 20) == 0
    found = records(first := Path("runs/tiny"))
    assert column(found, "step") == list(range(1, 26))
    assert found[0]["loss"] == pytest.approx(math.log(256), abs=0.5)
    assert max(found[-1]["loss"], found[-1]["held_out_loss"]) < 3.3
    assert len(capsys.readouterr().out.partition("sample:\n")[2]) > 25
    assert (first / "training.png").read_bytes().startswith(b"\x89PNG")
    before = snapshot(first)
    assert command("tiny", "--stop-after", 1) == 0
    assert snapshot(first) == before
    assert len(records(Path("runs/tiny-2"))) == 1


def test_records_hold_speed_and_load_and_tensorboard_gets_the_same(tmp_path, no_picture):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(tmp_path, "--log.tensorboard", "--train.accumulation", 2)
    found = list(read_metrics(tmp_path))
    for record in found:
        assert record["mfu"] == pytest.approx(record["tokens_per_second"] * measure(recipe()).flops / 1e12)
    assert [record["step"] for record in found if "held_out_loss" in record] == [3, 6]
    load = np.array(found[-1]["expert_load"])
    assert load.sum(1).tolist() == [6 * 16 * 2] * 2  # this step's slots, and none of an evaluation's
    assert found[-1]["max_load"] == pytest.approx(load.max(1) / load.mean(1), abs=1e-3)
    board = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(column(found))


@pytest.mark.parametrize(
    ("name", "listed"), [("NVIDIA A100-SXM4-80GB", True), ("NVIDIA RTX A1000 Laptop GPU", False)]
)
def test_only_a_listed_card_gets_the_data_sheets_peak(name, listed, monkeypatch):
    monkeypatch.setattr(hardware, "_name", lambda device: name)
    assert (hardware.peak_flops(torch.device("cpu"), torch.bfloat16) == 312e12) == listed


def test_uneven_accumulation_gives_the_gradient_of_the_whole_batch(tmp_path, no_picture):
    whole = train(tmp_path / "whole", *NO_BALANCE)
    parts = train(tmp_path / "parts", *NO_BALANCE, "--train.accumulation", 4)
    for key in ("loss", "grad_norm", "held_out_loss"):
        assert column(parts, key) == pytest.approx(column(whole, key), rel=1e-4)


@pytest.mark.parametrize("most", [0.0, 0.01])
def test_the_optimizer_gets_the_clipped_gradient(most, device):
    trainer = Trainer(recipe(train__max_grad_norm=most), Ranks(device))
    record = trainer.step(1, torch.randint(256, (6, 17)))
    used = (
        torch.cat([state["exp_avg"].flatten() for state in trainer.optimizers[0].state.values()]).norm() / 0.1
    )
    assert record["grad_norm"] > 0.1
    assert used.item() == pytest.approx(most or record["grad_norm"].item(), rel=1e-3)


@pytest.mark.parametrize(
    ("decay", "shares"), [("cosine", [0.868198, 0.1]), ("linear", [0.775, 0.1]), ("none", [1, 1])]
)
def test_the_rate_warms_up_and_decays(decay, shares):
    config = recipe(train__decay=decay).train
    assert [learning_rate(config, step) / 0.01 for step in (1, 2, 3, 6)] == pytest.approx([0.5, 1, *shares])


def test_bfloat16_follows_the_float32_curve(tmp_path, no_picture):
    wide, narrow = (column(train(tmp_path / name, "--train.dtype", name)) for name in ("float32", "bfloat16"))
    assert narrow == pytest.approx(wide, rel=5e-3)
    assert narrow != wide


def test_fp8_follows_the_float32_curve_and_its_weight_cache_is_never_stale(
    tmp_path, no_picture, monkeypatch, device
):
    backend = "reference" if device.type == "cpu" else "auto"
    words = "--steps", 3, "--train.accumulation", 2, "--backend", backend
    wide = column(train(tmp_path / "wide", *words))
    cached = column(train(tmp_path / "cached", *words, "--moe.precision", "fp8"))
    monkeypatch.setattr("moe_kernels.recipes.train.trainer.fp8_weight_cache", nullcontext)
    assert cached == column(train(tmp_path / "uncached", *words, "--moe.precision", "fp8"))
    assert cached == pytest.approx(wide, rel=5e-3)
    assert cached != wide


def test_compiled_blocks_follow_the_plain_curve(tmp_path, no_picture, monkeypatch, device):
    compiler = "aot_eager" if device.type == "cpu" else "inductor"  # C++ is slow to build
    counter = CompileCounterWithBackend(compiler)
    monkeypatch.setattr(torch.nn.Module, "compile", partialmethod(torch.nn.Module.compile, backend=counter))
    compiled = column(train(tmp_path / "compiled", "--train.compile"))
    assert compiled == pytest.approx(column(train(tmp_path / "plain")), rel=1e-4)
    assert counter.frame_count == 1  # for all blocks, steps and evaluations


def test_auto_compiles_only_on_a_gpu(monkeypatch, device):
    compiled = []
    monkeypatch.setattr(torch.nn.Module, "compile", lambda block: compiled.append(block))
    model = Trainer(recipe(train__compile="auto"), Ranks(device)).model
    assert compiled == (list(model.blocks) if device.type == "cuda" else [])


GRAPHED = {
    "plain": (),
    "compiled": ("--train.compile",),
    "noise and accumulation": ("--router.jitter", 0.1, "--train.accumulation", 2),
    "dense": ("--model.dense",),
    "muon": ("--train.optimizer", "muon"),
    "capacity": ("--router.capacity_factor", 1.0, "--router.drop", "weight"),
    "sinkhorn and rounding": ("--router.selection", "sinkhorn", "--router.round_to", 4),
    "expert choice": ("--router.selection", "expert_choice", "--router.bias_step", 0),
    "quantile": ("--router.bias_rule", "quantile", "--router.bias_step", 0.1),
    "fused router": NO_BALANCE,
    "low memory": ("--moe.low_memory",),
    "fp8": ("--moe.precision", "fp8", "--train.accumulation", 2),
}


@pytest.mark.gpu
@pytest.mark.parametrize("case", GRAPHED)
def test_a_cuda_graph_changes_no_bit_and_resumes_exactly(case, tmp_path, no_picture, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or replay(graph))
    words = *GRAPHED[case], "--train.cuda_graph"
    plain, whole = train(tmp_path / "plain", *GRAPHED[case]), train(tmp_path / "whole", *words)
    assert whole == plain
    assert len(replays) == len(whole) - 1
    train(tmp_path / "parts", *words, "--stop-after", 3)
    assert train(tmp_path / "parts", "--resume", *words)[3:] == whole[3:]


@pytest.mark.gpu
def test_a_cuda_graph_gives_way_to_an_evaluation_that_needs_its_memory(tmp_path, no_picture, monkeypatch):
    plain, loss, refused = train(tmp_path / "plain"), Trainer._loss, []

    def short_of_memory(trainer, part):
        if trainer.replayed and not trainer.model.training:
            refused.append(1)
            raise torch.OutOfMemoryError
        return loss(trainer, part)

    monkeypatch.setattr(Trainer, "_loss", short_of_memory)
    assert train(tmp_path / "graph", "--train.cuda_graph") == plain
    assert refused == [1]


@pytest.mark.parametrize("key", ["train.activation_checkpointing", "moe.low_memory"])
def test_saving_memory_changes_no_loss(key, tmp_path, no_picture):
    common = "--router.jitter", 0.1, "--steps", 3
    plain, lean = train(tmp_path / "plain", *common), train(tmp_path / "lean", *common, f"--{key}")
    for name in ("loss", "aux_loss", "grad_norm"):
        assert column(lean, name) == pytest.approx(column(plain, name), rel=1e-4)
    assert lean[-1]["expert_load"] == plain[-1]["expert_load"]


def test_activation_checkpointing_keeps_far_less(device):
    def kept(on):
        trainer, sizes = Trainer(recipe(train__activation_checkpointing=on), Ranks(device)), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            trainer.model(torch.ones(6, 16, dtype=torch.long, device=device))
        return sum(sizes)

    assert kept(True) < kept(False) / 2


def test_muon_takes_the_hidden_matrices_learns_and_resumes_exactly(tmp_path, no_picture, device):
    words = "--train.optimizer", "muon", "--moe.bias", "--moe.shared_gate"
    whole = train(tmp_path / "whole", *words)
    train(tmp_path / "parts", *words, "--stop-after", 3)
    assert train(tmp_path / "parts", "--resume", *words)[3:] == whole[3:]
    assert whole[-1]["held_out_loss"] < whole[0]["loss"] - 0.3
    trainer = Trainer(recipe(train__optimizer="muon", moe__bias=True, moe__shared_gate=True), Ranks(device))
    trainer.step(1, torch.randint(256, (6, 17)))
    assert {
        name.split(".", 2)[2].removesuffix(".weight") for name in trainer.tensors()["momentum_buffer"]
    } == {
        *("attention.qkv", "attention.out"),
        *(f"ffn.{part}.{name}" for part in ("experts", "shared") for name in ("gate_up_proj", "down_proj")),
    }


def test_the_chosen_back_end_is_in_force(tmp_path, no_picture, monkeypatch):
    seen, step = [], Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *given: seen.append(requested_backend()) or step(*given))
    train(tmp_path, "--steps", 1, "--backend", "reference")
    assert seen == ["reference"]


def test_token_files_train_and_the_sample_is_tokens(tmp_path, no_picture, capsys):
    np.save("a.npy", np.arange(2000) % 7 + 500)
    found = train(tmp_path, "--data", "a.npy", "--model.vocab_size", 512)
    assert found[-1]["held_out_loss"] < found[0]["loss"] - 0.5
    assert len([int(word) for word in capsys.readouterr().out.partition("sample:")[2].split()]) == 16 + 3


def test_a_run_is_named_after_the_users_own_file(no_picture):
    assert command(MICRO, "--steps", 1) == 0
    assert len(records(Path("runs/micro"))) == 1

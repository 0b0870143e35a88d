"""Checkpoints through `torch.distributed.checkpoint`, which opens them under any number of ranks.

A run's `checkpoints/step-N` is written under another name and renamed when it is complete, so a
kill at any moment leaves the earlier ones whole. It holds `checkpoint.json` and the tensors `model.NAME`,
`exp_avg.NAME` and `exp_avg_sq.NAME`: nothing that belongs to one release of torch's optimizer.
"""

import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.optim import Optimizer

from moe_kernels.recipes.errors import InputError
from moe_kernels.recipes.io.files import read_json, rename_durably, write_json
from moe_kernels.recipes.train.ranks import Ranks

FORMAT = 1
_MOMENTS = ("exp_avg", "exp_avg_sq")


def _path(folder: Path, step: int) -> Path:
    return folder / "checkpoints" / f"step-{step}"


def saved_steps(folder: Path) -> list[int]:
    """The steps of the run in `folder` that have a complete checkpoint, oldest first."""
    matches = (re.fullmatch(r"step-([1-9][0-9]*)", path.name) for path in folder.glob("checkpoints/step-*"))
    return sorted(int(match[1]) for match in matches if match)


def save(folder: Path, step: int, model: nn.Module, optimizer: Optimizer, ranks: Ranks, keep: int) -> None:
    """Save the state after `step`, then delete all but the newest `keep` checkpoints. Every rank calls it."""
    partial = folder / "checkpoints" / "partial"
    ranks.on_first(lambda: _remove(partial))
    with _explained(f"cannot save step {step} in {folder}; earlier checkpoints are as they were"):
        dcp.save(_tensors(model, optimizer), checkpoint_id=partial)

    def commit() -> None:
        write_json(partial / "checkpoint.json", FORMAT, {"step": step})
        rename_durably(partial, _path(folder, step))
        for old in saved_steps(folder)[:-keep]:
            _remove(_path(folder, old).rename(partial))  # never half deleted under its own name

    ranks.on_first(commit)


def load(folder: Path, step: int, model: nn.Module, optimizer: Optimizer) -> None:
    """Fill a model and its new AdamW from the checkpoint of `step`. Every rank calls it."""
    path = _path(folder, step)
    if read_json(path / "checkpoint.json", FORMAT).get("step") != step:
        raise InputError(f"{path} was saved at another step than its name says")
    for parameter in model.parameters():
        state = optimizer.state[parameter] = {name: torch.zeros_like(parameter) for name in _MOMENTS}
        state["step"] = torch.tensor(float(step), device=parameter.device)
    tensors = _tensors(model, optimizer)
    with _explained(f"cannot read {path}; move it away to resume from the checkpoint before it"):
        dcp.load(tensors, checkpoint_id=path)
    model.load_state_dict(tensors["model"])


def _remove(path: Path) -> None:
    """A link goes, and the checkpoint that it leads to stays: that may be another run's."""
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)


def _tensors(model: nn.Module, optimizer: Optimizer) -> dict[str, dict[str, Tensor]]:
    states = {name: optimizer.state[parameter] for name, parameter in model.named_parameters()}
    moments = {moment: {name: state[moment] for name, state in states.items()} for moment in _MOMENTS}
    return {"model": model.state_dict(), **moments}


@contextmanager
def _explained(message: str) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except dcp.CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            raise InputError(f"{message} ({cause!r})") from error

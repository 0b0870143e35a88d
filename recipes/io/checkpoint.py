"""Checkpoints through `torch.distributed.checkpoint`, which opens them under any number of ranks.

A run's `checkpoints/step-N` is written under another name and renamed when it is complete, so a kill at any
moment leaves the earlier ones whole. Its `checkpoint.json` has a checksum of each file, and one of itself.
"""

import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from pydantic import BaseModel
from torch import Tensor

from moe_kernels.recipes import format_1
from moe_kernels.recipes.errors import InputError, explained
from moe_kernels.recipes.io.files import checksum, checksum_of, read_json, rename_durably, write_json
from moe_kernels.recipes.io.index import SafeReader
from moe_kernels.recipes.train.ranks import Ranks

Tensors = dict[str, dict[str, Tensor]]  # "model", or the name of an optimizer's state → name → tensor


class Manifest(BaseModel):
    """A checkpoint's `checkpoint.json`. Format 1 has only the step.

    Attributes:
        position: the sequences of the data that have been trained on.
        data: the marks of that data.
        settings: those that the weights depend on.
        vocabulary: "bytes", "numbers", or the checksum of a tokenizer's vocabulary.
        good_step: the newest checkpoint whose held-out loss was near `lowest_loss`, the lowest of any.
        files: name → checksum.
    """

    step: int
    position: int = 0
    data: dict[str, str] = {}
    settings: dict[str, Any] = {}
    vocabulary: str = ""
    good_step: int = 0
    lowest_loss: float = 0.0
    files: dict[str, str] = {}

    @property
    def is_format_1(self) -> bool:
        return not self.files


def path_of(folder: Path, step: int) -> Path:
    """Where the run in `folder` keeps the checkpoint of `step`."""
    return folder / "checkpoints" / f"step-{step}"


def saved_steps(folder: Path) -> list[int]:
    """The steps of the run in `folder` that have a complete checkpoint, oldest first."""
    matches = (re.fullmatch(r"step-([1-9][0-9]*)", path.name) for path in folder.glob("checkpoints/step-*"))
    return sorted(int(match[1]) for match in matches if match)


def newest(folder: Path) -> Path:
    """A run's newest checkpoint, or `folder` if that is a checkpoint itself."""
    if (folder / "checkpoint.json").is_file():
        return folder
    if not (steps := saved_steps(folder)):
        raise InputError(f"there is no checkpoint in {folder}")
    return path_of(folder, steps[-1])


def save(folder: Path, manifest: Manifest, tensors: Tensors, ranks: Ranks, keep: int) -> None:
    """Save, then delete all but the newest `keep` checkpoints and the last good one. Every rank calls it."""
    partial = folder / "checkpoints" / "partial"
    ranks.on_first(lambda: _remove(partial))
    try:
        with _reported(
            f"cannot save step {manifest.step} in {partial}; earlier checkpoints are as they were"
        ):
            dcp.save(tensors, checkpoint_id=partial)
    except InputError:
        ranks.on_first(lambda: _remove(partial))  # it may have filled the disk
        raise
    files = _checksums(
        partial, ranks.on_first(lambda: sorted(path.name for path in partial.iterdir())), ranks
    )

    def commit() -> None:
        document = manifest.model_dump() | {"files": files}
        write_json(partial / "checkpoint.json", document | {"checksum": checksum_of(document)})
        rename_durably(partial, path_of(folder, manifest.step))
        for old in set(saved_steps(folder)[:-keep]) - {manifest.good_step}:
            _remove(path_of(folder, old).rename(partial))  # never half deleted under its own name

    ranks.on_first(commit)


def read_manifest(path: Path) -> Manifest:
    """What the checkpoint at `path` says of itself."""
    with explained(_unreadable(path), ValueError, OSError):
        version, document = read_json(path / "checkpoint.json")
        if (version > 1 or len(document) > 1) and document.pop("checksum", "") != checksum_of(document):
            raise ValueError("checkpoint.json does not match its checksum")
        manifest = Manifest(**document)
        if re.fullmatch("step-[0-9]+", path.name) and path.name != f"step-{manifest.step}":
            raise ValueError("it was saved at another step than its name says")
    return manifest


def load(path: Path, tensors: Tensors, ranks: Ranks) -> None:
    """Check every byte of the checkpoint at `path`, and fill `tensors` from it. Every rank calls it."""
    manifest = read_manifest(path)
    found = _checksums(path, list(manifest.files), ranks)
    with explained(_unreadable(path), Exception):  # a damaged pickle can raise anything
        if damaged := [name for name, wanted in manifest.files.items() if found[name] != wanted]:
            raise ValueError(f"{damaged[0]} is missing or does not match its checksum")
        reader = SafeReader(path)
        if manifest.is_format_1:
            format_1.check_tensors(path, reader.places)
    entries: dict[str, Any] = reader.index.state_dict_metadata
    theirs = {name: tuple(entry.size) for name, entry in entries.items() if name.startswith("model.")}
    ours = {f"model.{name}": tuple(tensor.shape) for name, tensor in tensors["model"].items()}
    if name := min((name for name, _ in theirs.items() ^ ours.items()), default=None):
        shapes = theirs.get(name, "absent"), ours.get(name, "absent")
        raise InputError(f"{path} is of another model: {name} is {shapes[0]} there, and {shapes[1]} here")
    with _reported(_unreadable(path)):
        dcp.load(tensors, storage_reader=reader, no_dist=ranks.group is None)


def _unreadable(path: Path) -> str:
    return f"cannot trust {path}; move it away to use the checkpoint before it"


def _checksums(path: Path, names: list[str], ranks: Ranks) -> dict[str, str]:
    """Each rank reads its share of the files. One that is missing has an empty checksum."""
    mine = {
        name: checksum(path / name) if (path / name).is_file() else ""
        for name in names[ranks.rank :: ranks.size]
    }
    return {name: value for part in ranks.gather(mine) for name, value in part.items()}


def _remove(path: Path) -> None:
    """A link goes, and the checkpoint that it leads to stays: that may be another run's."""
    if path.is_symlink():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def _reported(message: str) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except dcp.CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            # When a write fails, torch's ZIP writer raises "unexpected pos" over the system's own error.
            cause = cause.__context__ if isinstance(cause.__context__, OSError) else cause
            raise InputError(f"{message}: {cause}") from error

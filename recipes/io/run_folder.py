"""A run's folder, and who may write to it."""

from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from moe_kernels.recipes.errors import InputError

_WRITTEN = ("run.json", "metrics.jsonl", "checkpoints", "training.png", "tensorboard", "tokenizer")


def check_unused(folder: Path) -> None:
    """A new run would replace nothing in `folder`."""
    if found := [name for name in _WRITTEN if (folder / name).exists()]:
        raise InputError(f"{folder} already holds a run ({found[0]}): pass --resume, or choose another --out")


def claim_folder(out: Path | None, name: str, held: ExitStack) -> Path:
    """`out`, or else a new folder. Other trainers are kept out of it until `held` closes."""
    folder = out or _unused_folder(name)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held.enter_context(FileLock(folder / ".lock", timeout=0))
    except Timeout:
        raise InputError(f"another run is writing to {folder}") from None
    return folder


def _unused_folder(name: str) -> Path:
    """Make `runs/NAME`, or else the first free one of `runs/NAME-2`, `runs/NAME-3`, ..."""
    Path("runs").mkdir(exist_ok=True)
    numbers = count(1)
    while True:
        folder = Path("runs", name if (number := next(numbers)) == 1 else f"{name}-{number}")
        with suppress(FileExistsError):
            folder.mkdir()
            return folder

"""What a run was asked to do, kept in its folder as `run.json`; and who may write to that folder."""

import logging
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from moe_kernels.recipes.config.recipe import Recipe
from moe_kernels.recipes.config.scaling import scaled
from moe_kernels.recipes.config.settings import Settings, find_recipe, read_recipe, to_recipe, to_settings
from moe_kernels.recipes.errors import InputError
from moe_kernels.recipes.io.files import read_json, write_json

log = logging.getLogger(__name__)

FORMAT = 1
_FIXED = ("model.", "moe.", "router.", "train.seed")  # what a resumed run cannot change
_DATA_ORDER = {"train.batch_size", "train.seq_len", "data.held_out"}  # with the step, they select a batch


@dataclass(frozen=True, kw_only=True)
class Request:
    """The settings in layers, so that a resumed run can tell an edit of its recipe from an earlier option.

    Args:
        base: every key, as the recipe and the scale gave it.
        options: the keys that the command line set.
        data: the corpus's fingerprint, once it is known.
    """

    name: str
    scale: str | None
    base: Settings
    options: Settings
    data: str = ""

    @property
    def recipe(self) -> Recipe:
        return to_recipe(self.base | self.options)


def new_request(name: str, scale: str | None, options: Settings) -> Request:
    """The request for a shipped recipe or a file."""
    path = find_recipe(name)
    recipe = to_recipe(read_recipe(path))
    base = scaled(recipe, scale) if scale else to_settings(recipe)
    return Request(name=path.stem, scale=scale, base=base, options=options)


def resumed_request(folder: Path, name: str | None, scale: str | None, options: Settings) -> Request:
    """The request saved in `folder`, with the changes that a resumed run can take."""
    if not (folder / "run.json").is_file():
        raise InputError(f"there is no run to resume in {folder}")
    document = read_json(folder / "run.json", FORMAT)
    try:
        saved = Request(**{key: value for key, value in document.items() if key != "format"})
    except TypeError as error:
        raise InputError(f"{folder / 'run.json'} is damaged: {error}") from None
    request = replace(saved, options=saved.options | options)
    if name:
        request = replace(new_request(name, scale or saved.scale, request.options), data=saved.data)
    before, after = to_settings(saved.recipe), to_settings(request.recipe)
    changes = {
        key: f"{key} from {before[key]} to {after[key]}" for key in before if before[key] != after[key]
    }
    if fixed := [change for key, change in changes.items() if key.startswith(_FIXED)]:
        raise InputError(f"a resumed run cannot change {fixed[0]}; --resume --out {folder} is all it needs")
    for change in changes.values():
        log.warning("changing %s", change)
    if changes.keys() & _DATA_ORDER:
        log.warning("that moves the run's place in the data, so some of it will be repeated or skipped")
    return request


def claim_folder(out: Path | None, request: Request, resume: bool, held: ExitStack) -> Path:
    """Record the request in `out` or in a new folder, and keep other trainers out until `held` closes."""
    folder = out or _unused_folder(request.name)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held.enter_context(FileLock(folder / ".lock", timeout=0))
    except Timeout:
        raise InputError(f"another run is writing to {folder}") from None
    ours = ("run.json", "metrics.jsonl", "checkpoints", "training.png", "tensorboard")
    if not resume and (found := [name for name in ours if (folder / name).exists()]):
        raise InputError(f"{folder} already holds a run ({found[0]}): pass --resume, or choose another --out")
    write_json(folder / "run.json", FORMAT, asdict(request))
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

"""What a run was asked to do: a recipe, a scale and options, which its folder keeps as `run.json`."""

import logging
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from moe_kernels.recipes import format_1
from moe_kernels.recipes.config.recipe import BYTE_VALUES, Recipe
from moe_kernels.recipes.config.scaling import scaled
from moe_kernels.recipes.config.settings import (
    DEFAULTS,
    SHIPPED,
    Settings,
    find_recipe,
    read_recipe,
    to_recipe,
    to_settings,
)
from moe_kernels.recipes.data.tokenizer import load_tokenizer
from moe_kernels.recipes.errors import InputError, explained
from moe_kernels.recipes.io.files import read_json, write_json

log = logging.getLogger(__name__)

_FIXED = ("model.", "moe.", "router.", "train.seed", "train.optimizer")
_FREE = ("moe.low_memory", "moe.precision")  # they change how the same model is computed


class Request(BaseModel):
    """The settings in layers, so that a resumed run can tell an edit of its recipe from an earlier option.

    Attributes:
        base: every key, as the recipe and the scale gave it.
        options: the keys that the command line set.
        format_1: for a run that began in format 1, what its checkpoints of that format do not say.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    scale: str | None
    base: Settings
    options: Settings
    format_1: Settings = {}

    @property
    def recipe(self) -> Recipe:
        settings = self.base | self.options
        return to_recipe({key: tuple(v) if isinstance(v, list) else v for key, v in settings.items()})

    def save(self, folder: Path) -> None:
        """Write `run.json`."""
        write_json(folder / "run.json", self.model_dump())


def fixed_settings(recipe: Recipe) -> Settings:
    """What a run's weights and optimizer state depend on, and a resumed run therefore cannot change."""
    return {key: v for key, v in to_settings(recipe).items() if key.startswith(_FIXED) and key not in _FREE}


def new_request(name: str, scale: str | None, options: Settings) -> Request:
    """The request for a shipped recipe or a file."""
    request = _read_request(name, scale, options)
    recipe = request.recipe
    if not recipe.data.tokenizer:
        return request
    # A size given with the tokenizer, or after it, pads the vocabulary. An earlier one gives way.
    size, wanted = load_tokenizer(recipe.data.tokenizer).size, recipe.model.vocab_size
    if "model.vocab_size" not in options and ("data.tokenizer" in options or wanted == BYTE_VALUES):
        return request.model_copy(update={"options": options | {"model.vocab_size": size}})
    if wanted < size:
        raise InputError(
            f"model.vocab_size must be left out, or at least the tokenizer's {size}, got {wanted}"
        )
    return request


def saved_request(folder: Path) -> Request:
    """The request of the run in `folder`."""
    if not (path := folder / "run.json").is_file():
        raise InputError(f"there is no run in {folder}")
    version, document = read_json(path)
    with explained(f"{path} is damaged", ValueError, TypeError, KeyError):
        request = Request(**format_1.upgraded_run(document) if version == 1 else document)
        _ = request.recipe
    return request


def resumed_request(folder: Path, name: str | None, scale: str | None, options: Settings) -> Request:
    """The request saved in `folder`, with the changes that a run can take."""
    saved = saved_request(folder)
    request = saved.model_copy(update={"options": saved.options | options})
    # A shipped recipe may have changed with the release, which is no edit of the user's.
    if name and not (name.lower() == saved.name and saved.name in SHIPPED and scale in (None, saved.scale)):
        request = _read_request(name, scale or saved.scale, request.options)
        request = request.model_copy(update={"format_1": saved.format_1})
    before, after = to_settings(saved.recipe), to_settings(request.recipe)
    changes = {
        key: f"{key} from {before[key]} to {after[key]}" for key in before if before[key] != after[key]
    }
    fixed = {*fixed_settings(saved.recipe), *(["data.tokenizer"] if before["data.tokenizer"] else [])}
    if refused := [change for key, change in changes.items() if key in fixed]:
        raise InputError(f"a run cannot change {refused[0]}; --out {folder} is all it needs")
    for change in changes.values():
        log.warning(f"changing {change}")
    return request


def _read_request(name: str, scale: str | None, options: Settings) -> Request:
    version, settings = read_recipe(path := find_recipe(name))
    if version == 1 and (implied := format_1.implied(settings, options)):
        kept = ", ".join(f"{key} = {str(value).lower()}" for key, value in implied.items())
        log.warning(f"# {path} is in format 1, which means {kept}. For today's defaults, write format = 2")
        settings |= implied
    base = scaled(DEFAULTS | settings, scale) if scale else DEFAULTS | settings
    return Request(name=path.stem, scale=scale, base=base, options=options)

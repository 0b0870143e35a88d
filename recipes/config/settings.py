"""Recipe files and options → settings such as `{"train.steps": 300}` → a checked `Recipe`."""

import json
import os
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from moe_kernels.recipes.config.recipe import Recipe
from moe_kernels.recipes.errors import InputError, explained, nearest
from moe_kernels.recipes.io.files import FORMAT, as_text, check_format

Settings = dict[str, Any]

KEYS = {
    f"{section}.{name}": field
    for section, table in Recipe()
    for name, field in type(table).model_fields.items()
}
DEFAULTS = {key: field.default for key, field in KEYS.items()}
SHIPPED = {path.stem: path for path in sorted((Path(__file__).parents[1] / "configs").glob("*.toml"))}
_LONGEST_FILE = 2**24


def find_recipe(name: str) -> Path:
    """The file of a shipped recipe, or the user's own."""
    if name.lower() in SHIPPED:
        return SHIPPED[name.lower()]
    if Path(name).is_file():
        return Path(name)
    raise InputError(f"{name!r} is neither a file nor a recipe; the nearest is {nearest(name, SHIPPED)}")


def read_recipe(path: Path) -> tuple[int, Settings]:
    """A TOML file's format and settings. Its paths count from its own folder."""
    with explained(path, ValueError, RecursionError), path.open("rb") as file:
        if path.stat().st_size > _LONGEST_FILE:
            raise ValueError(f"a recipe is at most {_LONGEST_FILE >> 20} MiB of TOML")
        document = tomllib.loads(as_text(file).read())
        version = check_format(document.pop("format", FORMAT))
        settings = with_absolute_paths(dict(_leaves(document)), path.parent)
        checked = to_settings(to_recipe(settings))
    return version, {key: checked[key] for key in settings}


def to_toml(recipe: Recipe) -> str:
    """A recipe file with every key."""
    settings = {"format": FORMAT} | to_settings(recipe)
    return "\n".join(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in settings.items())


def to_recipe(settings: Settings) -> Recipe:
    """The recipe with these settings, and defaults for the others."""
    sections: dict[str, Settings] = defaultdict(dict)
    for key, value in settings.items():
        if key not in KEYS:
            raise InputError(f"unknown key {key}; the nearest is {nearest_key(key)}")
        section, name = key.split(".")
        is_whole = type(value) is float and value.is_integer() and KEYS[key].annotation is int  # as 1e6 is
        sections[section][name] = int(value) if is_whole else value
    try:
        return Recipe.model_validate(sections)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"][:2]))
        found = f"{key} = {settings[key]!r:.80}: " if key in settings else ""
        raise InputError(found + first["msg"].removeprefix("Value error, ")) from None


def to_settings(recipe: Recipe) -> Settings:
    """Every key of a recipe, with its value."""
    return dict(_leaves(recipe.model_dump()))


def nearest_key(key: str) -> str:
    """The valid key most like `key`, which may have the wrong section or none."""
    name = key.rpartition(".")[2].lower().replace("-", "_")
    name = "learning_rate" if name == "lr" else name
    named = [valid for valid in KEYS if valid.endswith(f".{name}")]
    if not named and "." not in key:
        return nearest_key(nearest(name, (valid.split(".")[1] for valid in KEYS)))
    return nearest(key, named or KEYS)


def with_absolute_paths(settings: Settings, folder: Path) -> Settings:
    """Paths count from `folder`. Links are not resolved, so that each keeps its own suffix."""

    def absolute(path: Any) -> Any:
        return os.path.abspath(folder / os.path.expanduser(path)) if path and isinstance(path, str) else path

    found = dict(settings)
    for key, value in settings.items():
        if key in ("data.paths", "data.held_out_paths"):
            found[key] = tuple(map(absolute, value if isinstance(value, list) else [value]))
        elif key in ("data.cache", "train.init_from"):
            found[key] = absolute(value)
        elif key == "data.tokenizer" and isinstance(value, str) and os.path.exists(absolute(value)):
            found[key] = absolute(value)  # any other value is a name on the Hub
    return found


def _leaves(table: dict, prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in table.items():
        if isinstance(value, dict) and prefix + name not in KEYS:
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value

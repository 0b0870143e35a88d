"""Recipe files and command-line values → checked settings such as `{"train.steps": 300}` → a `Recipe`."""

import math
import os
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, get_type_hints

from moe_kernels.recipes.config.recipe import Recipe
from moe_kernels.recipes.errors import InputError, nearest
from moe_kernels.recipes.io.files import check_format, open_text

Settings = dict[str, Any]

FORMAT = 1
SECTIONS = get_type_hints(Recipe)
KEYS = {f"{name}.{field.name}": field for name, section in SECTIONS.items() for field in fields(section)}
SHIPPED = {path.stem: path for path in sorted((Path(__file__).parents[1] / "configs").glob("*.toml"))}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}


def find_recipe(name: str) -> Path:
    """The file of a shipped recipe, or the user's own."""
    if name.lower() in SHIPPED:
        return SHIPPED[name.lower()]
    if Path(name).is_file():
        return Path(name)
    raise InputError(f"{name!r} is neither a file nor a recipe; the nearest is {nearest(name, SHIPPED)}")


def read_recipe(path: Path) -> Settings:
    """The settings that a TOML file gives. Its data paths count from its own folder."""
    with open_text(path) as file:
        text = file.read()
    try:
        document = tomllib.loads(text)
        check_format(document.pop("format", 1), FORMAT)
        settings = {key: _checked(key, value) for key, value in _leaves(document)}
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    return _absolute(settings, path.parent)


def read_options(options: dict[str, str | list[str]]) -> Settings:
    """The settings that command-line words give."""
    return _absolute({key: _checked(key, _from_word(key, word)) for key, word in options.items()}, Path())


def to_recipe(settings: Settings) -> Recipe:
    """The recipe with these settings, and defaults for the others."""
    sections: dict[str, Settings] = {name: {} for name in SECTIONS}
    for key, value in settings.items():
        value = _checked(key, value)
        section, name = key.split(".")
        sections[section][name] = value
    return Recipe(**{name: SECTIONS[name](**values) for name, values in sections.items()})


def to_settings(recipe: Recipe) -> Settings:
    """Every key of a recipe, with its value."""
    return {key: getattr(getattr(recipe, key.split(".")[0]), field.name) for key, field in KEYS.items()}


def nearest_key(key: str) -> str:
    """The valid key most like `key`, which may have the wrong section or none."""
    name = key.rpartition(".")[2].lower().replace("-", "_")
    name = "learning_rate" if name == "lr" else name
    named = [valid for valid, field in KEYS.items() if field.name == name]
    if not named and "." not in key:
        return nearest_key(nearest(name, (field.name for field in KEYS.values())))
    return nearest(key, named or KEYS)


def _leaves(table: dict, prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in table.items():
        if isinstance(value, dict) and prefix + name not in KEYS:
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _absolute(settings: Settings, folder: Path) -> Settings:
    """Links are not resolved, so that each keeps its own suffix."""
    if paths := settings.get("data.paths"):
        settings["data.paths"] = tuple(os.path.abspath(folder / os.path.expanduser(path)) for path in paths)
    return settings


def _from_word(key: str, word: Any) -> object:
    kind = type(KEYS[key].default)
    if kind is bool:
        return {"true": True, "false": False}.get(word.lower(), word)
    if kind in (int, float):
        for number in (int, float):
            with suppress(ValueError):
                return number(word)
    return word


def _checked(key: str, value: Any) -> Any:
    """`value` in the type of the key's default, if the key allows it."""
    if key not in KEYS:
        raise InputError(f"unknown key {key}; the nearest is {nearest_key(key)}")
    kind: Any = type(KEYS[key].default)
    rules = KEYS[key].metadata
    if kind is tuple:
        items = [value] if isinstance(value, str) else value
        if not isinstance(items, list | tuple) or not all(item and isinstance(item, str) for item in items):
            raise InputError(f"{key} must be a path or a list of paths, got {value!r}")
        return tuple(items)
    if (kind, type(value)) == (float, int) or (kind is int and type(value) is float and value.is_integer()):
        value = kind(value)
    if type(value) is not kind or (kind is float and not math.isfinite(value)):
        raise InputError(
            f"{key} must be {_KINDS[kind]}, such as {str(KEYS[key].default).lower()}, got {value!r}"
        )
    if (choices := rules["choices"]) and value not in choices:
        listed = ", ".join(map(repr, choices))
        raise InputError(
            f"{key} must be one of {listed}, got {value!r}; the nearest is {nearest(value, choices)!r}"
        )
    if kind in (int, float) and (allowed := min(max(value, rules["least"]), rules["most"])) != value:
        raise InputError(f"{key} must be at {'least' if allowed > value else 'most'} {allowed}, got {value}")
    return value

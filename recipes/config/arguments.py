"""The command line: the actions, and one option for each key of a recipe."""

import json
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import TypeAdapter

from moe_kernels.recipes.config.scaling import SCALES
from moe_kernels.recipes.config.settings import KEYS, SHIPPED, nearest_key, with_absolute_paths
from moe_kernels.recipes.errors import InputError

_SHORT = {
    "train.steps": "--steps",
    "train.backend": "--backend",
    "train.expert_parallel": "--expert-parallel",
    "data.paths": "--data",
}
_FLAGS: dict[str, dict] = {
    "--scale": {"choices": SCALES, "help": "shrink the recipe to fit one GPU, or a CPU"},
    "--out": {"type": Path, "metavar": "DIR", "help": "the run's folder; by default a new one under runs/"},
    "--stop-after": {"type": int, "metavar": "N", "help": "save and leave after N more steps"},
    "--resume": {"action": "store_true", "help": "go on with the run in --out, with the settings it had"},
    "--new-data": {"action": "store_true", "help": "resume although the data or its windows have changed"},
}
_ACTIONS: dict[str, dict] = {
    "--list": {"action": "store_true", "help": "list the shipped recipes"},
    "--dry-run": {"action": "store_true", "help": "print the settings, parameters, FLOPs and memory"},
    "--evaluate": {"nargs": "*", "metavar": "PATH", "help": "the run's loss on this or its held-out data"},
    "--generate": {"metavar": "PROMPT", "help": "let the run's model continue a prompt"},
    "--export": {"type": Path, "metavar": "DIR", "help": "write the run's model for transformers"},
    "--compare": {"nargs": "+", "type": Path, "metavar": "RUN", "help": "draw these runs into --out, a file"},
}


def boolean(word: str) -> bool:
    """true, false or one of their other spellings."""
    return TypeAdapter(bool).validate_strings(word)


def switch(word: str) -> bool | str:
    """The same, or auto."""
    return word if word == "auto" else boolean(word)


def _form(kind: Any) -> dict[str, Any]:
    """How a key of this type is written on the command line."""
    if kind is bool:
        return {"type": boolean, "nargs": "?", "const": True, "metavar": "true|false"}
    if True in get_args(kind):
        return _form(bool) | {"type": switch, "metavar": "true|false|auto"}
    if get_origin(kind) is tuple:
        return {"nargs": "+", "action": "extend", "metavar": "PATH"}
    if get_origin(kind) is Literal:
        return {"metavar": "|".join(filter(None, get_args(kind)))}
    return {"type": float if kind is int else kind, "metavar": "X"}  # so that 1e6 is a whole number


def parse(argv: Sequence[str] | None) -> Namespace:
    """The arguments, with the keys that they set in `options`."""
    parser = ArgumentParser(
        "moe-train",
        usage="%(prog)s RECIPE [options] [--SECTION.KEY VALUE ...]",
        description="Train a mixture-of-experts language model from a recipe.",
        allow_abbrev=False,
    )
    parser.add_argument("recipe", nargs="?", help=f"a TOML file, or one of {', '.join(SHIPPED)}")
    for flag, form in _FLAGS.items():
        parser.add_argument(flag, **form)
    actions = parser.add_argument_group("in place of training").add_mutually_exclusive_group()
    for flag, form in _ACTIONS.items():
        actions.add_argument(flag, **form)
    keys = parser.add_argument_group("recipe keys, with the values they have where a recipe is silent")
    for key, field in KEYS.items():
        names = filter(None, [_SHORT.get(key), f"--{key}"])
        meaning = f"{field.description} ({json.dumps(field.default)})"
        keys.add_argument(*names, dest=key, default=SUPPRESS, help=meaning, **_form(field.annotation))
    arguments, unknown = parser.parse_known_args(argv)
    if unknown:
        raise InputError(_complaint(unknown[0]))
    if arguments.stop_after is not None and arguments.stop_after < 1:
        raise InputError(f"--stop-after must be at least 1, got {arguments.stop_after}")
    options = {key: value for key, value in vars(arguments).items() if key in KEYS}
    arguments.options = with_absolute_paths(options, Path())
    return arguments


def _complaint(word: str) -> str:
    if not word.startswith("-"):
        return f"unexpected {word!r} after the recipe: set a key with --SECTION.KEY VALUE"
    name = word.partition("=")[0].lstrip("-")
    known = [] if "." in name else [*_FLAGS, *_ACTIONS, *_SHORT.values()]
    closest = get_close_matches(f"--{name}", known, cutoff=0.8) or [f"--{nearest_key(name)}"]
    return f"unknown option {word}; the nearest is {closest[0]}"

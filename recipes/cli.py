"""Train a mixture-of-experts language model from a recipe."""

import io
import json
import logging
import os
import signal
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from moe_kernels.recipes.config.scaling import SCALES
from moe_kernels.recipes.config.settings import (
    KEYS,
    SHIPPED,
    nearest_key,
    read_options,
    read_recipe,
    to_settings,
)
from moe_kernels.recipes.errors import DivergedError, InputError
from moe_kernels.recipes.io.run_folder import new_request, resumed_request
from moe_kernels.recipes.sizes import describe

log = logging.getLogger(__package__)

_SHORT = {
    "train.steps": "--steps",
    "train.backend": "--backend",
    "train.expert_parallel": "--expert-parallel",
    "data.paths": "--data",
}
_FLAGS: dict[str, dict] = {
    "--list": {"action": "store_true", "help": "list the shipped recipes"},
    "--dry-run": {"action": "store_true", "help": "only print the settings, parameters, FLOPs and memory"},
    "--scale": {"choices": SCALES, "help": "shrink the recipe to fit one GPU, or a CPU"},
    "--out": {"type": Path, "metavar": "DIR", "help": "the run's folder; by default a new one under runs/"},
    "--stop-after": {"type": int, "metavar": "N", "help": "save and leave after N more steps"},
    "--resume": {"action": "store_true", "help": "go on with the run in --out, with the settings it had"},
    "--new-data": {"action": "store_true", "help": "resume although the data has changed"},
}


def main(argv: Sequence[str] | None = None) -> int:
    """The command `moe-train`. Returns its exit status."""
    with _printing():
        try:
            return _dispatch(_parse(argv))
        except (InputError, OSError, DivergedError) as error:
            print(f"moe-train: error: {error}", file=sys.stderr)
            return 1 if isinstance(error, DivergedError) else 2
        except KeyboardInterrupt:
            return 128 + signal.SIGINT


def _parse(argv: Sequence[str] | None) -> Namespace:
    parser = ArgumentParser(
        "moe-train",
        usage="%(prog)s RECIPE [options] [--SECTION.KEY VALUE ...]",
        description=__doc__,
        allow_abbrev=False,
    )
    parser.add_argument("recipe", nargs="?", help=f"a TOML file, or one of {', '.join(SHIPPED)}")
    for flag, options in _FLAGS.items():
        parser.add_argument(flag, **options)
    keys = parser.add_argument_group("recipe keys, with the values they have where a recipe is silent")
    for key, field in KEYS.items():
        forms: dict = {tuple: {"nargs": "+", "action": "extend"}, bool: {"nargs": "?", "const": "true"}}
        keys.add_argument(
            *filter(None, [_SHORT.get(key), f"--{key}"]),
            dest=key,
            default=SUPPRESS,
            metavar="|".join(filter(None, field.metadata["choices"])) or "X",
            help=f"{field.metadata['meaning']} ({json.dumps(field.default)})",
            **forms.get(type(field.default), {}),
        )
    arguments, unknown = parser.parse_known_args(argv)
    if unknown and not unknown[0].startswith("-"):
        raise InputError(f"unexpected {unknown[0]!r} after the recipe: set a key with --SECTION.KEY VALUE")
    if unknown:
        word = unknown[0].partition("=")[0].lstrip("-")
        flags = [] if "." in word else get_close_matches(f"--{word}", [*_FLAGS, *_SHORT.values()], cutoff=0.8)
        closest = flags[0] if flags else f"--{nearest_key(word)}"
        raise InputError(f"unknown option {unknown[0]}; the nearest is {closest}")
    return arguments


def _dispatch(arguments: Namespace) -> int:
    if arguments.list:
        for name, path in SHIPPED.items():
            log.info(f"{name:15}{read_recipe(path)['about.summary']}")
        return 0
    options = read_options({key: value for key, value in vars(arguments).items() if key in KEYS})
    if arguments.stop_after is not None and arguments.stop_after < 1:
        raise InputError(f"--stop-after must be at least 1, got {arguments.stop_after}")
    if not arguments.recipe and (arguments.scale or not arguments.resume):
        raise InputError(f"name a recipe before the options: a TOML file, or one of {', '.join(SHIPPED)}")
    if not arguments.resume:
        request = new_request(arguments.recipe, arguments.scale, options)
    elif arguments.out is None:
        raise InputError("--resume needs --out, the folder of the run")
    else:
        request = resumed_request(arguments.out, arguments.recipe, arguments.scale, options)
    if arguments.dry_run:
        settings = [
            f"{key} = {json.dumps(value, ensure_ascii=False)}"
            for key, value in to_settings(request.recipe).items()
        ]
        log.info("\n".join([*settings, "", *(f"# {line}" for line in describe(request.recipe))]))
        return 0

    from moe_kernels.recipes.train.run import run  # takes seconds, which --help need not wait

    request = replace(request, data="") if arguments.new_data else request
    caught = run(request, arguments.out, resume=arguments.resume, stop_after=arguments.stop_after)
    return caught and 128 + caught


@contextmanager
def _printing() -> Iterator[None]:
    """The first rank's messages go to standard output, whatever characters that can show."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    handler = logging.StreamHandler(sys.stdout)
    log.addHandler(handler)
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        yield
    finally:
        log.removeHandler(handler)

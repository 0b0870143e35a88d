"""What each form of the command line does. Most of them import their part only when it is needed."""

import json
import logging
from argparse import Namespace
from pathlib import Path

from moe_kernels.recipes.config.request import Request, new_request, resumed_request
from moe_kernels.recipes.config.settings import SHIPPED, read_recipe, to_toml
from moe_kernels.recipes.errors import InputError
from moe_kernels.recipes.sizes import describe

log = logging.getLogger(__name__)


def dispatch(arguments: Namespace) -> int:
    """Do what the arguments ask for. Returns the exit status."""
    if arguments.list:
        for name, path in SHIPPED.items():
            print(f"{name:15}{read_recipe(path)[1]['about.summary']}")
    elif arguments.compare:
        from moe_kernels.recipes.io.picture import compare

        path = arguments.out or Path("comparison.png")
        print(*compare(arguments.compare, path), f"see {path}", sep="\n")
    elif arguments.dry_run:
        recipe = _request(arguments, arguments.resume).recipe
        log.info("\n".join([to_toml(recipe), "", *(f"# {line}" for line in describe(recipe))]))
    elif (arguments.evaluate, arguments.generate, arguments.export) != (None, None, None):
        _use(_request(arguments, saved=True), arguments)
    else:
        request = _request(arguments, arguments.resume)
        from moe_kernels.recipes.train.run import run

        flags = {name: getattr(arguments, name) for name in ("resume", "new_data", "stop_after")}
        if caught := run(request, arguments.out, **flags):
            return 128 + caught
    return 0


def _request(arguments: Namespace, saved: bool) -> Request:
    if not arguments.recipe and (arguments.scale or not saved):
        raise InputError(f"name a recipe before the options: a TOML file, or one of {', '.join(SHIPPED)}")
    if not saved:
        return new_request(arguments.recipe, arguments.scale, arguments.options)
    if arguments.out is None:
        raise InputError("--resume, --evaluate, --generate and --export need --out, the folder of the run")
    return resumed_request(arguments.out, arguments.recipe, arguments.scale, arguments.options)


def _use(request: Request, arguments: Namespace) -> None:
    from moe_kernels.recipes.trained import open_trained

    if arguments.export is not None:
        from moe_kernels.recipes.export.write import export

        log.info(f"wrote a {export(request, arguments.out, arguments.export)} to {arguments.export}")
        return
    with open_trained(request, arguments.out) as trained:
        if arguments.generate is not None:
            print(trained.generate(arguments.generate))
        else:
            print(json.dumps(trained.evaluate(arguments.evaluate)))

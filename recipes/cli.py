"""The command `moe-train`: its process, its output and its exit status. This file needs no extra."""

import io
import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec

import torch

from moe_kernels.recipes.errors import DivergedError, InputError

log = logging.getLogger(__package__)

_EXTRA = (
    "einops",
    "filelock",
    "ijson",
    "matplotlib",
    "pyarrow",
    "pydantic",
    "tqdm",
    "transformers",
    "xxhash",
)
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory")  # as an accelerator and a CPU say it


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or else as the process's own. Returns the exit status."""
    if missing := [name for name in _EXTRA if find_spec(name) is None]:
        return _fail(f"{', '.join(missing)} not found: pip install 'moe-training-kernels[train]'")
    if argv is None:
        _restart_without_spinning()
    from moe_kernels.recipes.commands import dispatch
    from moe_kernels.recipes.config.arguments import parse

    try:
        arguments = parse(argv)
        with _printing(results_only=arguments.evaluate is not None or arguments.generate is not None):
            return dispatch(arguments)
    except (InputError, OSError) as error:
        return _fail(error)
    except DivergedError as error:
        return _fail(error, status=1)
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RuntimeError) and not any(words in str(error) for words in _OUT_OF_MEMORY):
            raise
        return _fail(f"out of memory: raise train.accumulation, or shrink the batch or the model. {error}")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _fail(cause: object, status: int = 2) -> int:
    print(f"moe-train: error: {cause}", file=sys.stderr)
    return status


def _restart_without_spinning() -> None:
    """OpenMP's idle threads spin, so that one busy core makes every step tens of times slower.

    OpenMP reads its policy only when torch is loaded, which is before any of this package can run.
    """
    as_command = os.path.basename(sys.argv[0]) in ("moe-train", "__main__.py") and os.name == "posix"
    if as_command and torch.get_num_threads() > 1 and "OMP_WAIT_POLICY" not in os.environ:
        os.execve(
            sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"OMP_WAIT_POLICY": "PASSIVE"}
        )


@contextmanager
def _printing(results_only: bool) -> Iterator[None]:
    """The first rank's messages go to standard output, unless that is kept for a result."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    handler = logging.StreamHandler(sys.stderr if results_only else sys.stdout)
    log.addHandler(handler)
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        yield
    finally:
        log.removeHandler(handler)

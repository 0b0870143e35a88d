"""Reading text from any system, and writing files that survive a kill."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from moe_kernels.recipes.errors import InputError


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open UTF-8, UTF-16 or UTF-32 text. The reader sees no byte order mark, and one kind of line end."""
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    try:
        with path.open(encoding=encoding) as file:
            yield file
    except UnicodeError as error:
        raise InputError(f"{path} is not Unicode text ({error}): save it as UTF-8") from None


def check_format(found: object, newest: int) -> None:
    """This release can read what is stored in format `found`."""
    if type(found) is not int or found < 1:
        raise InputError(f"format must be a whole number, such as {newest}, got {found!r}")
    if found > newest:
        raise InputError(f"format {found} needs a newer moe_kernels: this one reads up to format {newest}")


def read_json(path: Path, newest: int) -> dict[str, Any]:
    """What `write_json` wrote, in any format up to `newest`."""
    try:
        document = dict(json.loads(path.read_bytes()))
        check_format(document.get("format"), newest)
    except (TypeError, ValueError) as error:
        raise InputError(f"{path}: {error}") from None
    return document


def write_json(path: Path, version: int, document: dict[str, Any]) -> None:
    """Replace a file in one step."""
    partial = path.with_suffix(".partial")
    with partial.open("w") as file:
        print(json.dumps({"format": version, **document}, indent=2), file=file, flush=True)
        os.fsync(file.fileno())
    rename_durably(partial, path)


def rename_durably(old: Path, new: Path) -> None:
    """Rename, and wait until the disk knows of it."""
    old.replace(new)
    if os.name == "posix":  # Windows cannot open a folder
        folder = os.open(new.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

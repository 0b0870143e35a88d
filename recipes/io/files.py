"""Reading text from any system, and writing files that survive a kill."""

import io
import json
import os
from pathlib import Path
from typing import Any

import xxhash

from moe_kernels.recipes.errors import InputError, explained

FORMAT = 2  # of recipe files, run.json and checkpoints


def as_text(file: Any) -> io.TextIOWrapper:
    """A buffered binary file of Unicode as text, with no byte order mark and one kind of line end."""
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]))


def checksum(path: Path) -> str:
    """Of every byte of a file."""
    total = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**20):
            total.update(block)
    return total.hexdigest()


def checksum_of(document: object) -> str:
    """Of anything that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(document, sort_keys=True).encode())


def check_format(found: object) -> int:
    """`found`, if this release can read what is stored in that format."""
    if type(found) is not int or found < 1:
        raise InputError(f"format must be a whole number, such as {FORMAT}, got {found!r}")
    if found > FORMAT:
        raise InputError(f"format {found} needs a newer moe_kernels: this one reads up to format {FORMAT}")
    return found


def read_json(path: Path) -> tuple[int, dict[str, Any]]:
    """The format and the rest of what `write_json` wrote."""
    with explained(path, TypeError, ValueError, RecursionError):
        document = dict(json.loads(path.read_bytes()))
        return check_format(document.pop("format", None)), document


def write_json(path: Path, document: dict[str, Any]) -> None:
    """Replace a file in one step."""
    partial = path.with_suffix(".partial")
    with explained(f"cannot write {path}", OSError), partial.open("w") as file:
        print(json.dumps({"format": FORMAT, **document}, indent=2), file=file, flush=True)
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

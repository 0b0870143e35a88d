"""What format 1 meant where format 2 differs, so that its recipes and runs give the losses that they gave."""

import os
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any, TextIO

from moe_kernels.recipes.config.recipe import BYTE_VALUES
from moe_kernels.recipes.config.settings import DEFAULTS, Settings

SUFFIXES = (".txt", ".text", ".md", ".rst", ".jsonl", ".ndjson", ".json", ".npy", ".bin")
_PIECE, _PROBES = 2**16, 64
_DATA_KEYS = {"data.paths", "data.held_out_paths", "data.tokenizer", "model.vocab_size"}


def implied(stored: Settings, options: Settings) -> Settings:
    """What format 1 implied for the `stored` settings. What `options` replace is read as today."""
    full, found = DEFAULTS | stored, {}
    names_data = full["data.paths"] or full["model.vocab_size"] != BYTE_VALUES
    uses_format_2 = full["data.tokenizer"] or full["data.held_out_paths"]
    if names_data and not uses_format_2 and not options.keys() & _DATA_KEYS:
        found["data.as_format_1"] = True
    if full["moe.top_k"] == 1 and full["router.normalize"]:
        found["router.straight_through"] = False
    if full["train.seed"]:
        found["log.eval_seed"] = full["train.seed"]
    return {key: value for key, value in found.items() if key not in stored}


def upgraded_run(document: dict[str, Any]) -> dict[str, Any]:
    """The contents of a `run.json` in today's format."""
    stored = document["base"] | document["options"]
    sizes = {key: stored[key] for key in ("train.batch_size", "train.seq_len", "data.held_out")}
    return {
        "name": document["name"],
        "scale": document["scale"],
        "base": DEFAULTS | document["base"],
        "options": document["options"] | implied(stored, {}),
        "format_1": {"the data": document["data"], **sizes},
    }


def files_under(folder: Path) -> Iterator[Path]:
    """Every visible file with a suffix of format 1. Links to folders were not followed."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [
            name for name in folders if not name.startswith(".") and not _is_run(Path(parent, name))
        ]
        files = (Path(parent, name) for name in names if not name.startswith("."))
        yield from (file for file in files if file.suffix.lower() in SUFFIXES)


def _is_run(folder: Path) -> bool:
    return all(os.path.exists(folder / name) for name in ("run.json", "metrics.jsonl"))


def without_blank_lines(text: TextIO) -> Iterator[str]:
    """The lines of a text file that format 1 trained on."""
    line_start = True
    for piece in iter(partial(text.readline, _PIECE), ""):
        if not (line_start and piece.isspace()):
            yield piece
            line_start = piece.endswith("\n")


def fingerprint(corpus: Any) -> str:
    """A `Corpus`'s length, and a checksum of evenly spaced pieces of it."""
    checksum = 0
    for start in range(0, len(corpus), max(len(corpus) // _PROBES, _PIECE)):
        piece = corpus.read(start, min(_PIECE, len(corpus) - start))
        checksum = zlib.crc32(piece.astype("<i8").tobytes(), checksum)
    return f"{len(corpus)}-{checksum:08x}"


def check_tensors(checkpoint: Path, places: list[Any]) -> None:
    """Format 1 has no checksums of its own, but each tensor is a ZIP archive, which has."""
    ends: dict[str, int] = {}
    for place in sorted(places, key=lambda place: place.offset):
        if place.offset != ends.get(place.relative_path, 0):
            raise ValueError(f"its index does not fit {place.relative_path}")
        ends[place.relative_path] = place.offset + place.length
        with (checkpoint / place.relative_path).open("rb") as file:
            file.seek(place.offset)
            if zipfile.ZipFile(BytesIO(file.read(place.length))).testzip():
                raise ValueError(f"{place.relative_path} does not match its checksum")

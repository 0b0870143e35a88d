"""Text, JSON, Parquet and Arrow files → documents, in memory that does not grow with the file."""

import json
import logging
import sysconfig
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import IO, Any, TextIO

import ijson
import pyarrow
import pyarrow.parquet
from fsspec.compression import compr

from moe_kernels.recipes import format_1
from moe_kernels.recipes.config.recipe import DataConfig
from moe_kernels.recipes.errors import InputError, explained
from moe_kernels.recipes.io.files import as_text

log = logging.getLogger(__name__)

Document = Iterable[str]  # in pieces, since one text file may be larger than memory

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
LONGEST_RECORD = 2**25  # characters of JSON
_BLOCK = 2**18  # characters that are read at once


def suffix(path: Path) -> str:
    """What a file holds, under any compression."""
    name = Path(path.name.lower())
    return (Path(name.stem) if name.suffix in COMPRESSIONS else name).suffix


def documents(path: Path, raw: IO[bytes], config: DataConfig) -> Iterator[Document]:
    """Each record of the file `raw`, or all of a text file as one. Records without text are left out."""
    file = compr[COMPRESSIONS.get(path.suffix.lower())](raw, mode="rb")
    if suffix(path) not in _READERS:
        yield _text(path, file, config.as_format_1)
        return
    key, records, texts = config.text_key, 0, 0
    with explained(path, Exception):  # each decompressor and parser has errors of its own
        for text in _READERS[suffix(path)](file, key):
            records += 1
            if isinstance(text, str):
                with explained(f"record {records} is not valid text", UnicodeError):
                    text.encode()
                texts += 1
                yield [text]
            elif text is not None:
                raise ValueError(f"record {records} has {text!r:.40} under {key!r}, which is not text")
    if records and not texts:
        raise InputError(f"{path}: no record has text under data.text_key = {key!r}")
    if texts < records:
        log.warning(f"{path}: leaving out {records - texts:,} of {records:,} records without {key!r}")


def builtin_text(name: str) -> Iterable[bytes]:
    """Documents that every Python has."""
    if name == "docs":
        return (topics[topic].encode() for topic in sorted(topics))
    library = Path(sysconfig.get_path("stdlib"))
    files = sorted([*library.glob("*.py"), *library.glob("*/*.py")])
    return (file.read_bytes() for file in files if file.parent.name not in ("test", "site-packages"))


def _text(path: Path, file: IO[bytes], as_format_1: bool) -> Iterator[str]:
    advice = "this is not Unicode text; unpack it if it is an archive, or else save it as UTF-8"
    with explained(path, Exception), explained(advice, UnicodeError):
        text = as_text(file)
        for piece in (
            format_1.without_blank_lines(text) if as_format_1 else iter(partial(text.read, _BLOCK), "")
        ):
            if "\0" in piece:
                raise ValueError("this is not text: it holds a zero byte. Token files end in .npy or .bin")
            yield piece
        text.detach()  # the caller closes the file


def _json(file: IO[bytes], key: str) -> Iterator[object]:
    """JSON Lines, or one array. pyarrow reads no arrays, and refuses a line for a NaN in any other field."""
    text = as_text(file)
    is_array = text.read(4096).lstrip().startswith("[")
    text.seek(0)
    records = _array(text) if is_array else _lines(text)
    yield from (record.get(key) if isinstance(record, dict) else record for record in records)
    text.detach()


def _lines(text: TextIO) -> Iterator[object]:
    for number, line in enumerate(iter(partial(text.readline, LONGEST_RECORD + 1), ""), 1):
        _check_length(len(line))
        with explained(f"line {number} is not one JSON record", ValueError, RecursionError):
            records = [] if line.isspace() else [json.loads(line)]
        yield from records


def _array(text: TextIO) -> Iterator[object]:
    records, pending = ijson.sendable_list(), 0
    parser = ijson.items_coro(records, "item")
    while block := text.read(4 * _BLOCK):
        parser.send(block.encode())
        _check_length(pending := 0 if records else pending + len(block))
        yield from records
        records.clear()
    parser.close()


def _check_length(length: int) -> None:
    if length > LONGEST_RECORD:
        raise ValueError(f"a record is longer than the limit of {LONGEST_RECORD:,} characters")


def _parquet(file: IO[bytes], key: str) -> Iterator[object]:
    table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    return _column(table.schema_arrow, table.iter_batches(64, columns=[key], use_threads=False), key)


def _arrow(file: Any, key: str) -> Iterator[object]:
    """Arrow's file form, or the stream form that Hugging Face's datasets save."""
    if file.peek(6).startswith(b"ARROW1"):
        table = pyarrow.ipc.open_file(file)
        return _column(table.schema, map(table.get_batch, range(table.num_record_batches)), key)
    stream = pyarrow.ipc.open_stream(file)
    return _column(stream.schema, stream, key)


def _column(schema: pyarrow.Schema, batches: Iterable[pyarrow.RecordBatch], key: str) -> Iterator[object]:
    if key not in schema.names:
        raise ValueError(f"data.text_key = {key!r} is not among its columns, {', '.join(schema.names)}")
    return (value.as_py() for batch in batches for value in batch[key])


_READERS = {
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".parquet": _parquet,
    ".arrow": _arrow,
    ".feather": _arrow,
}
SUFFIXES = (".txt", ".text", ".md", ".rst", *_READERS)

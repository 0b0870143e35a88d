"""Data files as one long sequence of tokens that stays on disk. The tokens of text are its UTF-8 bytes."""

import json
import logging
import os
import sysconfig
import tempfile
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, chain
from pathlib import Path
from pydoc_data.topics import topics
from typing import IO, NamedTuple

import numpy as np

from moe_kernels.recipes.config.recipe import DataConfig
from moe_kernels.recipes.errors import InputError
from moe_kernels.recipes.io.files import open_text

log = logging.getLogger(__name__)

BYTE_VALUES = 256
TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")
TOKEN_SUFFIXES = (".npy", ".bin")
_PIECE = 2**16  # characters or tokens that are read at once
_PROBES = 64


class Shard(NamedTuple):
    """`length` tokens in a file, from byte `offset` on."""

    name: str
    file: Path | IO[bytes]
    dtype: np.dtype
    length: int
    offset: int = 0


class Corpus:
    """The shards, end to end. Each read maps only what it needs, so neither memory nor open files pile up."""

    def __init__(self, shards: Sequence[Shard], vocab_size: int, is_text: bool) -> None:
        self.shards, self.vocab_size, self.is_text = shards, vocab_size, is_text
        self.starts = [0, *accumulate(shard.length for shard in shards)]

    def __len__(self) -> int:
        return self.starts[-1]

    def read(self, start: int, count: int) -> np.ndarray:
        """`[count]` int64 tokens, each checked against the vocabulary."""
        index = bisect_right(self.starts, start) - 1
        parts = []
        while count:
            shard, first = self.shards[index], start - self.starts[index]
            size = min(count, shard.length - first)
            part = np.memmap(shard.file, shard.dtype, "r", shard.offset + first * shard.dtype.itemsize, size)
            if part.min() < 0 or part.max() >= self.vocab_size:
                raise InputError(
                    f"{shard.name} holds token {part.min() if part.min() < 0 else part.max()}, but "
                    f"model.vocab_size = {self.vocab_size} allows only 0 to {self.vocab_size - 1}"
                )
            parts.append(np.array(part, dtype=np.int64))
            index, start, count = index + 1, start + size, count - size
        return np.concatenate(parts)

    def fingerprint(self) -> str:
        """The length and a checksum: of all of a small corpus, and of evenly spaced pieces of a large one."""
        checksum = 0
        for start in range(0, len(self), max(len(self) // _PROBES, _PIECE)):
            piece = self.read(start, min(_PIECE, len(self) - start))
            checksum = zlib.crc32(piece.astype("<i8").tobytes(), checksum)
        return f"{len(self)}-{checksum:08x}"


@contextmanager
def open_corpus(config: DataConfig, vocab_size: int) -> Iterator[Corpus]:
    """Token files are read where they lie. Text is first streamed into one temporary UTF-8 file."""
    files = [file for path in config.paths for file in _files(Path(path))]
    token_files = [file for file in files if file.suffix.lower() in TOKEN_SUFFIXES]
    if token_files:
        if other := next((file for file in files if file.suffix.lower() not in TOKEN_SUFFIXES), None):
            raise InputError(f"{token_files[0]} holds tokens but {other} holds text: give one kind only")
        shards = [_token_shard(file, config.token_dtype) for file in files]
        yield Corpus([shard for shard in shards if shard.length], vocab_size, is_text=False)
        return
    if vocab_size < BYTE_VALUES:
        raise InputError(f"text is read as bytes: model.vocab_size must be 256 or more, got {vocab_size}")
    texts = chain.from_iterable(_file_text(file, config.text_key) for file in files)
    with tempfile.TemporaryFile() as spool:
        spool.writelines(texts if files else _builtin_text(config.builtin))
        spool.flush()
        yield Corpus([Shard("the text", spool, np.dtype("uint8"), spool.tell())], vocab_size, is_text=True)


def _files(path: Path) -> list[Path]:
    """A file, or the visible data files under a folder, in an order that no system or letter case changes."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"data: {path} is neither a file nor a folder")
    known = (*TEXT_SUFFIXES, *JSONL_SUFFIXES, *TOKEN_SUFFIXES)
    visible = sorted(_visible(path), key=lambda file: (file.as_posix().lower(), file.as_posix()))
    skipped = [file for file in visible if file.suffix.lower() not in known]
    if len(skipped) == len(visible):
        raise InputError(f"data: {path} holds no file that ends in {', '.join(known)}")
    if skipped:
        log.warning("skipping %d path(s) without a known suffix, such as %s", len(skipped), skipped[0])
    return [file for file in visible if file.suffix.lower() in known]


def _visible(folder: Path) -> Iterator[Path]:
    """The files, links and closed folders under `folder`, but for hidden ones and what runs have written."""
    for path in folder.iterdir():
        if path.name.startswith("."):
            continue
        if path.is_symlink() or path.is_file() or not os.access(path, os.R_OK):  # such as lost+found
            yield path
        elif path.is_dir() and not all((path / name).exists() for name in ("run.json", "metrics.jsonl")):
            yield from _visible(path)


def _token_shard(path: Path, dtype_name: str) -> Shard:
    if path.suffix.lower() == ".bin":
        if not dtype_name:
            raise InputError(f"{path} does not say how wide its tokens are: set data.token_dtype, as uint16")
        dtype = np.dtype(dtype_name).newbyteorder("<")
        length, rest = divmod(path.stat().st_size, dtype.itemsize)
        if rest:
            raise InputError(f"{path} is not a whole number of {dtype_name} tokens: check data.token_dtype")
        return Shard(str(path), path, dtype, length)
    try:
        array = np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise InputError(f"{path} is not a NumPy array of tokens: {error}") from None
    if array.dtype.kind not in "iu":
        raise InputError(f"{path} must hold integer tokens, got {array.dtype}")
    if not array.flags.c_contiguous:
        raise InputError(f"{path} is stored by columns, so the order of its tokens is unclear: flatten it")
    return Shard(str(path), path, array.dtype, array.size, array.offset)


def _builtin_text(name: str) -> Iterable[bytes]:
    if name == "docs":
        return (topics[topic].encode() for topic in sorted(topics))
    library = Path(sysconfig.get_path("stdlib"))
    files = sorted([*library.glob("*.py"), *library.glob("*/*.py")])
    return (file.read_bytes() for file in files if file.parent.name not in ("test", "site-packages"))


def _file_text(path: Path, text_key: str) -> Iterator[bytes]:
    """A file's lines, or its records' texts. Each ends in a newline, and blank lines are left out."""
    with open_text(path) as file:
        if path.suffix.lower() in JSONL_SUFFIXES:
            for number, line in enumerate(file, 1):
                if line.strip():
                    yield _record_text(line, text_key, f"{path}, line {number}")
            return
        line_start = True
        for piece in iter(partial(file.readline, _PIECE), ""):  # one line may be the whole file
            if "\0" in piece:
                raise InputError(f"{path} is not text: it holds a zero byte. Token files end in .npy or .bin")
            if not (line_start and piece.isspace()):
                yield piece.encode()
                line_start = piece.endswith("\n")
        if not line_start:
            yield b"\n"


def _record_text(line: str, key: str, place: str) -> bytes:
    try:
        record = json.loads(line)
        if isinstance(record, dict) and isinstance(record.get(key), str):
            return record[key].removesuffix("\n").encode() + b"\n"
    except ValueError as error:
        cause = getattr(error, "msg", error)  # without the parser's own line number, which is always 1
        raise InputError(f"{place} is not one JSON record of valid text: {cause}") from None
    found = f"the keys {', '.join(record)}" if isinstance(record, dict) else f"a {type(record).__name__}"
    raise InputError(f"{place} has no string under data.text_key = {key!r}; it has {found}")

"""Data files as one long sequence of tokens that stays on disk."""

import logging
import os
import tempfile
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path
from typing import IO

import numpy as np
import xxhash
from filelock import FileLock
from tqdm import tqdm

from moe_kernels.recipes.config.recipe import BYTE_VALUES, DataConfig
from moe_kernels.recipes.data.documents import Document, builtin_text, documents, suffix
from moe_kernels.recipes.data.token_files import TOKEN_SUFFIXES, Shard, flat_shard, token_shard
from moe_kernels.recipes.data.tokenizer import Tokenizer
from moe_kernels.recipes.errors import InputError, explained
from moe_kernels.recipes.io.files import checksum, checksum_of

log = logging.getLogger(__name__)

_BLOCK = 2**18  # tokens that are checked at once
_CACHE_VERSION = 1  # part of every cached file's name: raise it when the same text would give other tokens


class Corpus:
    """The shards, end to end. Every token is read once at the start.

    Attributes:
        fingerprint: the length and a checksum of the tokens, however they are stored.
        is_bytes: the tokens are the UTF-8 bytes of text.
    """

    def __init__(self, shards: Sequence[Shard], vocab_size: int, is_bytes: bool = False) -> None:
        self.shards, self.is_bytes = [shard for shard in shards if shard.length], is_bytes
        self.starts = [0, *accumulate(shard.length for shard in self.shards)]
        total = xxhash.xxh3_128()
        for shard in self.shards:
            for first in range(0, shard.length, _BLOCK):
                part = shard.read(first, min(_BLOCK, shard.length - first))
                if (token := int(part.min())) < 0 or (token := int(part.max())) >= vocab_size:
                    raise InputError(
                        f"{shard.file} holds token {token}, but model.vocab_size = {vocab_size} allows only "
                        f"0 to {vocab_size - 1}"
                    )
                total.update(part.astype("<u4").data)
        self.fingerprint = f"{len(self)}-{total.hexdigest()}"

    def __len__(self) -> int:
        return self.starts[-1]

    def read(self, start: int, count: int) -> np.ndarray:
        """`[count]` int64 tokens."""
        index, parts = bisect_right(self.starts, start) - 1, []
        while count:
            shard, first = self.shards[index], start - self.starts[index]
            size = min(count, shard.length - first)
            parts.append(shard.read(first, size))
            index, start, count = index + 1, start + size, count - size
        return np.concatenate(parts, dtype=np.int64, casting="unsafe")


def open_corpus(
    files: list[Path], config: DataConfig, vocab_size: int, tokenizer: Tokenizer | None, held: ExitStack
) -> Corpus:
    """The tokens of `files`, or without any of the built-in text. They can be read until `held` closes."""
    if token_files := [file for file in files if suffix(file) in TOKEN_SUFFIXES]:
        if other := next((file for file in files if suffix(file) not in TOKEN_SUFFIXES), None):
            raise InputError(f"{token_files[0]} holds tokens but {other} holds text: give one kind only")
        return Corpus([token_shard(file, config) for file in files], vocab_size)
    if tokenizer:
        return Corpus([flat_shard(_tokenised(files, config, tokenizer), tokenizer.dtype)], vocab_size)
    if vocab_size < BYTE_VALUES or (vocab_size > BYTE_VALUES and not config.as_format_1):
        raise InputError(
            f"model.vocab_size = {vocab_size} needs a tokenizer for text: set data.tokenizer, or "
            f"model.vocab_size = {BYTE_VALUES} to train on bytes"
        )
    spool = held.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
    problem = f"cannot write the text's bytes to {tempfile.gettempdir()} (TMPDIR)"
    with explained(problem, OSError), open(spool.fileno(), "wb", closefd=False) as buffered:
        buffered.writelines(_as_bytes(_read(files, config)) if files else builtin_text(config.builtin))
    return Corpus([Shard(spool, np.dtype("uint8"), spool.tell())], vocab_size, is_bytes=True)


def _as_bytes(texts: Iterable[Document]) -> Iterator[bytes]:
    """Each document ends in a newline."""
    for document in texts:
        piece = "\n"
        for piece in document:
            yield piece.encode()
        if not piece.endswith("\n"):
            yield b"\n"


def _tokenised(files: list[Path], config: DataConfig, tokenizer: Tokenizer) -> Path:
    """A file in the cache, named for what went into it and for its own checksum. One process makes it."""
    builtin = [] if files else [text.decode(errors="replace") for text in builtin_text(config.builtin)]
    sources = [(suffix(file), checksum(file)) for file in files]
    rules = _CACHE_VERSION, tokenizer.checksum, config.text_key, config.as_format_1
    name = checksum_of([rules, sources, builtin])
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    cache = Path(config.cache) if config.cache else Path(caches, "moe_kernels")
    with explained(f"cannot write tokens to {cache} (data.cache)", OSError), ExitStack() as held:
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)  # the tokens are as private as the text
        held.enter_context(FileLock(cache / f"{name}.lock"))
        for path in cache.glob(f"{name}-*.bin"):
            if path.name == f"{name}-{checksum(path)}.bin":
                log.info(f"reusing the tokens in {path}")
                return path
            path.unlink()
        partial = cache / f"{name}.partial"
        held.callback(partial.unlink, missing_ok=True)
        with partial.open("wb") as file:
            file.writelines(tokenizer.stream(_read(files, config) if files else ([text] for text in builtin)))
        return partial.replace(cache / f"{name}-{checksum(partial)}.bin")


def _read(files: list[Path], config: DataConfig) -> Iterator[Document]:
    """The files' documents, with a bar that shows how much of the files is read."""
    with explained("data", OSError):
        sizes = [file.stat().st_size for file in files]
        with tqdm(desc="reading", total=sum(sizes), unit="B", unit_scale=True, delay=0.5) as bar:
            for file, done in zip(files, accumulate(sizes, initial=0), strict=False):
                with file.open("rb") as raw:
                    for document in documents(file, raw, config):
                        yield _reporting(document, raw, done, bar)
            bar.update(sum(sizes) - bar.n)


def _reporting(document: Document, raw: IO[bytes], done: int, bar: tqdm) -> Document:
    for piece in document:
        bar.update(max(done + raw.tell() - bar.n, 0))
        yield piece

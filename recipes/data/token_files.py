"""Files that hold tokens already: NumPy's, llm.c's, and those without a header."""

import os
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from moe_kernels.recipes.config.recipe import DataConfig
from moe_kernels.recipes.errors import InputError, explained

TOKEN_SUFFIXES = (".npy", ".bin")
_LLMC_HEADER = 1024  # bytes: 256 int32, which begin with a magic number, a version and the token count
_LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_MAGIC = range(20240101, 20250101)  # each of its kinds of file has a date of that year


class Shard(NamedTuple):
    """`length` tokens in a file, from byte `offset` on.

    Attributes:
        file: a path, or an open temporary file.
        modified: the file's time when it was first read.
    """

    file: Path | IO[bytes]
    dtype: np.dtype
    length: int
    offset: int = 0
    modified: int = 0

    def read(self, first: int, count: int) -> np.ndarray:
        """`[count]` tokens. No file stays open, so there may be any number of shards."""
        start, size = self.offset + first * self.dtype.itemsize, count * self.dtype.itemsize
        if not isinstance(self.file, Path):
            self.file.seek(start)
            return np.frombuffer(self.file.read(size), self.dtype)
        with explained("cannot read the data", OSError), self.file.open("rb") as file:
            file.seek(start)
            data = file.read(size)
            if len(data) < size or os.fstat(file.fileno()).st_mtime_ns != self.modified:
                raise InputError(f"{self.file} has changed during the run")
        return np.frombuffer(data, self.dtype)


def flat_shard(path: Path, dtype: np.dtype, offset: int = 0) -> Shard:
    """All that follows `offset` in a file."""
    status = path.stat()
    length, rest = divmod(status.st_size - offset, dtype.itemsize)
    if rest:
        raise InputError(f"{path} is not a whole number of {dtype.name} tokens: check data.token_dtype")
    return Shard(path, dtype, length, offset, status.st_mtime_ns)


def token_shard(path: Path, config: DataConfig) -> Shard:
    """The tokens of a `.npy` or `.bin` file."""
    if path.suffix.lower() not in TOKEN_SUFFIXES:
        raise InputError(f"{path} must be decompressed first: token files are read where they lie")
    if path.suffix.lower() == ".npy":
        return _numpy_shard(path)
    header = np.fromfile(path, "<i4", 3).tolist()
    if len(header) == 3 and header[0] in _LLMC_MAGIC and 0 < header[1] < 16 and not config.as_format_1:
        return _llmc_shard(path, *header)
    if not config.token_dtype:
        raise InputError(f"{path} does not say how wide its tokens are: set data.token_dtype, as uint16")
    return flat_shard(path, np.dtype(config.token_dtype).newbyteorder("<"))


def _llmc_shard(path: Path, magic: int, version: int, length: int) -> Shard:
    if (magic, version) not in _LLMC_TYPES:
        raise InputError(f"{path} is a file of llm.c's, but not of tokens: it begins with {magic}, {version}")
    dtype = np.dtype(_LLMC_TYPES[magic, version])
    if (size := path.stat().st_size) != _LLMC_HEADER + length * dtype.itemsize:
        raise InputError(f"{path} is damaged: its header counts {length:,} tokens, but it has {size:,} bytes")
    return flat_shard(path, dtype, _LLMC_HEADER)


def _numpy_shard(path: Path) -> Shard:
    with explained(f"{path} is not a NumPy array of tokens", ValueError):
        array = np.lib.format.open_memmap(path, "r")
    if array.dtype.kind not in "iu":
        raise InputError(f"{path} must hold integer tokens, got {array.dtype}")
    if not array.flags.c_contiguous:
        raise InputError(f"{path} is stored by columns, so the order of its tokens is unclear: flatten it")
    return Shard(path, array.dtype, array.size, array.offset, path.stat().st_mtime_ns)

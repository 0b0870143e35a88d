"""Batches as a pure function of a count of sequences, so that neither batch size nor rank count matters."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from moe_kernels.recipes.config.recipe import Recipe
from moe_kernels.recipes.data.corpus import Corpus, open_corpus
from moe_kernels.recipes.data.splits import find_files
from moe_kernels.recipes.data.tokenizer import Tokenizer
from moe_kernels.recipes.errors import InputError


@dataclass(frozen=True)
class Windows:
    """`span` of a corpus, cut into windows. Each is visited once an epoch, in a new order every epoch."""

    corpus: Corpus
    span: range
    seq_len: int
    seed: int

    def __len__(self) -> int:
        return (len(self.span) - 1) // self.seq_len

    def batch(self, position: int, size: int) -> Tensor:
        """`[size, seq_len + 1]` after `position` sequences: the inputs, and one more token as a target."""
        starts = (self._start(place) for place in range(position, position + size))
        return torch.from_numpy(np.stack([self.corpus.read(start, self.seq_len + 1) for start in starts]))

    def once(self, size: int) -> Iterator[Tensor]:
        """Batches in which every token but the first is a target once. The last may be one short sequence."""
        for position in range(0, len(self), size):
            yield self.batch(position, min(size, len(self) - position))
        if len(rest := self.span[len(self) * self.seq_len :]) > 1:
            yield torch.from_numpy(self.corpus.read(rest.start, len(rest)))[None]

    def _start(self, position: int) -> int:
        epoch, position = divmod(position, len(self))
        stride, shift = _order(self.seed, epoch, len(self))
        return self.span.start + (shift + position * stride) % len(self) * self.seq_len


@lru_cache(maxsize=4)
def _order(seed: int, epoch: int, count: int) -> tuple[int, int]:
    """A stride and a shift. A stride coprime to the count permutes the windows without a table."""
    stride, shift = np.random.SeedSequence([seed, epoch]).generate_state(2, "uint64").tolist()
    stride = count // 4 + stride % (count // 2 + 1)  # far enough to part neighbours
    while math.gcd(stride, count) != 1:
        stride += 1
    return stride, shift


@dataclass(frozen=True)
class Data:
    """What a run trains on, and what it never does."""

    training: Windows
    held_out: Windows

    @property
    def marks(self) -> dict[str, str]:
        """What a resumed run must find unchanged, under the names by which a change is reported."""
        return {
            "the data": self.training.corpus.fingerprint,
            "train.seq_len": str(self.training.seq_len),
            "data.held_out": str(len(self.training.span)),
            "the held-out data": self.held_out.corpus.fingerprint,
        }


def open_data(recipe: Recipe, tokenizer: Tokenizer | None, held: ExitStack) -> Data:
    """A recipe's data, which can be read until `held` closes."""
    files, length = find_files(recipe.data), recipe.train.seq_len
    reading = recipe.data, recipe.model.vocab_size
    corpus = other = open_corpus(files.training, *reading, tokenizer, held)
    if files.held_out:
        other = open_corpus(files.held_out, *reading, tokenizer, held)
        if other.is_bytes != corpus.is_bytes:
            raise InputError(
                "one of the training and held-out data is text and one tokens: set data.tokenizer"
            )
        if other.fingerprint == corpus.fingerprint:
            raise InputError(f"the held-out data, {files.held_out[0]}, is the same as the training data")
        spans = range(len(corpus)), range(len(other))
    else:
        cut = max(len(corpus) - max(int(len(corpus) * recipe.data.held_out), length + 1), 0)
        spans = range(cut), range(cut, len(corpus))
    if min(map(len, spans)) <= length:
        raise InputError(
            f"the data is too short: it has {len(spans[0])} tokens to train on and {len(spans[1])} to hold "
            f"out, and train.seq_len = {length} needs {length + 1} of each"
        )
    training = Windows(corpus, spans[0], length, recipe.train.seed)
    return Data(training, Windows(other, spans[1], length, recipe.log.eval_seed))

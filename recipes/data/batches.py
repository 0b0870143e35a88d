"""Batches as a pure function of the step, so that resuming needs no state and no rank count matters."""

import math

import numpy as np
import torch
from torch import Tensor

from moe_kernels.recipes.config.recipe import Recipe
from moe_kernels.recipes.data.corpus import Corpus
from moe_kernels.recipes.errors import InputError


class Batches:
    """Cuts `span` of a corpus into windows, and visits each once an epoch, in a new order every epoch."""

    def __init__(self, corpus: Corpus, span: range, recipe: Recipe) -> None:
        self.corpus, self.first, self.config = corpus, span.start, recipe.train
        self.windows = (len(span) - 1) // self.config.seq_len

    def __getitem__(self, index: int) -> Tensor:
        """`[batch_size, seq_len + 1]`: the inputs, and one more token for the last target."""
        size, length = self.config.batch_size, self.config.seq_len
        windows = map(self._window, range(index * size, (index + 1) * size))
        rows = [self.corpus.read(self.first + window * length, length + 1) for window in windows]
        return torch.from_numpy(np.stack(rows))

    def _window(self, position: int) -> int:
        """Position → window. A stride coprime to the count permutes them without a table that would grow."""
        epoch, position = divmod(position, self.windows)
        stride, shift = np.random.SeedSequence([self.config.seed, epoch]).generate_state(2, "uint64").tolist()
        stride = self.windows // 4 + stride % (self.windows // 2 + 1)  # far enough to part neighbours
        while math.gcd(stride, self.windows) != 1:
            stride += 1
        return (shift + position * stride) % self.windows


def split(corpus: Corpus, recipe: Recipe) -> tuple[Batches, list[Tensor]]:
    """The batches to train on, and a fixed few from the held-out end of the corpus."""
    window = recipe.train.seq_len + 1
    cut = len(corpus) - max(int(len(corpus) * recipe.data.held_out), window)
    if cut < window:
        raise InputError(
            f"the data is too short: it has {len(corpus)} tokens, and train.seq_len = {window - 1} needs "
            f"{window} to train on and {window} more to hold out"
        )
    held_out = Batches(corpus, range(cut, len(corpus)), recipe)
    return Batches(corpus, range(cut), recipe), [held_out[index] for index in range(recipe.log.eval_batches)]

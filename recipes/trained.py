"""A run's newest checkpoint, opened in one process to evaluate it, to generate from it or to export it."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from moe_kernels.recipes.config.recipe import BYTE_VALUES, Recipe
from moe_kernels.recipes.config.request import Request
from moe_kernels.recipes.data.batches import Windows, open_data
from moe_kernels.recipes.data.corpus import open_corpus
from moe_kernels.recipes.data.splits import evaluation_files
from moe_kernels.recipes.data.vocabulary import Vocabulary, tokenizer_of
from moe_kernels.recipes.errors import InputError
from moe_kernels.recipes.io import checkpoint
from moe_kernels.recipes.train.preflight import check_backend
from moe_kernels.recipes.train.ranks import join
from moe_kernels.recipes.train.run import kernels
from moe_kernels.recipes.train.saver import check_fit
from moe_kernels.recipes.train.trainer import Trainer


@dataclass(frozen=True)
class Trained:
    """A model with the weights of `step`."""

    recipe: Recipe
    step: int
    trainer: Trainer
    vocabulary: Vocabulary

    def evaluate(self, paths: list[str]) -> dict[str, float]:
        """The loss over every token of `paths`, or without any of the run's held-out data."""
        recipe, tokenizer = self.recipe, self.vocabulary.tokenizer
        with ExitStack() as held:
            if paths:
                today = recipe.data.model_copy(update={"as_format_1": False})
                size = BYTE_VALUES if self.vocabulary.name == "bytes" else recipe.model.vocab_size
                corpus = open_corpus(evaluation_files(paths), today, size, tokenizer, held)
                windows = Windows(corpus, range(len(corpus)), recipe.train.seq_len, seed=0)
            else:
                windows = open_data(recipe, tokenizer, held).held_out
            if windows.corpus.is_bytes and self.vocabulary.name != "bytes":
                raise InputError(
                    "the run was trained on token files: name their tokenizer with --data.tokenizer"
                )
            if (tokens := len(windows.span) - 1) < 1:
                raise InputError(f"the data is too short: it has {tokens + 1} tokens, and a loss needs 2")
            size = recipe.train.batch_size
            count = -(-len(windows) // size) + bool(tokens % windows.seq_len)
            batches = tqdm(windows.once(size), total=count, unit="batch", delay=2)
            loss = self.trainer.held_out_loss(batches)
        return {"step": self.step, "tokens": tokens, "loss": loss, "perplexity": math.exp(min(loss, 700))}

    def generate(self, prompt: str) -> str:
        """The prompt, and `log.sample_length` more tokens."""
        vocabulary, config = self.vocabulary, self.recipe.log
        tokens = self.trainer.sample(
            vocabulary.encode(prompt), config.sample_length, vocabulary.size, config.temperature
        )
        return vocabulary.decode(tokens if prompt else tokens[1:])


@contextmanager
def open_trained(request: Request, folder: Path, on_cpu: bool = False) -> Iterator[Trained]:
    """The run in `folder`, which is only read."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise InputError("--evaluate, --generate and --export take one process: run them without torchrun")
    recipe, path = request.recipe, checkpoint.newest(folder)
    manifest = checkpoint.read_manifest(path)
    is_bytes = manifest.vocabulary == "bytes" or (manifest.is_format_1 and _names_text(recipe))
    vocabulary = Vocabulary.of(recipe, tokenizer_of(recipe, folder), is_bytes)
    check_fit(
        path,
        manifest.model_copy(update={"vocabulary": "bytes"} if is_bytes else {}),
        request,
        vocabulary.name,
    )
    with join(on_cpu or recipe.train.device == "cpu") as ranks, ExitStack() as held:
        if not on_cpu:
            check_backend(recipe.train, ranks.device)
            held.enter_context(kernels(recipe.train, ranks))
        trainer = Trainer(recipe, ranks)
        trainer.restore(path)
        yield Trained(recipe, manifest.step, trainer, vocabulary)


def _names_text(recipe: Recipe) -> bool:
    """Format 1 did not record whether a run's data was text."""
    files = (file for path in map(Path, recipe.data.paths) for file in (path, *path.rglob("*")))
    suffixes = (".npy", ".bin") if recipe.data.token_dtype else (".npy",)
    return not any(file.suffix.lower() in suffixes for file in files)

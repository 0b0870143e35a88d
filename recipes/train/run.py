"""A run from its request to its sample: check, claim a folder, train, and report."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from moe_kernels import use_backend
from moe_kernels.backends import AUTOMATIC, default_backend
from moe_kernels.recipes.config.recipe import TrainConfig
from moe_kernels.recipes.config.request import Request
from moe_kernels.recipes.data.batches import open_data
from moe_kernels.recipes.data.vocabulary import Vocabulary, tokenizer_of
from moe_kernels.recipes.errors import InputError
from moe_kernels.recipes.io import checkpoint
from moe_kernels.recipes.io.metrics import read_metrics
from moe_kernels.recipes.io.picture import draw
from moe_kernels.recipes.io.run_folder import check_unused, claim_folder
from moe_kernels.recipes.sizes import measure
from moe_kernels.recipes.train.hardware import peak_flops
from moe_kernels.recipes.train.loop import Loop
from moe_kernels.recipes.train.preflight import check_room, check_run
from moe_kernels.recipes.train.ranks import Ranks, join
from moe_kernels.recipes.train.saver import Saver, check_vocabulary
from moe_kernels.recipes.train.trainer import Trainer, matmul_dtype

log = logging.getLogger(__name__)

_PROMPT_LENGTH = 16


def run(request: Request, out: Path | None, *, resume: bool, new_data: bool, stop_after: int | None) -> int:
    """Train in the folder `out`, or in a new one. Returns the number of the signal that stopped it, or 0."""
    recipe, config = request.recipe, request.recipe.train
    sizes = measure(recipe)
    with ExitStack() as held:
        ranks = held.enter_context(join(on_cpu=config.device == "cpu"))
        check_run(recipe, sizes, ranks)
        ranks.on_first(lambda: check_room(out or Path("runs"), sizes, ranks))
        backend = held.enter_context(kernels(config, ranks))
        saver, vocabulary = _open(request, out, resume, new_data, ranks, held)
        folder, trainer, tokens = saver.folder, saver.trainer, len(saver.data.training.span)

        peak = recipe.log.peak_tflops * 1e12 or peak_flops(ranks.device, trainer.dtype)
        loop = Loop(saver, flop_use=sizes.flops / (peak * ranks.size))
        log.info(f"{sizes.total:,} parameters, {sizes.active:,} active; {tokens:,} tokens to train on")
        log.info(
            f"{ranks.size} x {ranks.device.type} in {trainer.dtype}, at most {peak / 1e12:.3g} TFLOP/s each"
        )
        log.info(f"training from step {loop.step + 1} on the {backend} back end, into {folder}")
        caught = loop.run(min(config.steps, loop.step + (stop_after or config.steps)))
        if not caught:
            ranks.on_first(lambda: draw(folder))
        if loop.step < config.steps:
            log.info(f"saved step {loop.step} of {config.steps}; go on with --resume --out {folder}")
        elif not caught:
            ranks.on_first(lambda: _print_losses(folder))
            if length := recipe.log.sample_length:
                prompt = saver.trial[0, :_PROMPT_LENGTH].tolist()
                sample = trainer.sample(prompt, length, vocabulary.size, recipe.log.temperature)
                log.info("sample:\n%s", vocabulary.decode(sample))
    return caught


def _open(
    request: Request, out: Path | None, resume: bool, new_data: bool, ranks: Ranks, held: ExitStack
) -> tuple[Saver, Vocabulary]:
    """The data and the model are ready before the folder is touched."""
    recipe = request.recipe
    if out and not resume:
        ranks.on_first(lambda: check_unused(out))
    tokenizer = tokenizer_of(recipe, out)
    data = open_data(recipe, tokenizer, held)
    vocabulary = Vocabulary.of(recipe, tokenizer, data.training.corpus.is_bytes)
    trainer = Trainer(recipe, ranks)
    if recipe.train.init_from and not (out and checkpoint.saved_steps(out)):
        path = checkpoint.newest(Path(recipe.train.init_from))
        check_vocabulary(path, checkpoint.read_manifest(path), vocabulary.name)
        trainer.restore(path)

    def claim() -> Path:
        folder = claim_folder(out, request.name, held)
        if not resume:
            check_unused(folder)  # again, now that no other run can begin there
            if tokenizer:
                tokenizer.save(folder / "tokenizer")
            request.save(folder)
        return folder

    folder = ranks.on_first(claim)
    if not ranks.all_agree((folder / "run.json").is_file()):  # or each disk would get a part of a checkpoint
        raise InputError(f"not every rank sees {folder}: choose an --out on a file system that they share")
    saver = Saver(request, folder, trainer, data, vocabulary.name)
    if checkpoint.saved_steps(folder):
        saver.restore(new_data)
    return saver, vocabulary


@contextmanager
def kernels(config: TrainConfig, ranks: Ranks) -> Iterator[str]:
    """Put the recipe's back end and determinism in force. Gives the back end's name."""
    with ExitStack() as held:
        if config.deterministic:
            held.enter_context(_same_bits())
        if config.backend == AUTOMATIC:
            yield default_backend(ranks.device, matmul_dtype(config, ranks.device))[0]
        else:
            with use_backend(config.backend):
                yield config.backend


@contextmanager
def _same_bits() -> Iterator[None]:
    """Attention's backward uses atomics unless told not to. Filling fresh memory would only cost time."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)
        torch.utils.deterministic.fill_uninitialized_memory = True  # type: ignore[attr-defined]


def _print_losses(folder: Path) -> None:
    first = last = None
    for last in read_metrics(folder):
        first = first or last
    if first and last:
        held_out = f", held out {last['held_out_loss']:.3f}" if "held_out_loss" in last else ""
        log.info(f"loss {first['loss']:.3f} -> {last['loss']:.3f}{held_out}; see {folder / 'training.png'}")

"""A run from its request to its sample: check, claim a folder, train, and report."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from moe_kernels import use_backend
from moe_kernels.backends import AUTOMATIC, default_backend
from moe_kernels.recipes.data.batches import split
from moe_kernels.recipes.data.corpus import BYTE_VALUES, open_corpus
from moe_kernels.recipes.errors import InputError
from moe_kernels.recipes.io.checkpoint import saved_steps
from moe_kernels.recipes.io.metrics import read_metrics
from moe_kernels.recipes.io.picture import draw
from moe_kernels.recipes.io.run_folder import Request, claim_folder
from moe_kernels.recipes.sizes import measure
from moe_kernels.recipes.train.hardware import peak_flops
from moe_kernels.recipes.train.loop import Loop
from moe_kernels.recipes.train.preflight import check_run
from moe_kernels.recipes.train.ranks import join
from moe_kernels.recipes.train.trainer import Trainer

log = logging.getLogger(__name__)

_PROMPT_LENGTH = 16


def run(request: Request, out: Path | None, *, resume: bool, stop_after: int | None) -> int:
    """Train in the folder `out`, or in a new one. Returns the number of the signal that stopped it, or 0."""
    config = request.recipe.train
    with ExitStack() as held:
        loop = _prepare(request, out, resume, held)
        ranks = loop.trainer.ranks
        backend = config.backend
        if backend == AUTOMATIC:
            backend = default_backend(ranks.device, loop.trainer.dtype)[0]
        else:
            held.enter_context(use_backend(backend))
        if config.deterministic:
            held.enter_context(_same_bits())
        log.info(f"training from step {loop.step + 1} on the {backend} back end, into {loop.folder}")
        caught = loop.run(min(config.steps, loop.step + (stop_after or config.steps)))
        if not caught:
            ranks.on_first(lambda: draw(loop.folder))
        if loop.step < config.steps:
            log.info(f"saved step {loop.step} of {config.steps}; go on with --resume --out {loop.folder}")
        elif not caught:
            ranks.on_first(lambda: _print_losses(loop.folder))
            _print_sample(loop)
    return caught


def _prepare(request: Request, out: Path | None, resume: bool, held: ExitStack) -> Loop:
    """The recipe and the data are checked before the folder is touched."""
    recipe = request.recipe
    sizes = measure(recipe)
    ranks = held.enter_context(join(on_cpu=recipe.train.device == "cpu"))
    check_run(recipe, sizes, ranks)
    corpus = held.enter_context(open_corpus(recipe.data, recipe.model.vocab_size))
    batches, held_out = split(corpus, recipe)
    if request.data not in ("", fingerprint := corpus.fingerprint()):
        raise InputError(f"the data has changed since the run in {out} began: restore it, or pass --new-data")
    if resume and out and (done := max(saved_steps(out), default=0)) > recipe.train.steps:
        raise InputError(f"train.steps must be at least the {done} that are done, got {recipe.train.steps}")
    folder = ranks.on_first(lambda: claim_folder(out, replace(request, data=fingerprint), resume, held))
    if not ranks.all_agree((folder / "run.json").is_file()):  # or each disk would get a part of a checkpoint
        raise InputError(f"not every rank sees {folder}: choose an --out on a file system that they share")

    trainer = Trainer(recipe, ranks)
    peak = recipe.log.peak_tflops * 1e12 or peak_flops(ranks.device, trainer.dtype)
    log.info(f"{sizes.total:,} parameters, {sizes.active:,} active; {len(corpus):,} tokens of data")
    log.info(f"{ranks.size} x {ranks.device.type} in {trainer.dtype}, at most {peak / 1e12:.3g} TFLOP/s each")
    loop = Loop(recipe, folder, trainer, batches, held_out, flop_use=sizes.flops / (peak * ranks.size))
    if steps := saved_steps(folder):
        loop.restore(steps[-1])
    return loop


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


def _print_sample(loop: Loop) -> None:
    corpus = loop.batches.corpus
    if length := loop.recipe.log.sample_length:
        prompt = loop.held_out[0][0, :_PROMPT_LENGTH].tolist()
        tokens = loop.trainer.sample(prompt, length, BYTE_VALUES if corpus.is_text else corpus.vocab_size)
        text = bytes(tokens).decode(errors="replace") if corpus.is_text else " ".join(map(str, tokens))
        log.info("sample:\n%s", "".join(c if c.isprintable() or c in "\n\t" else "?" for c in text))

"""When a checkpoint may be resumed, when it may be written, and which one is the last good one."""

import logging
import math
from dataclasses import dataclass, field
from pathlib import Path

from moe_kernels.recipes import format_1
from moe_kernels.recipes.config.request import Request, fixed_settings
from moe_kernels.recipes.data.batches import Data
from moe_kernels.recipes.errors import DivergedError, InputError
from moe_kernels.recipes.io import checkpoint
from moe_kernels.recipes.io.checkpoint import Manifest
from moe_kernels.recipes.train.trainer import Trainer

log = logging.getLogger(__name__)

_GOOD = 1.05  # a checkpoint is good if its held-out loss is at most this many times the lowest so far


@dataclass
class Saver:
    """The checkpoints of the run in `folder`.

    Attributes:
        vocabulary: as in `Manifest`.
        last: the newest checkpoint's manifest; step 0 if there is none.
    """

    request: Request
    folder: Path
    trainer: Trainer
    data: Data
    vocabulary: str
    last: Manifest = field(default_factory=lambda: Manifest(step=0, lowest_loss=math.inf))

    def __post_init__(self) -> None:
        # Read once, so that a save needs no data file.
        self.trial = self.data.held_out.batch(0, self.trainer.config.batch_size)

    def restore(self, new_data: bool) -> None:
        """Go on from the newest checkpoint. With `new_data`, other data is taken from its beginning."""
        recipe, path = self.request.recipe, checkpoint.newest(self.folder)
        manifest, marks = checkpoint.read_manifest(path), self.data.marks
        if manifest.is_format_1:
            manifest, marks = self._completed(manifest)
        check_fit(path, manifest, self.request, self.vocabulary)
        if manifest.step > recipe.train.steps:
            raise InputError(
                f"train.steps must be at least the {manifest.step} that are done, got {recipe.train.steps}"
            )
        changed = [name for name, mark in manifest.data.items() if marks[name] != mark]
        if changed and not new_data:
            raise InputError(
                f"{changed[0]} has changed since {path} was saved: restore it, or pass --new-data"
            )
        self.trainer.restore(path, manifest.step)
        loss = self._trial_loss(manifest.step)
        starts_anew = bool(set(changed) - {"the held-out data"})
        outdated = changed and manifest.good_step == manifest.step  # the lowest loss is of other data
        lowest = loss if outdated else min(loss, manifest.lowest_loss)
        self.last = manifest.model_copy(
            update={"position": 0 if starts_anew else manifest.position, "lowest_loss": lowest}
        )

    def save(self, step: int, position: int) -> None:
        """The last update has yet to meet a loss, so it is tried out before it may displace a checkpoint."""
        recipe, last = self.request.recipe, self.last
        if not self.trainer.is_finite():
            raise self.diverged(f"a weight or moment is not finite after step {step}")
        loss = self._trial_loss(step)
        manifest = Manifest(
            step=step,
            position=position,
            data=self.data.marks,
            settings=fixed_settings(recipe),
            vocabulary=self.vocabulary,
            good_step=step if loss <= _GOOD * last.lowest_loss else last.good_step,
            lowest_loss=min(loss, last.lowest_loss),
        )
        ranks = self.trainer.ranks
        checkpoint.save(self.folder, manifest, self.trainer.tensors(), ranks, recipe.train.keep_checkpoints)
        self.last = manifest
        # Only now, so that a resume that fails leaves run.json as it was.
        ranks.on_first(lambda: self.request.save(self.folder))
        if manifest.good_step != step:
            log.warning(
                f"the held-out loss has risen from {last.lowest_loss:.3f} to {loss:.3f}, so the checkpoint "
                f"of step {last.good_step} stays; to resume from it, move the later ones away"
            )

    def diverged(self, finding: str) -> DivergedError:
        """The error that ends a run, which says what is left of it."""
        kept = f"the checkpoint of step {self.last.step} is intact" if self.last.step else "nothing was saved"
        return DivergedError(f"{finding}; {kept}. A lower train.learning_rate may help")

    def _trial_loss(self, step: int) -> float:
        if not math.isfinite(loss := self.trainer.held_out_loss([self.trial])):
            raise self.diverged(f"the held-out loss is not finite after step {step}")
        return loss

    def _completed(self, manifest: Manifest) -> tuple[Manifest, dict[str, str]]:
        """A manifest of format 1 with what `run.json` knew, and today's data in that format's marks."""
        recipe, stored = self.request.recipe, self.request.format_1
        marks = {
            "the data": format_1.fingerprint(self.data.training.corpus),
            "train.seq_len": str(recipe.train.seq_len),
            "data.held_out": str(recipe.data.held_out),
        }
        known = {
            "position": manifest.step * stored.get("train.batch_size", recipe.train.batch_size),
            "data": {name: str(stored[name]) for name in marks if name in stored},
            "good_step": manifest.step,
            "lowest_loss": math.inf,
        }
        return manifest.model_copy(update=known), marks


def check_fit(path: Path, manifest: Manifest, request: Request, vocabulary: str) -> None:
    """The checkpoint at `path` is of the model that `request` describes, and knows the same tokens."""
    wanted = fixed_settings(request.recipe)
    for key, value in manifest.settings.items():
        if wanted.get(key) != value:
            raise InputError(f"{path} was trained with {key} = {value}, but run.json says {wanted.get(key)}")
    check_vocabulary(path, manifest, vocabulary)


def check_vocabulary(path: Path, manifest: Manifest, vocabulary: str) -> None:
    """The checkpoint at `path` knows the same tokens. Bare numbers may be any tokenizer's."""
    if len({manifest.vocabulary, vocabulary} - {"", "numbers"}) > 1:
        raise InputError(f"{path} was trained with another data.tokenizer")

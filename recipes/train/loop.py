"""The course of a run: steps, with their records and checkpoints, until the end or a request to stop."""

import math
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor
from tqdm import tqdm

from moe_kernels.recipes.config.recipe import Recipe
from moe_kernels.recipes.data.batches import Batches
from moe_kernels.recipes.errors import DivergedError, InputError
from moe_kernels.recipes.io import checkpoint
from moe_kernels.recipes.io.metrics import MetricsLog, Record
from moe_kernels.recipes.train.signals import caught_signals, signal_on_any_rank
from moe_kernels.recipes.train.trainer import Trainer


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


@dataclass
class Loop:
    """A run in `folder`.

    Args:
        flop_use: the model FLOP use for each token a second.
        step: the steps done.
        saved: the step of the newest checkpoint, or 0.
        metrics: the log, on the first rank.
    """

    recipe: Recipe
    folder: Path
    trainer: Trainer
    batches: Batches
    held_out: list[Tensor]
    flop_use: float
    step: int = 0
    saved: int = 0
    metrics: MetricsLog | None = None

    def restore(self, step: int) -> None:
        """Go on from the checkpoint of `step`."""
        checkpoint.load(self.folder, step, self.trainer.model, self.trainer.optimizer)
        self.step = self.saved = step

    def run(self, last: int) -> int:
        """Train until step `last` is saved. Returns the number of the signal that cut this short, or 0."""
        config, first_rank = self.recipe.train, self.trainer.ranks.rank == 0
        with ExitStack() as held:
            caught = held.enter_context(caught_signals())
            if first_rank:
                self.metrics = MetricsLog(self.folder, self.step, self.recipe.log.tensorboard)
                held.enter_context(closing(self.metrics))
            bar = tqdm(
                initial=self.step, total=config.steps, unit="step", mininterval=1, disable=not first_rank
            )
            held.enter_context(bar)
            stop = 0
            while self.step < last and not stop:
                record = self._train(last)
                stop = signal_on_any_rank(caught, self.trainer.ranks)
                if stop or self.step == last or _due(self.step, config.checkpoint_every):
                    self._save()
                # Only after the save: Ctrl-C also ends a `| tee`, and writing to it then raises.
                bar.set_postfix(loss=f"{record['loss']:.3f}", refresh=False)
                bar.update()
        return stop

    def _train(self, last: int) -> Record:
        start = time.perf_counter()
        try:
            batch = self.batches[self.step]
        except InputError:  # every rank reads the whole batch, so all come here together
            self._save()
            raise
        record = self.trainer.step(self.step + 1, batch)
        for name in ("loss", "aux_loss", "grad_norm"):
            if not math.isfinite(record[name]):
                raise self._diverged(f"{name} is not finite at step {self.step + 1}")
        self.step += 1
        record["tokens_per_second"] = batch[:, 1:].numel() / (time.perf_counter() - start)
        record["mfu"] = record["tokens_per_second"] * self.flop_use
        if _due(self.step, self.recipe.log.eval_every) or self.step == self.recipe.train.steps:
            record["held_out_loss"] = self._held_out_loss(self.held_out)
        elif self.step not in (1, last):
            del record["expert_load"]  # layers × experts numbers at every step would swamp the log
        if self.metrics:
            self.metrics.write(record)
        return record

    def _held_out_loss(self, batches: list[Tensor]) -> float:
        if not math.isfinite(loss := self.trainer.held_out_loss(batches)):
            raise self._diverged(f"the held-out loss is not finite after step {self.step}")
        return loss

    def _save(self) -> None:
        """The last update has yet to meet a loss, so it is tried out before it may displace a checkpoint."""
        trainer, keep = self.trainer, self.recipe.train.keep_checkpoints
        if self.step == self.saved:
            return
        if not trainer.is_finite():
            raise self._diverged(f"a weight or moment is not finite after step {self.step}")
        self._held_out_loss(self.held_out[:1])
        if self.metrics:
            self.metrics.sync()
        checkpoint.save(self.folder, self.step, trainer.model, trainer.optimizer, trainer.ranks, keep)
        self.saved = self.step

    def _diverged(self, finding: str) -> DivergedError:
        kept = f"the checkpoint of step {self.saved} is intact" if self.saved else "nothing was saved"
        return DivergedError(f"{finding}; {kept}. A lower train.learning_rate may help")

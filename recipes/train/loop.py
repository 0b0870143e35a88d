"""The course of a run: steps, with their records and checkpoints, until the end or a request to stop."""

import math
import time
from contextlib import ExitStack, closing, suppress
from functools import partial

from torch import Tensor
from tqdm import tqdm

from moe_kernels.recipes.errors import InputError
from moe_kernels.recipes.io.metrics import MetricsLog, Record
from moe_kernels.recipes.train.optimizer import learning_rate
from moe_kernels.recipes.train.saver import Saver
from moe_kernels.recipes.train.signals import caught_signals, signal_on_any_rank

_STRETCH = 0.5  # seconds of steps that the host may queue before it waits for their figures


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


class Loop:
    """Trains on from the newest checkpoint of `saver`.

    Args:
        flop_use: the model FLOP use for each token a second.

    Attributes:
        step: the steps done.
        position: the sequences of the data that have been trained on.
    """

    def __init__(self, saver: Saver, flop_use: float) -> None:
        self.saver, self.flop_use = saver, flop_use
        self.recipe, self.trainer, self.data = saver.request.recipe, saver.trainer, saver.data
        self.step, self.position = saver.last.step, saver.last.position

    def run(self, last: int) -> int:
        """Train until step `last` is saved. Returns the number of the signal that cut this short, or 0."""
        config, ranks = self.recipe.train, self.trainer.ranks
        with ExitStack() as held:
            caught = held.enter_context(caught_signals())
            metrics = None
            if ranks.rank == 0:
                metrics = MetricsLog(self.saver.folder, self.step, self.recipe.log.tensorboard)
                held.enter_context(closing(metrics))
            bar = tqdm(initial=self.step, total=config.steps, unit="step", mininterval=1, disable=not metrics)
            held.enter_context(bar)
            stop = 0
            while self.step < last and not stop:
                try:
                    records = self._train(last, caught)
                    ranks.on_first(partial(metrics.write, records) if metrics else lambda: None)
                except InputError:  # the data has changed or the log is full; all ranks come here together
                    self._save(metrics)
                    raise
                stop = signal_on_any_rank(caught, ranks)
                if stop or self.step == last or _due(self.step, config.checkpoint_every):
                    self._save(metrics)
                bar.set_postfix(loss=f"{records[-1]['loss']:.3f}", refresh=False)
                try:
                    bar.update(len(records))
                except OSError:  # the terminal or the pipe's reader has gone, which is no reason to stop
                    bar.disable = True
        return stop

    def _train(self, last: int, caught: dict[int, float]) -> list[Record]:
        """A stretch of steps. Waiting for each step's figures would leave the device idle between them."""
        config, start = self.recipe.train, time.perf_counter()
        queued: dict[int, dict[str, Tensor]] = {}
        while True:
            try:
                batch = self.data.training.batch(self.position, config.batch_size)
            except InputError:
                if not queued:
                    raise
                break  # the next stretch meets the error, once these steps are in the log
            figures = self.trainer.step(self.step + 1, batch)
            self.step, self.position = self.step + 1, self.position + len(batch)
            queued[self.step] = figures
            evaluates = _due(self.step, self.recipe.log.eval_every) or self.step == config.steps
            pauses = evaluates or self.step in (1, last) or _due(self.step, config.checkpoint_every)
            # Ranks must pause at the same step, which their clocks would not agree on.
            if pauses or caught or self.trainer.ranks.size > 1 or time.perf_counter() > start + _STRETCH:
                break
        records = [self._record(step, figures) for step, figures in queued.items()]
        speed = len(records) * config.batch_size * config.seq_len / (time.perf_counter() - start)
        for record in records:
            record |= {"tokens_per_second": speed, "mfu": speed * self.flop_use}
        if "expert_load" in figures and (evaluates or self.step in (1, last)):
            records[-1]["expert_load"] = figures["expert_load"].tolist()  # too long for every step
        if evaluates:
            records[-1]["held_out_loss"] = self._held_out_loss()
        return records

    def _record(self, step: int, figures: dict[str, Tensor]) -> Record:
        record: Record = {name: tensor.tolist() for name, tensor in figures.items() if name != "expert_load"}
        for name in ("loss", "aux_loss", "grad_norm"):
            if not math.isfinite(record[name]):
                raise self.saver.diverged(f"{name} is not finite at step {step}")
        if "max_load" in record:
            record["max_load"] = [round(load, 3) for load in record["max_load"]]
        return {"step": step, **record, "learning_rate": learning_rate(self.recipe.train, step)}

    def _held_out_loss(self) -> float:
        size = self.recipe.train.batch_size
        batches = (self.data.held_out.batch(n * size, size) for n in range(self.recipe.log.eval_batches))
        if not math.isfinite(loss := self.trainer.held_out_loss(batches)):
            raise self.saver.diverged(f"the held-out loss is not finite after step {self.step}")
        return loss

    def _save(self, metrics: MetricsLog | None) -> None:
        if self.step > self.saver.last.step:
            if metrics:
                with suppress(OSError):  # the checkpoint matters more than the log
                    metrics.sync()
            self.saver.save(self.step, self.position)

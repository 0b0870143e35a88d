"""The arithmetic of a run: a training step, the held-out loss and a sample. Every rank makes every call."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moe_kernels import fp8_weight_cache
from moe_kernels.modules import aux_loss, routing_statistics, update_balance
from moe_kernels.modules.parallel import clip_grad_norm_
from moe_kernels.recipes.config.recipe import Recipe, TrainConfig
from moe_kernels.recipes.io import checkpoint
from moe_kernels.recipes.train.optimizer import allocate_moments, build_optimizers, learning_rate, moments
from moe_kernels.recipes.train.placement import build_model
from moe_kernels.recipes.train.ranks import Ranks
from moe_kernels.recipes.train.replay import Figures, Replayed, suits_graph

log = logging.getLogger(__name__)


def matmul_dtype(config: TrainConfig, device: torch.device) -> torch.dtype:
    """The type that autocast computes in. The weights themselves stay float32."""
    wide = config.dtype == "float32" or (config.dtype == "auto" and device.type == "cpu")
    return torch.float32 if wide else torch.bfloat16


class Trainer:
    """A model and its optimizers."""

    def __init__(self, recipe: Recipe, ranks: Ranks) -> None:
        self.config, self.ranks, self.dtype = recipe.train, ranks, matmul_dtype(recipe.train, ranks.device)
        self.model = build_model(recipe, ranks)
        self.optimizers = build_optimizers(self.model, recipe.train)
        self.replayed = Replayed(ranks.device) if suits_graph(recipe.train, ranks, self.dtype) else None

    def step(self, step: int, batch: Tensor) -> Figures:
        """Learn from the batch of all ranks. The figures stay on the device, which need not have finished."""
        config, ranks = self.config, self.ranks
        torch.manual_seed(int(np.random.SeedSequence([config.seed, step, ranks.rank]).generate_state(1)[0]))
        figures = self.replayed(self._gradients, batch) if self.replayed else self._gradients(batch)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(config, step)
            optimizer.step()
            if not (self.replayed and self.replayed.graph):  # a graph writes into the same gradients again
                optimizer.zero_grad()
        return figures

    def held_out_loss(self, batches: Iterable[Tensor]) -> float:
        """The mean loss a token, without the router's losses."""
        total, tokens = 0.0, 0
        with self._evaluating():
            for batch in batches:
                for part in batch.tensor_split(min(self.config.accumulation, len(batch))):
                    count, loss = part[:, 1:].numel(), self.ranks.sum(self._loss_beside_graph(part)).item()
                    total, tokens = total + count * loss, tokens + count
        return total / (self.ranks.size * tokens)

    def sample(self, prompt: list[int], length: int, vocab_size: int, temperature: float) -> list[int]:
        """The prompt and `length` more tokens, drawn from the first `vocab_size`."""
        tokens, generator = list(prompt), torch.Generator().manual_seed(self.config.seed)
        with self._evaluating():
            for _ in range(length):
                window = torch.tensor([tokens[-self.config.seq_len :]], device=self.ranks.device)
                logits = self._logits(window)[0, -1, :vocab_size].float().cpu()
                chances = ((logits - logits.max()) / max(temperature, 1e-20)).softmax(0)
                tokens.append(int(torch.multinomial(chances, 1, generator=generator)))
        return tokens

    def tensors(self) -> checkpoint.Tensors:
        """What a checkpoint holds."""
        return {"model": self.model.state_dict(), **moments(self.model, self.optimizers)}

    def restore(self, path: Path, step: int = 0) -> None:
        """Take the weights of a checkpoint, and with its `step` the optimizers' state too."""
        if step:
            allocate_moments(self.optimizers, step)
        checkpoint.load(path, tensors := self.tensors(), self.ranks)
        self.model.load_state_dict(tensors["model"])

    def is_finite(self) -> bool:
        """Whether every weight and moment is."""
        tensors = (tensor for group in self.tensors().values() for tensor in group.values())
        local = (t.to_local() if hasattr(t, "to_local") else t for t in tensors)
        return self.ranks.all_agree(bool(torch.stack([t.isfinite().all() for t in local]).all()))

    def _gradients(self, batch: Tensor) -> Figures:
        """All of a step but the optimizers' part."""
        config, ranks = self.config, self.ranks
        totals = torch.zeros(2, device=ranks.device)
        with fp8_weight_cache() if config.accumulation > 1 else nullcontext():
            for part in batch.tensor_split(config.accumulation):
                loss = self._loss(part)
                aux = torch.zeros_like(loss) + aux_loss(self.model)  # a dense model's is on the CPU
                losses = torch.stack([loss, aux]) * (len(part) / len(batch))
                losses.sum().backward()
                totals += losses.detach()
        norm = clip_grad_norm_(self.model.parameters(), config.max_grad_norm or math.inf)
        update_balance(self.model)
        loss, aux = ranks.sum(totals) / ranks.size
        return {"loss": loss, "aux_loss": aux, "grad_norm": norm, **self._load()}

    def _logits(self, tokens: Tensor) -> Tensor:
        with torch.autocast(self.ranks.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            return self.model(tokens)

    def _loss(self, part: Tensor) -> Tensor:
        """This rank's term. The ranks' mean, which FSDP takes, is the loss of `part` however it divides."""
        tokens = part.tensor_split(self.ranks.size)[self.ranks.rank].to(self.ranks.device, non_blocking=True)
        loss = F.cross_entropy(self._logits(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())
        return loss * (len(tokens) * self.ranks.size / len(part))

    def _loss_beside_graph(self, part: Tensor) -> Tensor:
        """A CUDA graph keeps its memory between steps. If an evaluation needs that, the graph goes."""
        if self.replayed:
            with suppress(torch.OutOfMemoryError):
                return self._loss(part)
            log.info("no memory for an evaluation beside the CUDA graph: going on without the graph")
            self.replayed = None
            self.model.zero_grad()
        return self._loss(part)

    def _load(self) -> Figures:
        if not (layers := routing_statistics(self.model, self.ranks.group).values()):
            return {}
        return {
            "dropped": torch.stack([layer.dropped for layer in layers]).mean(),
            "max_load": torch.stack([layer.imbalance for layer in layers]),
            "expert_load": torch.stack([layer.load for layer in layers]),
        }

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """No gradients, noise or counts; and no compiling, which these few odd shapes would not repay."""
        self.model.eval()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
        self.model.train()

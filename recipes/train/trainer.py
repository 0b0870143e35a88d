"""The arithmetic of a run: a training step, the held-out loss and a sample. Every rank makes every call."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moe_kernels.modules import aux_loss, routing_statistics, update_balance
from moe_kernels.modules.parallel import clip_grad_norm_
from moe_kernels.recipes.config.recipe import Recipe, TrainConfig
from moe_kernels.recipes.io.metrics import Record
from moe_kernels.recipes.train.optimizer import build_optimizer, learning_rate
from moe_kernels.recipes.train.placement import build_model
from moe_kernels.recipes.train.ranks import Ranks

_TEMPERATURE = 0.7


def matmul_dtype(config: TrainConfig, device: torch.device) -> torch.dtype:
    """The type that autocast computes in. The weights themselves stay float32."""
    wide = config.dtype == "float32" or (config.dtype == "auto" and device.type == "cpu")
    return torch.float32 if wide else torch.bfloat16


class Trainer:
    """A model and its optimizer."""

    def __init__(self, recipe: Recipe, ranks: Ranks) -> None:
        self.config, self.ranks, self.dtype = recipe.train, ranks, matmul_dtype(recipe.train, ranks.device)
        self.model = build_model(recipe, ranks)
        self.optimizer = build_optimizer(self.model, recipe.train)

    def step(self, step: int, batch: Tensor) -> Record:
        """Learn from the batch of all ranks."""
        config, ranks = self.config, self.ranks
        torch.manual_seed(int(np.random.SeedSequence([config.seed, step, ranks.rank]).generate_state(1)[0]))
        totals = torch.zeros(2, device=ranks.device)
        for part in batch.tensor_split(config.accumulation):
            loss = self._loss(part)
            losses = torch.stack([loss, aux_loss(self.model).to(loss)]) * (len(part) / len(batch))
            losses.sum().backward()
            totals += losses.detach()
        norm = clip_grad_norm_(self.model.parameters(), config.max_grad_norm or math.inf)
        rate = learning_rate(config, step)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        update_balance(self.model)
        means = dict(zip(("loss", "aux_loss"), (ranks.sum(totals) / ranks.size).tolist(), strict=True))
        return {"step": step, **means, "grad_norm": norm.item(), "learning_rate": rate, **self._load()}

    def held_out_loss(self, batches: list[Tensor]) -> float:
        """The mean loss a token, without the router's losses."""
        parts = [part for batch in batches for part in batch.tensor_split(self.config.accumulation)]
        with self._evaluating():
            total = torch.stack([self._loss(part) * len(part) for part in parts]).sum()
        return self.ranks.sum(total).item() / (self.ranks.size * sum(map(len, parts)))

    def is_finite(self) -> bool:
        """Whether every weight and moment is."""
        tensors = [*self.model.parameters(), *(t for s in self.optimizer.state.values() for t in s.values())]
        local = (t.to_local() if hasattr(t, "to_local") else t for t in tensors)
        return self.ranks.all_agree(bool(torch.stack([t.isfinite().all() for t in local]).all()))

    def sample(self, prompt: list[int], length: int, vocab_size: int) -> list[int]:
        """The prompt and `length` more tokens, drawn from the first `vocab_size`."""
        tokens, generator = list(prompt), torch.Generator().manual_seed(self.config.seed)
        with self._evaluating():
            for _ in range(length):
                window = torch.tensor([tokens[-self.config.seq_len :]], device=self.ranks.device)
                logits = self._logits(window)[0, -1, :vocab_size].float().cpu()
                chances = (logits / _TEMPERATURE).softmax(0)
                tokens.append(int(torch.multinomial(chances, 1, generator=generator)))
        return tokens

    def _logits(self, tokens: Tensor) -> Tensor:
        with torch.autocast(self.ranks.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            return self.model(tokens)

    def _loss(self, part: Tensor) -> Tensor:
        """This rank's term. The ranks' mean, which FSDP takes, is the loss of `part` however it divides."""
        tokens = part.tensor_split(self.ranks.size)[self.ranks.rank].to(self.ranks.device)
        loss = F.cross_entropy(self._logits(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())
        return loss * (len(tokens) * self.ranks.size / len(part))

    def _load(self) -> Record:
        layers = routing_statistics(self.model, self.ranks.group).values()
        imbalances = torch.stack([layer.imbalance for layer in layers]).tolist()
        return {
            "dropped": torch.stack([layer.dropped for layer in layers]).mean().item(),
            "max_load": [round(imbalance, 3) for imbalance in imbalances],
            "expert_load": torch.stack([layer.load for layer in layers]).tolist(),
        }

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """No gradients, noise or counts; and no compiling, which these few odd shapes would not repay."""
        self.model.eval()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
        self.model.train()

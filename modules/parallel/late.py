"""The experts' weight gradients, computed while the tokens' gradients travel and summed over the chunks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_kernels.experts.projection import Projection
from moe_kernels.experts.step import new_gradient


class LateGradients:
    """Holds the matmuls that the step has put off, and then their sums, by the name of the projection."""

    def __init__(self) -> None:
        self.weights: dict[str, Tensor] = {}
        self.jobs: list[tuple[str, Callable[[Tensor, bool], None]]] = []
        self.sums: dict[str, Tensor] = {}

    def watch(self, name: str, projection: Projection) -> Projection:
        """The projection, with its weight's gradient coming through here."""
        weight, sink = projection.weight, projection.sink
        if sink is None or not (weight.requires_grad and torch.is_grad_enabled()):
            return projection
        self.weights[name] = weight
        sink = sink._replace(defer=lambda job: self.jobs.append((name, job)))
        return projection._replace(weight=_Deliver.apply(weight, partial(self._take, name)), sink=sink)

    def begin(self) -> None:
        """Drop what an earlier backward pass through a retained graph computed and did not ask for."""
        self.jobs, self.sums = [], {}

    def compute(self) -> None:
        """Do the matmuls that wait."""
        while self.jobs:
            name, job = self.jobs.pop(0)
            if not (begun := name in self.sums):
                self.sums[name] = new_gradient(self.weights[name])
            job(self.sums[name], begun)

    def _take(self, name: str) -> Tensor | None:
        self.compute()
        return self.sums.pop(name, None)


class _Deliver(torch.autograd.Function):
    """Its backward runs after every chunk's, and hands their sum to autograd."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, take: Callable[[], Tensor | None]) -> Tensor:
        ctx.take = take
        ctx.set_materialize_grads(False)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple:  # type: ignore[override]
        late = ctx.take()
        return grad if late is None else late, None  # a step that could not wait gave autograd its gradient

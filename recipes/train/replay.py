"""A step's passes as one CUDA graph: a small model's kernels run faster than the host can launch them."""

from collections.abc import Callable

import torch
from torch import Tensor

from moe_kernels.backends import AUTOMATIC, default_backend
from moe_kernels.recipes.config.recipe import TrainConfig
from moe_kernels.recipes.train.ranks import Ranks

Figures = dict[str, Tensor]
Work = Callable[[Tensor], Figures]


def suits_graph(config: TrainConfig, ranks: Ranks, dtype: torch.dtype) -> bool:
    """One GPU, with kernels that never wait for it. A graph holds memory that checkpointing is to save."""
    if not config.cuda_graph or config.activation_checkpointing or ranks.group is not None:
        return False
    backend = default_backend(ranks.device, dtype)[0] if config.backend == AUTOMATIC else config.backend
    return ranks.device.type == "cuda" and backend != "reference"


class Replayed:
    """Calls one `work` on batches of one shape. The first call runs it, and the second captures it.

    The tensors that `work` leaves behind, such as gradients, are overwritten by each replay.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        self.batch: Tensor | None = None
        self.graph: torch.cuda.CUDAGraph | None = None
        self.figures: Figures = {}

    def __call__(self, work: Work, batch: Tensor) -> Figures:
        if self.batch is None:
            self.batch = batch.to(self.device, copy=True)
            return self._warm_up(work, self.batch)
        self.batch.copy_(batch.pin_memory(), non_blocking=True)
        if self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.figures = work(self.batch)
        self.graph.replay()
        return {name: figure.clone() for name, figure in self.figures.items()}

    def _warm_up(self, work: Work, batch: Tensor) -> Figures:
        """Compile everything, on the stream of the capture: autograd remembers each parameter's."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            figures = work(batch)
        torch.cuda.current_stream().wait_stream(self.stream)
        return figures

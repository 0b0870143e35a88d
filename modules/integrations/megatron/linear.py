"""One projection of all local experts, with the attributes and hooks that Megatron's wrappers look for."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker, set_tensor_model_parallel_attributes
from megatron.core.tensor_parallel.random import get_expert_parallel_rng_tracker_name
from megatron.core.utils import divide
from torch import Tensor, nn

from moe_kernels.experts.projection import GradientSink, Projection

Job = Callable[[Tensor, bool], None]  # a weight gradient's matmul: (where it goes, whether it adds)


class StackedLinear(nn.Module):
    """A weight `[E, out, in]` and perhaps a bias, of which each tensor-parallel rank holds a part.

    Args:
        shape: of the weight, before it is split over `tp_group`.
        axis: along which it is split.
        parts: the blocks along that axis, each split by itself: 2 for gate and up.
    """

    def __init__(
        self, config: Any, tp_group: Any, shape: tuple[int, int, int], axis: int, parts: int = 1
    ) -> None:
        super().__init__()
        self.config, self.tp_group, self.shape, self.axis, self.parts = config, tp_group, shape, axis, parts
        self.delays = config.delay_wgrad_compute or config.overlap_dispatch_backward_with_experts_wgrad
        self._jobs: list[Job] = []
        self._hooks: list[Callable[[], None]] = []

        sizes = list(shape)
        sizes[axis] = parts * divide(shape[axis] // parts, tp_group.size())
        device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
        self.weight = nn.Parameter(torch.empty(sizes, dtype=config.params_dtype, device=device))
        self.bias = nn.Parameter(self.weight.new_zeros(sizes[:2])) if config.add_bias_linear else None
        set_tensor_model_parallel_attributes(self.weight, True, axis, parts)
        vars(self.weight)["skip_backward_post_hook"] = self.delays  # DDP then hooks `backward_dw`
        for parameter in self.parameters():  # False: reduce over the ranks that hold the same experts
            vars(parameter)["allreduce"] = (
                config.expert_model_parallel_size == 1
                and config.expert_tensor_parallel_size == config.tensor_model_parallel_size
                and config.gtp_weight_remat_size == 1
            )

    @torch.no_grad()
    def initialize(self, expert: int, method: Callable[[Tensor], object]) -> None:
        """As Megatron's linears: a part of a whole matrix on the CPU, or this rank's stream on the GPU."""
        if self.config.use_cpu_initialization:
            method(whole := torch.empty(self.shape[1:]))
            blocks = whole.chunk(self.parts * self.tp_group.size(), self.axis - 1)
            self.weight[expert] = torch.cat(
                blocks[self.tp_group.rank() :: self.tp_group.size()], self.axis - 1
            )
        else:
            with get_cuda_rng_tracker().fork(get_expert_parallel_rng_tracker_name()):
                method(self.weight[expert])

    def read(self) -> Projection:
        """The projection for one call."""
        if hasattr(self.weight, "__fsdp_param__"):  # it would train, and then fail at the first save
            raise RuntimeError(
                "FusedExperts does not support Megatron-FSDP, whose checkpoints need a parameter for each "
                "expert: use Megatron's DDP with its distributed optimizer"
            )
        if self.delays:
            sink = GradientSink(defer=self._jobs.append)
        elif self.config.gradient_accumulation_fusion and hasattr(self.weight, "main_grad"):
            sink = GradientSink(defer=self._accumulate)
        else:
            sink = None
        return Projection(self.weight, self.bias, sink=sink)

    def backward_dw(self) -> None:
        """Do the matmuls that wait, then tell DDP that the gradient is ready."""
        while self._jobs:
            self._accumulate(self._jobs.pop(0))
        for hook in self._hooks:
            hook()

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], None]) -> None:
        """Megatron's DDP calls this for a weight whose gradient is delayed."""
        self._hooks.append(hook)

    def _accumulate(self, job: Job) -> None:
        weight: Any = self.weight
        if hasattr(weight, "main_grad"):
            job(weight.main_grad, True)
            if hasattr(weight, "grad_added_to_main_grad"):  # DDP's hook wants a `.grad`, and will drop it
                weight.grad_added_to_main_grad, weight.grad = True, weight.new_zeros(()).expand_as(weight)
        else:
            if not (begun := weight.grad is not None):
                weight.grad = torch.empty_like(weight)
            job(weight.grad, begun)

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *arguments: Any) -> None:
        state_dict.pop(f"{prefix}_extra_state", None)  # see `sharded_linear`
        super()._load_from_state_dict(state_dict, prefix, *arguments)

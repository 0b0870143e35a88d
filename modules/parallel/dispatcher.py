"""The dispatcher of experts that are spread over the ranks of a mesh."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from moe_kernels.experts import Experts, GradientSink, Projection
from moe_kernels.modules.parallel.dispatch import Dispatch
from moe_kernels.ops.permutation import as_matrix, restore_shape


def _local(parameter: Tensor) -> Tensor:
    if not isinstance(parameter, DTensor):
        raise TypeError("an expert weight is no longer a DTensor: load whole weights before sharding")
    return parameter.to_local()


class AllToAll:
    """Sends each token to the ranks that hold its experts, and sums what comes back."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh = mesh

    def _shard(self, projection: Projection) -> Projection:
        bias = None if projection.bias is None else _local(projection.bias)
        # An expert sees every rank's loss, so it gets their sum where data parallelism takes the mean.
        return Projection(_local(projection.weight), bias, sink=GradientSink(factor=1 / self.mesh.size()))

    @torch.compiler.disable  # the number of rows depends on the data
    def __call__(
        self,
        experts: Experts,
        x: Tensor,
        expert_ids: Tensor,
        topk_weights: Tensor,
        shared: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """`experts.routed`, plus `shared(x)`, run while the tokens travel. Every rank calls it."""
        experts = experts._replace(up=self._shard(experts.up), down=self._shard(experts.down))
        # Checked before anything is sent, so that a mistake is raised on the rank that made it.
        tokens = as_matrix(x).to(experts.check(x, expert_ids, topk_weights))  # autocast halves the bytes
        routing = as_matrix(expert_ids), as_matrix(topk_weights)
        trip = Dispatch(tokens, *routing, len(experts.down.weight), self.mesh.get_group())
        extra = None if shared is None else shared(x)
        out = restore_shape(trip.combine(experts.routed(*trip.receive(), trip.slots)), x.shape)
        return out if extra is None else out + extra

    def generator(self, weight: Tensor, seeds: torch.Generator | None) -> torch.Generator:
        """A random stream for this rank's shard of `weight`, or ranks with one seed would draw alike."""
        assert isinstance(weight, DTensor)
        shard = 0
        for axis, placement in enumerate(weight.placements):
            if not placement.is_replicate():
                shard = shard * weight.device_mesh.size(axis) + weight.device_mesh.get_local_rank(axis)
        seed = int(torch.randint(2**62, (), generator=seeds, device="cpu" if seeds is None else seeds.device))
        return torch.Generator(weight.device).manual_seed(seed + shard)

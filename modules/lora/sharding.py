"""Adapters that join a model which its host has sharded already.

FSDP2 and transformers reduce the gradients only of the parameters that they found. So a later adapter
gathers its own shards in forward, and autograd reduces its gradient on the way back.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_kernels.modules.shards import is_sharded


class Sharding(NamedTuple):
    """How the ranks of an experts weight's mesh share the work.

    Attributes:
        by_expert: the mesh's last axis splits the experts during forward. All others split the data.
        batches: how many different batches the mesh's ranks hold. Gradients are their mean.
    """

    mesh: Any
    by_expert: bool
    batches: int

    def _placements(self, data_axes: Any) -> list:
        from torch.distributed.tensor import Shard

        return [data_axes] * (self.mesh.ndim - self.by_expert) + [Shard(0)] * self.by_expert

    def spread(self, whole: Tensor) -> Tensor:
        """A factor `[E, ., .]` as it is stored: the data axes cut its longer side."""
        from torch.distributed.tensor import Shard, distribute_tensor

        side = Shard(1 if whole.shape[1] >= whole.shape[2] else 2)
        return distribute_tensor(whole, self.mesh, self._placements(side), src_data_rank=None)

    def gather(self, factor: Any) -> Tensor:
        """What this rank computes with, of a stored factor or of one that every rank holds whole."""
        from torch.distributed.tensor import DTensor, Partial, Replicate

        if not is_sharded(factor):
            factor = DTensor.from_local(factor, self.mesh, run_check=False)
        gathered = factor.redistribute(placements=self._placements(Replicate()))
        return _DivideGradient.apply(
            gathered.to_local(grad_placements=self._placements(Partial())), self.batches
        )

    @torch.no_grad()
    def broadcast_(self, parameter: Tensor) -> None:
        """Give a parameter that every rank holds whole the first rank's values."""
        from torch.distributed.tensor import distribute_tensor

        parameter.copy_(distribute_tensor(parameter.detach(), self.mesh).to_local())


class _DivideGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, divisor: int) -> Tensor:
        ctx.divisor = divisor
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.contiguous() / ctx.divisor, None


def whole(tensor: Any) -> Tensor:
    """All of a tensor, without autograd. If it is sharded, every rank must call this."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()


@torch.no_grad()
def fill_(tensor: Any, values: Tensor) -> None:
    """Copy whole `values` into `tensor`, or their share into each of its shards."""
    if is_sharded(tensor):
        from torch.distributed.tensor import distribute_tensor

        values = distribute_tensor(values, tensor.device_mesh, tensor.placements, src_data_rank=None)
    tensor.copy_(values)


def is_flattened(tensor: Tensor, dims: int) -> bool:
    """What `FullyShardedDataParallel` leaves of a parameter: a flat piece, or a shape without memory."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and (
        tensor.dim() != dims or not tensor.untyped_storage().nbytes()
    )

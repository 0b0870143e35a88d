"""Gradient clipping over parameters on different meshes."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from moe_kernels.backends.protocol import sum_dtype
from moe_kernels.modules.shards import local


class _Kind(NamedTuple):
    """What the gradients that one kernel and one collective take have in common."""

    dtype: torch.dtype
    device: torch.device
    mesh: DeviceMesh | None = None
    split_axes: tuple[int, ...] = ()


@torch.no_grad()
def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """Scale the gradients in place so that their joint 2-norm is at most `max_norm`.

    Unlike torch's function, this takes DTensors on several meshes over the same ranks, beside plain tensors
    whose gradients are the same on every rank. Every rank calls it.

    Returns:
        The norm before clipping: a plain tensor, equal on all ranks, in float32 or wider.
    """
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be at least 0, got {max_norm}")
    groups: dict[_Kind, list[Tensor]] = defaultdict(list)
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if isinstance(grad := parameter.grad, DTensor):
            if any(placement.is_partial() for placement in grad.placements):  # the norm is that of the sum
                summed = [Replicate() if place.is_partial() else place for place in grad.placements]
                parameter.grad = grad = grad.redistribute(placements=summed)
            axes = tuple(axis for axis, place in enumerate(grad.placements) if not place.is_replicate())
            groups[_Kind(grad.dtype, grad.device, grad.device_mesh, axes)].append(local(grad))
        elif grad is not None:
            groups[_Kind(grad.dtype, grad.device)].append(grad)
    if len(sizes := sorted({kind.mesh.size() for kind in groups if kind.mesh is not None})) > 1:
        raise ValueError(
            f"parameters must all span the same ranks, got meshes of sizes {sizes}, so some gradients miss "
            "other ranks' tokens: fully_shard the experts over the data axis, and the rest over all ranks"
        )
    squares = [_sum_of_squares(kind, grads) for kind, grads in groups.items()] or [torch.zeros(())]
    norm = torch.stack([square.to(squares[0].device) for square in squares]).sum().sqrt()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for kind, grads in groups.items():
        if kind.dtype == factor.dtype:
            torch._foreach_mul_(grads, factor.to(kind.device))
        else:  # a factor with no axes would be rounded to the gradient's dtype, in float16 perhaps to 0
            for grad in grads:
                grad.mul_(factor.to(kind.device).view([1] * grad.dim()))
    return norm


def _sum_of_squares(kind: _Kind, grads: list[Tensor]) -> Tensor:
    """Over all ranks, and never in 16 bits: in float16 the square of 256 is infinite."""
    total = torch.stack(torch._foreach_norm(grads, 2, sum_dtype(kind.dtype))).square().sum()
    if kind.mesh is not None:
        total = total.to(kind.mesh.device_type)  # FSDP may keep the gradients on the CPU
        for axis in kind.split_axes:
            dist.all_reduce(total, group=kind.mesh.get_group(axis))
    return total

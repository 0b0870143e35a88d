"""Gradient clipping over parameters on different meshes."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.utils import clip_grads_with_norm_, get_total_norm


@torch.no_grad()
def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """Scale the gradients in place so that their joint 2-norm is at most `max_norm`.

    Unlike torch's function, this takes DTensors on several meshes over the same ranks, beside plain tensors
    whose gradients are the same on every rank. Every rank calls it.

    Returns:
        The norm before clipping: a plain tensor, equal on all ranks.
    """
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be at least 0, got {max_norm}")
    by_mesh: dict[DeviceMesh | None, list[Tensor]] = defaultdict(list)
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if parameter.grad is not None:
            by_mesh[parameter.device_mesh if isinstance(parameter, DTensor) else None].append(parameter)
    if len(sizes := sorted({mesh.size() for mesh in by_mesh if mesh is not None})) > 1:
        raise ValueError(
            f"parameters must all span the same ranks, got meshes of sizes {sizes}, so some gradients miss "
            "other ranks' tokens: fully_shard the experts over the data axis, and the rest over all ranks"
        )
    norms = [get_total_norm([p.grad for p in group if p.grad is not None]) for group in by_mesh.values()]
    total = get_total_norm([_over_all_ranks(norm) for norm in norms])
    for group in by_mesh.values():
        clip_grads_with_norm_(group, max_norm, total)
    return total


def _over_all_ranks(norm: Tensor) -> Tensor:
    """One axis at a time, since `full_tensor` logs a warning on a mesh with two."""
    if not isinstance(norm, DTensor):
        return norm
    for done in range(1, norm.device_mesh.ndim + 1):
        norm = norm.redistribute(placements=[Replicate()] * done + list(norm.placements[done:]))
    return norm.to_local()

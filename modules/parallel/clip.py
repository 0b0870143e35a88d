"""Gradient clipping over parameters on different meshes."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm


@torch.no_grad()
def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float) -> Tensor:
    """Scale the gradients in place so that their joint 2-norm is at most `max_norm`.

    Unlike torch's function, this takes DTensors on any meshes beside plain tensors, whose gradients must be
    the same on every rank. Every rank calls it.

    Returns:
        The norm before clipping: a plain tensor, equal on all ranks.
    """
    if not max_norm >= 0:
        raise ValueError(f"max_norm must be at least 0, got {max_norm}")
    by_mesh: dict[DeviceMesh | None, list[Tensor]] = defaultdict(list)
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if parameter.grad is not None:
            by_mesh[parameter.device_mesh if isinstance(parameter, DTensor) else None].append(parameter)
    norms = [get_total_norm([p.grad for p in group if p.grad is not None]) for group in by_mesh.values()]
    total = get_total_norm([norm.full_tensor() if isinstance(norm, DTensor) else norm for norm in norms])
    for group in by_mesh.values():
        clip_grads_with_norm_(group, max_norm, total)
    return total

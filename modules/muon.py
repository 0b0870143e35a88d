"""torch's Muon for models with experts: each expert's matrix is orthogonalised on its own."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Muon, Optimizer
from torch.optim.optimizer import ParamsT

_OPTIONS = list(inspect.signature(Muon).parameters)[1:]


class ExpertMuon(Optimizer):
    """`torch.optim.Muon` for matrices and for stacks of them, `[E, out, in]`, sharded or not.

    Give it the hidden layers' weights, and leave embeddings, routers, norms and biases to AdamW. The experts'
    biases have two axes, so choose by name and not by shape.

    Args:
        options: those of `torch.optim.Muon`.
    """

    def __init__(self, params: ParamsT, **options: Any) -> None:
        super().__init__(params, Muon([torch.empty(1, 1)], **options).defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if shapes := [list(p.shape) for p in param_group["params"] if p.dim() not in (2, 3)]:
            self.param_groups.pop()
            raise ValueError(f"params must be matrices or stacks of matrices, got one of shape {shapes[0]}")

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Update each parameter that has a gradient. With sharded parameters, every rank calls it."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            options = {name: group[name] for name in _OPTIONS}
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if not (state := self.state[parameter]):
                    state["momentum_buffer"] = torch.zeros_like(parameter)
                _update(parameter, parameter.grad, state["momentum_buffer"], options)
        return loss


def _update(weight: Tensor, grad: Tensor, momentum: Tensor, options: dict[str, Any]) -> None:
    if not isinstance(weight, DTensor):
        return _update_each(weight, grad, momentum, options)
    assert isinstance(grad, DTensor) and isinstance(momentum, DTensor)
    mesh, placements = weight.device_mesh, weight.placements
    if weight.dim() == 3 and all(getattr(placement, "dim", 0) == 0 for placement in placements):
        grad = grad.redistribute(mesh, placements)  # each rank holds whole matrices
        return _update_each(weight.to_local(), grad.to_local(), momentum.to_local(), options)
    whole = [tensor.full_tensor() for tensor in (weight, grad, momentum)]
    _update_each(whole[0], whole[1], whole[2], options)
    for sharded, updated in ((weight, whole[0]), (momentum, whole[2])):
        sharded.copy_(distribute_tensor(updated, mesh, placements, src_data_rank=None))


def _update_each(weight: Tensor, grad: Tensor, momentum: Tensor, options: dict[str, Any]) -> None:
    """torch's Muon takes only matrices, so it is handed a view of each."""
    weights, grads, momenta = (
        (t if t.dim() == 3 else t[None]).detach().unbind() for t in (weight, grad, momentum)
    )
    if weights:
        muon = Muon(weights, **options)
        for matrix, matrix_grad, buffer in zip(weights, grads, momenta, strict=True):
            matrix.grad, muon.state[matrix]["momentum_buffer"] = matrix_grad, buffer
        muon.step()

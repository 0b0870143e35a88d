"""From a dense MLP's weights to a layer's (sparse upcycling, arXiv 2212.05055)."""

from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_kernels import ClampedSwiGLU
from moe_kernels.experts.activations import resolve_activation


def _linears(mlp: nn.Module) -> tuple[list[nn.Linear], nn.Linear]:
    """The projections before the activation, gate first, and the one after it."""
    if not isinstance(mlp, nn.Module):
        raise TypeError(f"mlp must be an nn.Module, got {type(mlp).__name__}")
    found = {name: module for name, module in mlp.named_modules() if isinstance(module, nn.Linear)}
    if found.keys() == {"gate_proj", "up_proj", "down_proj"}:
        return [found["gate_proj"], found["up_proj"]], found["down_proj"]
    if len(found) != 2:
        raise ValueError(
            f"mlp must hold gate_proj, up_proj and down_proj, or two nn.Linears, got {list(found)}"
        )
    first, last = found.values()
    return [first], last


def _bias(linear: nn.Linear) -> Tensor:
    return linear.weight.new_zeros(linear.out_features) if linear.bias is None else linear.bias


class DenseWeights(NamedTuple):
    """A dense MLP in the layout of one expert. Absent biases are zeros."""

    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor
    down_bias: Tensor
    has_bias: bool

    @classmethod
    @torch.no_grad()
    def of(cls, mlp: nn.Module, activation: str | ClampedSwiGLU) -> Self:
        """Read `mlp`, and try it on a few tokens to see that an expert would compute the same."""
        act, (first, last) = resolve_activation(activation), _linears(mlp)
        dense = cls(
            torch.cat([linear.weight for linear in first]),
            last.weight,
            torch.cat([_bias(linear) for linear in first]),
            _bias(last),
            any(linear.bias is not None for linear in (*first, last)),
        )
        if dense.gate_up.shape != (act.parts * last.in_features, last.out_features):
            raise ValueError(
                f"mlp's weights of {list(dense.gate_up.shape)} and {list(dense.down.shape)} do not fit "
                f"activation={activation!r}, which is {'' if act.gated else 'not '}gated"
            )
        if not dense.down.is_meta:
            generator = torch.Generator().manual_seed(0)
            x = torch.randn(1, 16, last.out_features, generator=generator, device="cpu").to(dense.down)
            got = F.linear(act(F.linear(x, dense.gate_up, dense.gate_up_bias)), dense.down, dense.down_bias)
            want = _evaluate(mlp, x).float()
            if (got - want).norm() > 0.02 * want.norm():  # above bfloat16's rounding, below silu against gelu
                raise ValueError(f"mlp does not compute what an expert with activation={activation!r} would")
        return dense

    @torch.no_grad()
    def fill(self, layer: Any) -> None:
        """Make every expert of an `MoELayer` a copy, and silence the shared one."""
        if not getattr(layer.router, "normalize", True):
            raise ValueError("router must have normalize=True, or the layer cannot start out as mlp")
        if self.has_bias and layer.experts.down_proj_bias is None:
            raise ValueError("bias must be True, since mlp has biases")
        scale = getattr(layer.router, "scale", 1.0)
        sources = self.gate_up, self.down / scale, self.gate_up_bias, self.down_bias / scale
        for parameter, source in zip(layer.experts.tensors(), sources, strict=True):
            if parameter is not None:
                parameter.copy_(source)
        if layer.shared is not None:
            for parameter in layer.shared.down_proj.parameters():
                parameter.zero_()


def _evaluate(mlp: nn.Module, x: Tensor) -> Tensor:
    """`mlp(x)` without its dropout."""
    modes = {module: module.training for module in mlp.modules()}
    try:
        return mlp.eval()(x)
    finally:
        for module, training in modes.items():
            module.training = training

"""The activations that callers can ask for, and what each name means to the back ends."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from moe_kernels.backends import requested_backend
from moe_kernels.backends.activation import FUNCTIONS, Activation

ACTIVATIONS = {  # name -> (function, gated)
    "swiglu": ("silu", True),
    "geglu": ("gelu", True),
    "geglu_tanh": ("gelu_tanh", True),
    "reglu": ("relu", True),
    "silu": ("silu", False),
    "gelu": ("gelu", False),
    "relu": ("relu", False),
    "relu2": ("relu2", False),
}


@dataclass(frozen=True, kw_only=True)
class ClampedSwiGLU:
    """`g * sigmoid(alpha * g) * (u + up_offset)`, with `g = min(gate, limit)` and `u = clamp(up, ±limit)`.

    gpt-oss uses `ClampedSwiGLU(limit=7.0, alpha=1.702, up_offset=1.0)`.
    """

    limit: float
    alpha: float = 1.0
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        if not self.limit > 0:
            raise ValueError(f"limit must be positive, got {self.limit}")
        if not -math.inf < self.alpha + self.up_offset < math.inf:
            raise ValueError(f"alpha and up_offset must be finite, got {self.alpha} and {self.up_offset}")


def resolve_activation(activation: str | ClampedSwiGLU, interleaved: bool = False) -> Activation:
    """Check a caller's `activation`. The result can be called on pre-activations, with autograd."""
    if isinstance(activation, ClampedSwiGLU):
        clamp = float(activation.limit), float(activation.alpha), float(activation.up_offset)
        return Activation("silu", True, interleaved, True, *clamp)
    if not isinstance(activation, str):
        raise TypeError(f"activation must be a name or a ClampedSwiGLU, got {type(activation).__name__}")
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, got {activation!r}")
    function, gated = ACTIVATIONS[activation]
    if interleaved and not gated:
        raise ValueError(f"interleaved needs a gated activation, got {activation!r}")
    return Activation(function, gated, interleaved)


def _gelu_by_erf(x: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (0.5 * wide * (1 + torch.erf(wide * 0.5**0.5))).to(x.dtype)


_ON_ASCEND = FUNCTIONS | {"gelu": FUNCTIONS["gelu"]._replace(value=_gelu_by_erf)}


def activate(activation: str | ClampedSwiGLU, pre: Tensor) -> Tensor:
    """The activation of a dense layer, with autograd. On an NPU, torch's own GELU is always the tanh form."""
    on_ascend = pre.device.type == "npu" or requested_backend() == "ascend"
    return resolve_activation(activation)(pre, _ON_ASCEND if on_ascend else FUNCTIONS)

"""The activations that callers can ask for, and what each name means to the back ends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from moe_kernels.backends.activation import Activation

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


def to_op_arguments(activation: Activation) -> tuple[str, list[float]]:
    """The activation in types that a `torch.library` schema can carry."""
    return activation.function, [float(value) for value in activation[1:]]


def from_op_arguments(function: str, settings: Sequence[float]) -> Activation:
    """The inverse of `to_op_arguments`."""
    gated, interleaved, clamped, limit, alpha, up_offset = settings
    return Activation(function, bool(gated), bool(interleaved), bool(clamped), limit, alpha, up_offset)

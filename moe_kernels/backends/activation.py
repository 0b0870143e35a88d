"""An expert's activation as the back ends see it, with its value and derivative in plain PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


class Function(NamedTuple):
    """An elementwise function."""

    value: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # (grad, x) -> grad * f'(x)


FUNCTIONS = {
    "identity": Function(lambda x: x, lambda grad, x: grad),
    "silu": Function(F.silu, aten.silu_backward),
    "gelu": Function(F.gelu, aten.gelu_backward),
    "gelu_tanh": Function(
        lambda x: F.gelu(x, approximate="tanh"),  # torch 2.11 cannot trace a `partial` here
        lambda grad, x: aten.gelu_backward(grad, x, approximate="tanh"),
    ),
    "relu": Function(F.relu, lambda grad, x: grad * (x > 0)),
    "relu2": Function(lambda x: F.relu(x).square(), lambda grad, x: 2 * grad * F.relu(x)),
}


class Activation(NamedTuple):
    """`function(pre)`, or `function(gate) * up` if gated.

    A gated `pre` holds all gate columns and then all up columns, or the two in turn if interleaved.
    The last three fields are those of `ClampedSwiGLU`, and count only if clamped.
    """

    function: str
    gated: bool
    interleaved: bool = False
    clamped: bool = False
    limit: float = 0.0
    alpha: float = 1.0
    up_offset: float = 0.0

    @property
    def parts(self) -> int:
        """Columns of `pre` for each column of the result."""
        return 2 if self.gated else 1

    @property
    def paired(self) -> bool:
        """A column's gate and up values lie in different halves of `pre`."""
        return self.gated and not self.interleaved

    def __call__(self, pre: Tensor, functions: dict[str, Function] = FUNCTIONS) -> Tensor:
        value = functions[self.function].value
        if not self.gated:
            return value(pre)
        gate, up = self._split(pre)
        if not self.clamped:
            return value(gate) * up
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (up + self.up_offset)

    def backward(self, grad: Tensor, pre: Tensor, functions: dict[str, Function] = FUNCTIONS) -> Tensor:
        """The gradient of `pre`, from that of the result."""
        value, derivative = functions[self.function]
        if not self.gated:
            return derivative(grad, pre)
        gate, up = self._split(pre)
        if self.clamped:
            low_gate, low_up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
            d_gate = derivative(grad * (low_up + self.up_offset), self.alpha * low_gate) * (gate == low_gate)
            d_up = grad * low_gate * torch.sigmoid(self.alpha * low_gate) * (up == low_up)
        else:
            d_gate, d_up = derivative(grad * up, gate), grad * value(gate)
        return torch.stack([d_gate, d_up], -1 if self.interleaved else -2).flatten(-2)

    def _split(self, pre: Tensor) -> tuple[Tensor, ...]:
        if self.interleaved:
            return pre.unflatten(-1, (pre.shape[-1] // 2, 2)).unbind(-1)
        return pre.unflatten(-1, (2, pre.shape[-1] // 2)).unbind(-2)


IDENTITY = Activation("identity", gated=False)

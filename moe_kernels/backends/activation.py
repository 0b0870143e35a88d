"""An expert's activation as the back ends see it, with its value and derivative in plain PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten

# name -> (f(x), (grad, x) -> grad * f'(x)). A back end may add its own spelling of one.
FUNCTIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    "silu": (F.silu, aten.silu_backward),
    "gelu": (F.gelu, aten.gelu_backward),
    "gelu_tanh": (partial(F.gelu, approximate="tanh"), partial(aten.gelu_backward, approximate="tanh")),
    "relu": (F.relu, lambda grad, x: grad * (x > 0)),
    "relu2": (lambda x: F.relu(x).square(), lambda grad, x: 2 * grad * F.relu(x)),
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

    def __call__(self, pre: Tensor) -> Tensor:
        value = FUNCTIONS[self.function][0]
        if not self.gated:
            return value(pre)
        gate, up = self._split(pre)
        if not self.clamped:
            return value(gate) * up
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (up + self.up_offset)

    def backward(self, grad: Tensor, pre: Tensor) -> Tensor:
        """The gradient of `pre`, from that of the result."""
        value, derivative = FUNCTIONS[self.function]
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

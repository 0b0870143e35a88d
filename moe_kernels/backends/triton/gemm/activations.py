"""The activations and their derivatives on float32 tiles, for the Triton and the Gluon kernels alike.

`ACT` is an `Activation`. Where it is not gated, `up` is ignored. Comparisons are written so that NaN passes.
"""

import triton
import triton.language as tl

from moe_kernels.backends.triton.numerics import sigmoid


@triton.jit
def _value_and_slope(x: tl.tensor, ACT: tl.constexpr) -> tl.tuple:
    if ACT.function == "identity":
        value, slope = x, 1.0
    elif ACT.function == "silu":
        scaled = x * ACT.alpha
        s = sigmoid(scaled)
        value, slope = x * s, s + scaled * s * (1 - s)
    elif ACT.function == "gelu":
        s = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value, slope = x * s, s + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif ACT.function == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z)
        s = sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
        value, slope = x * s, s + x * s * (1 - s) * (1.5957691216057308 + 0.21406444881780073 * x * x)
    elif ACT.function == "relu":
        value, slope = tl.where(x < 0, 0.0, x), (x > 0).to(tl.float32)
    else:
        tl.static_assert(ACT.function == "relu2")
        positive = tl.where(x < 0, 0.0, x)
        value, slope = positive * positive, 2 * positive
    return value, slope


@triton.jit
def _value_and_slopes(gate: tl.tensor, up: tl.tensor, ACT: tl.constexpr) -> tl.tuple:
    """The activation, and its derivatives by `gate` and by `up`."""
    if ACT.clamped:
        gate_held, up_held = gate > ACT.limit, tl.abs(up) > ACT.limit
        gate = tl.where(gate_held, ACT.limit, gate)
        up = tl.where(up_held, tl.where(up < 0, -ACT.limit, ACT.limit), up) + ACT.up_offset
    value, by_gate = _value_and_slope(gate, ACT)
    by_up = value
    if ACT.gated:
        value, by_gate = value * up, by_gate * up
    if ACT.clamped:
        by_gate, by_up = tl.where(gate_held, 0.0, by_gate), tl.where(up_held, 0.0, by_up)
    return value, by_gate, by_up


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACT: tl.constexpr) -> tl.tensor:
    """The activation."""
    return _value_and_slopes(gate.to(tl.float32), up.to(tl.float32), ACT)[0]


@triton.jit
def activate_backward(
    d: tl.tensor, gate: tl.tensor, up: tl.tensor, weight: tl.tensor, ACT: tl.constexpr
) -> tl.tuple:
    """Take `d` back through `weight * activation`.

    Returns the gradients of `gate` and `up`, that product, and terms whose row sums are `weight`'s.
    """
    value, by_gate, by_up = _value_and_slopes(gate.to(tl.float32), up.to(tl.float32), ACT)
    weighted = d * weight
    return weighted * by_gate, weighted * by_up, weight * value, d * value

"""Float64 loops that share no code with the package, and the measure of error."""

import torch
import torch.nn.functional as F

from moe_kernels import ClampedSwiGLU

TOLERANCE = {torch.bfloat16: 8e-3, torch.float16: 1.5e-3, torch.float32: 1e-5, torch.float64: 1e-12}

GATED = {
    "swiglu": F.silu,
    "geglu": F.gelu,
    "geglu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "reglu": F.relu,
}
PLAIN = {"silu": F.silu, "gelu": F.gelu, "relu": F.relu, "relu2": lambda x: F.relu(x) ** 2}


def assert_close(got, want, tolerance=None, name="result"):
    """The relative error norm is within the tolerance, by default that of `got`'s dtype.

    Where `want` is all zeros, `got` must be exactly that. NaN never passes.
    """
    assert got.shape == want.shape, f"{name}: shape {got.shape}, wanted {want.shape}"
    tolerance = tolerance or TOLERANCE[got.dtype]
    where = got.device if got.is_cuda else "cpu"
    got, want = got.detach().to(where).double(), want.detach().to(where).double()
    error, size = (got - want).norm().item(), want.norm().item()
    assert error <= tolerance * size, f"{name}: error {error:.3g} against a norm of {size:.3g}"


def activate(pre, activation, interleaved=False):
    if activation in PLAIN:
        return PLAIN[activation](pre)
    gate, up = (pre[..., ::2], pre[..., 1::2]) if interleaved else pre.chunk(2, -1)
    if isinstance(activation, ClampedSwiGLU):
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        return gate * torch.sigmoid(activation.alpha * gate) * (up + activation.up_offset)
    return GATED[activation](gate) * up


def expert_loop(
    x,
    gate_up,
    down,
    expert_ids,
    weights,
    *,
    activation="swiglu",
    gate_up_bias=None,
    down_bias=None,
    interleaved=False,
):
    """`expert_ffn` one expert at a time, in float64 and differentiable."""
    tokens = x.double().flatten(0, -2) if x.dim() > 1 else x.double()[None]
    ids, weights = (t.reshape(len(tokens), t.shape[-1]) for t in (expert_ids, weights))
    out = torch.zeros_like(tokens)
    for expert, (first, second) in enumerate(zip(gate_up.unbind(), down.unbind(), strict=True)):
        token, slot = torch.where(ids == expert)
        pre = tokens[token] @ first.double().T
        if gate_up_bias is not None:
            pre = pre + gate_up_bias[expert].double()
        y = activate(pre, activation, interleaved) @ second.double().T
        if down_bias is not None:
            y = y + down_bias[expert].double()
        out = out.index_add(0, token, y * weights[token, slot, None].double())
    return out.view(x.shape)

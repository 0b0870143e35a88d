"""The experts' computation as others do it, and the float32 loop that everyone is checked against."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from benchmarks.measure import Forward
from moe_kernels import ClampedSwiGLU

ExpertsFunction = Callable[..., Tensor]  # takes the arguments of `expert_ffn`


def activate(pre: Tensor, activation: str | ClampedSwiGLU) -> Tensor:
    """SwiGLU, plain or clamped."""
    gate, up = pre.chunk(2, -1)
    if not isinstance(activation, ClampedSwiGLU):
        return F.silu(gate) * up
    gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return gate * torch.sigmoid(activation.alpha * gate) * (up + activation.up_offset)


def float32_loop(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    *,
    activation: str | ClampedSwiGLU,
    **biases: Tensor,
) -> Tensor:
    """One expert at a time, recomputed in backward so that the largest shapes fit."""

    def expert(token: Tensor, scale: Tensor, *parameters: Tensor) -> Tensor:
        first, second = ([p.float() for p in parameters[i::2]] for i in range(2))  # weight, then bias
        return F.linear(activate(F.linear(x32[token], *first), activation), *second) * scale

    x32, out = x.float(), torch.zeros_like(x, dtype=torch.float32)
    stacked = [gate_up, down, *([biases["gate_up_bias"], biases["down_bias"]] if biases else [])]
    for index, parameters in enumerate(zip(*stacked, strict=True)):
        token, slot = torch.where(expert_ids == index)
        scale = weights[token, slot, None]
        rows = checkpoint(expert, token, scale, *parameters, use_reentrant=False, preserve_rng_state=False)
        out.index_add_(0, token, rows)
    return out.to(x.dtype)


def torch_experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    *,
    activation: str | ClampedSwiGLU,
    **biases: Tensor,
) -> Tensor:
    """Sort, gather, `torch._grouped_mm` twice, and sum."""

    def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        out = torch._grouped_mm(rows, weight.to(rows.dtype).mT, offs=ends)
        # As a matmul: the gradient of `bias[sorted_ids]` is a slow scatter that sums in 16 bits.
        return (
            out if bias is None else out + (sorted_ids[:, None] == experts).to(out.dtype) @ bias.to(out.dtype)
        )

    sorted_ids, order = expert_ids.flatten().sort(stable=True)
    experts = torch.arange(len(down), device=x.device)
    ends = torch.searchsorted(sorted_ids, experts + 1, out_int32=True)
    pre = linear(x[order // expert_ids.shape[1]], gate_up, biases.get("gate_up_bias"))
    rows = linear(activate(pre, activation), down, biases.get("down_bias"))
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (rows[inverse].view(*expert_ids.shape, -1) * weights.unsqueeze(-1).to(rows.dtype)).sum(1)


def sonic_experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    *,
    activation: str | ClampedSwiGLU,
    **biases: Tensor,
) -> Tensor:
    """SonicMoE 0.1.2. Its first call tunes for minutes."""
    from sonicmoe.enums import ActivationType
    from sonicmoe.functional import moe_general_routing_inputs

    if activation != "swiglu":
        raise NotImplementedError("SonicMoE has no clamped SwiGLU")
    tokens = torch.arange(len(x), device=x.device, dtype=torch.int32).repeat_interleave(expert_ids.shape[1])
    routing = weights.flatten(), tokens, expert_ids.flatten().int()
    first = gate_up.permute(1, 2, 0), biases.get("gate_up_bias")
    second = down.permute(1, 2, 0), biases.get("down_bias")
    stream: Any = torch.accelerator.current_stream()
    return moe_general_routing_inputs(
        x,
        *routing,
        *first,
        *second,
        len(down),
        stream.native_handle,
        ActivationType.SWIGLU,
        concat_layout=True,
    )[0]


def peers(wrap: Callable[[ExpertsFunction], Forward]) -> dict[str, Forward]:
    """The peers by name. `wrap` gives each its arguments, and whatever else it does is compiled with it."""
    torch.compiler.reset()  # or the shapes before this one would use up the recompile limit
    return {
        "torch-eager": wrap(torch_experts),
        "torch-compiled": torch.compile(wrap(torch_experts), dynamic=False),
        "sonic": wrap(sonic_experts),
    }

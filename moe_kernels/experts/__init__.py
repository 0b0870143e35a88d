"""The fused expert step: `expert_ffn` checks, `eager` or `ops` ties it to autograd, `step` does the work."""

import torch
from torch import Tensor

from moe_kernels.backends import get_backend, requested_backend
from moe_kernels.experts.activations import ClampedSwiGLU, resolve_activation, to_op_arguments
from moe_kernels.experts.eager import EagerStep
from moe_kernels.experts.ops import forward_op
from moe_kernels.ops.checks import (
    FLOATS,
    INDICES,
    check_dtype,
    check_row_count,
    check_shapes,
    matmul_operands,
)
from moe_kernels.ops.library import observed
from moe_kernels.ops.permutation import as_matrix


def expert_ffn(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    *,
    activation: str | ClampedSwiGLU = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    low_memory: bool = False,
    max_rows: int | None = None,
) -> Tensor:
    """Run each token through its experts' feed-forward networks, and sum the results by weight.

    Args:
        x: `[..., H]`.
        gate_up: `[E, 2I, H]`, gate rows first; `[E, I, H]` if the activation is not gated.
        down: `[E, H, I]`. Weights that are stored transposed are passed as `.mT` and never copied.
        expert_ids: `[..., K]`, int32 or int64. An id outside `[0, E)` means "no expert".
        weights: `[..., K]`, any float dtype.
        activation: swiglu, geglu, geglu_tanh or reglu (gated); silu, gelu, relu or relu2; a `ClampedSwiGLU`.
        gate_up_bias: `[E, 2I]`, or `[E, I]` if not gated.
        down_bias: `[E, H]`.
        interleaved: gate and up rows alternate in `gate_up` and its bias, as in gpt-oss.
        low_memory: work through the rows in slices, and recompute in backward what is otherwise kept.
        max_rows: a bound on the slots that have an expert, if most have none. Buffers get that many rows in
            place of T * K, and any slots past it in expert order count as "no expert".

    Returns:
        A tensor like `x`.
    """
    act = resolve_activation(activation, interleaved)
    pre_width = "2I" if act.gated else "I"
    check_shapes(
        x=(x, "... H"),
        gate_up=(gate_up, f"E {pre_width} H"),
        down=(down, "E H I"),
        expert_ids=(expert_ids, "... K"),
        weights=(weights, "... K"),
        down_bias=(down_bias, "E H?"),
    )
    if gate_up.shape[1] != act.parts * down.shape[2] or gate_up.shape[0] == 0:
        raise ValueError(
            f"gate_up must have shape [E, {pre_width}, H] with E > 0 and I = {down.shape[2]} as in down, "
            f"got {list(gate_up.shape)}"
        )
    if gate_up_bias is not None:
        check_shapes(gate_up=(gate_up, f"E {pre_width} H"), gate_up_bias=(gate_up_bias, f"E {pre_width}"))
    check_dtype("expert_ids", expert_ids.dtype, INDICES)
    check_dtype("weights", weights.dtype, FLOATS)
    check_row_count("expert_ids", expert_ids.numel())
    if max_rows is not None and max_rows < 0:
        raise ValueError(f"max_rows must not be negative, got {max_rows}")
    x, *parameters = matmul_operands(
        x=x, gate_up=gate_up, down=down, gate_up_bias=gate_up_bias, down_bias=down_bias
    )
    inputs, ids = (as_matrix(x), as_matrix(weights), *parameters), as_matrix(expert_ids)
    rows = ids.numel() if max_rows is None else torch.sym_min(max_rows, ids.numel())
    trains = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
    backend, keep_pre = requested_backend(), trains and not low_memory
    if not (low_memory or observed(*inputs, ids)):
        out = EagerStep.apply(*inputs, (get_backend(backend, x.device, x.dtype), act, ids, rows, keep_pre))
    else:
        out = forward_op(*inputs, ids, rows, *to_op_arguments(act), keep_pre, low_memory, backend)[0]
    return out if x.dim() == 2 else out.view(x.shape)

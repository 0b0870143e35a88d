"""The experts' step: `experts` checks and names its tensors, `autograd` ties it in, `step` does the work."""

from torch import Tensor

from moe_kernels.experts.activations import ClampedSwiGLU, resolve_activation
from moe_kernels.experts.experts import Experts
from moe_kernels.experts.projection import GradientSink, LowRank, Projection

__all__ = ["Experts", "GradientSink", "LowRank", "Projection", "expert_ffn", "expert_ffn_sorted"]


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
    precision: str | None = None,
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
        precision: "fp8" runs all six matmuls in E4M3. Results and gradients keep their dtypes.

    Returns:
        A tensor like `x`.
    """
    projections = Projection(gate_up, gate_up_bias), Projection(down, down_bias)
    experts = Experts(*projections, resolve_activation(activation, interleaved), None, low_memory, precision)
    return experts.routed(x, expert_ids, weights, max_rows)


def expert_ffn_sorted(
    rows: Tensor,
    gate_up: Tensor,
    down: Tensor,
    group_ends: Tensor,
    weights: Tensor | None = None,
    *,
    activation: str | ClampedSwiGLU = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    low_memory: bool = False,
    max_rows: int | None = None,
    precision: str | None = None,
) -> Tensor:
    """`expert_ffn` on rows that are in expert order already. The arguments not listed here are the same.

    Args:
        rows: `[R, H]`.
        group_ends: `[E]` running totals of the rows per expert. Each is held between the one before it and R.
        weights: `[R]`, a factor for each row's result.

    Returns:
        `[R, H]`, with zeros past the last group, and past `max_rows`.
    """
    projections = Projection(gate_up, gate_up_bias), Projection(down, down_bias)
    experts = Experts(*projections, resolve_activation(activation, interleaved), None, low_memory, precision)
    return experts.sorted(rows, group_ends, weights, max_rows)

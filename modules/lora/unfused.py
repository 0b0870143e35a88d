"""The expert step as separate ops, for what no fused op can hold, such as an unknown gate."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from moe_kernels import grouped_matmul_slice_m, permute, unpermute
from moe_kernels.modules.lora.adapter import Adapter
from moe_kernels.modules.routing.slots import check_tokens
from moe_kernels.ops.checks import matmul_operands


class Projection(NamedTuple):
    """One of the experts' two linear maps, on rows in expert order."""

    weight: Tensor  # [E, out, in], any strides
    bias: Tensor | None  # [E, out]
    adapter: Adapter | None

    def __call__(self, rows: Tensor, group_ends: Tensor) -> Tensor:
        out = grouped_matmul_slice_m(rows, self.weight.mT, group_ends, bias=self.bias)
        return out if self.adapter is None else out + self.adapter(rows, group_ends)


def unfused_ffn(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    up: Projection,
    activation: Callable[[Tensor], Tensor],
    down: Projection,
    post_norm: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    """`expert_ffn` with any row-wise `activation`, and `post_norm(rows, their experts)` before the sum."""
    check_tokens(x, expert_ids, weights, up.weight)
    num_experts = up.weight.shape[0]
    rows, plan = permute(matmul_operands(x=x)[0], expert_ids, num_experts)
    rows = activation(up(rows, plan.group_ends))
    if down.bias is None and post_norm is None:
        # The rest is linear, so the weights can go in here, and backward need not keep the H-wide results.
        scale = weights.flatten().index_select(0, plan.order).to(rows.dtype)
        rows = rows * scale[:, None]
        return unpermute(down(rows, plan.group_ends), plan)
    rows = down(rows, plan.group_ends)
    if post_norm is not None:
        rows = post_norm(rows, expert_ids.flatten().index_select(0, plan.order).clamp(0, num_experts - 1))
    return unpermute(rows, plan, weights)

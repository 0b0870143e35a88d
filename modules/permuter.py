"""Tokens to their experts and back, for layers that run the experts themselves."""

from collections.abc import Sequence

from torch import Tensor, nn

from moe_kernels import permute, strided_cat, unpermute
from moe_kernels.backends.protocol import Plan
from moe_kernels.modules.settings import check_sizes
from moe_kernels.ops.checks import check_shapes


class TokenPermuter(nn.Module):
    """`permute` and `unpermute` for a fixed number of experts."""

    def __init__(self, num_experts: int) -> None:
        super().__init__()
        check_sizes(num_experts=num_experts)
        self.num_experts = num_experts

    def forward(self, x: Tensor, expert_ids: Tensor) -> tuple[Tensor, Plan]:
        """The `[T * K, H]` rows of `x [..., H]` in the order of `expert_ids [..., K]`, and their plan."""
        return permute(x, expert_ids, self.num_experts)

    def split(self, rows: Tensor, plan: Plan) -> tuple[Tensor, ...]:
        """One view of `rows` for each expert. Their sizes depend on data, so this waits for the device."""
        return rows.tensor_split(plan.group_ends.tolist())[:-1]

    def unpermute(self, rows: Tensor | Sequence[Tensor], plan: Plan, weights: Tensor | None = None) -> Tensor:
        """`[..., N]`: the sum of each token's rows, by `weights [..., K]` if given.

        Args:
            rows: `[T * K, N]`, or one `[rows of that expert, N]` tensor for each expert. The sizes in a
                list are compared with the plan, which waits for the device.
        """
        if isinstance(rows, Sequence) and isinstance(plan, Plan):
            rows = self._join(rows, plan)
        return unpermute(rows, plan, weights)  # type: ignore[arg-type]

    def _join(self, parts: Sequence[Tensor], plan: Plan) -> Tensor:
        if len(parts) != self.num_experts:
            raise ValueError(
                f"rows must hold one tensor for each of {self.num_experts} experts, got {len(parts)}"
            )
        check_shapes(**{f"rows[{e}]": (part, f"R{e} N") for e, part in enumerate(parts)})
        start = 0
        for e, (part, end) in enumerate(zip(parts, plan.group_ends.tolist(), strict=True)):
            if len(part) != end - start:
                raise ValueError(f"rows[{e}] must have that expert's {end - start} rows, got {len(part)}")
            start = end
        unrouted = parts[0].new_zeros(()).expand(len(plan.order) - start, parts[0].shape[1])
        return strided_cat([*parts, unrouted])

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}"

"""torchtitan's routed experts on our step, behind its own dispatchers and with its own parameters.

--override moe_kernels.modules.integrations.torchtitan.fused_experts
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import spmd_types as spmd
import torch
import torch_remat as remat
from torch import Tensor
from torchtitan.config import derive, override
from torchtitan.distributed.spmd_types import maybe_set_sparse_mesh
from torchtitan.models.common import activation as activations
from torchtitan.models.common.moe import RoutedExperts

from moe_kernels import ClampedSwiGLU
from moe_kernels.backends.activation import Activation
from moe_kernels.experts.activations import resolve_activation
from moe_kernels.experts.experts import Experts
from moe_kernels.experts.fp8 import check_precision
from moe_kernels.experts.projection import Projection

# The linears that are a weight and perhaps a bias. Another's `forward` would be skipped, such as LoRA's.
_PLAIN_LINEARS = ("GroupedLinear.Config", "GptOssGroupedLinear.Config")


class FusedRoutedExperts(RoutedExperts):
    """`RoutedExperts` with `w13`, the activation and `w2` as one step."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        """The options are `expert_ffn`'s."""

        low_memory: bool = False
        precision: str | None = None

    def __init__(self, config: Config) -> None:
        for linear in (config.w13, config.w2):
            kind = type(linear)
            if kind.__qualname__ not in _PLAIN_LINEARS or not kind.__module__.startswith(
                "torchtitan.models."
            ):
                raise TypeError(
                    f"fused_experts takes plain grouped linears, got {kind.__qualname__}: "
                    "leave out the override, or the transform that quantizes or adapts the experts"
                )
        check_precision(config.precision)
        super().__init__(config)
        self.low_memory, self.precision = config.low_memory, config.precision

    def forward(
        self,
        x_TD: Tensor,
        topk_scores_TK: Tensor,
        topk_expert_ids_TK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
        *,
        padding_mask_T: Tensor | None = None,
    ) -> Tensor:
        """The arguments keep torchtitan's names, by which it shards them. It computes padding tokens too."""
        routing = topk_scores_TK, topk_expert_ids_TK, num_local_tokens_per_expert_E
        rows, counts, metadata = self.token_dispatcher.dispatch(x_TD, *routing)
        group_ends = counts.cumsum(0, dtype=torch.int32)
        with maybe_set_sparse_mesh():
            # The step keeps what w13 keeps, so it takes w13's place in the policy for recomputation.
            name, recompute = (
                self.w13.remat_region_name("grouped_mm"),
                self.w13.remat_should_recompute("grouped_mm"),
            )
            out = remat.region(self.on_sorted, name, recompute=recompute)(rows, group_ends)
            if self.output_postprocess is not None:
                remat.recompute_needs_tensor(out)
                out = self.output_postprocess(out)
        return self.token_dispatcher.combine(out, metadata, x_TD)

    def on_sorted(self, rows: Tensor, group_ends: Tensor) -> Tensor:
        """The experts on `rows [R, H]`. Like torchtitan's own, they compute in bfloat16."""
        with spmd.no_typecheck():
            up, down, activation = _read(self.w13), _read(self.w2), _activation(self.activation_fn)
            experts = Experts(up, down, activation, low_memory=self.low_memory, precision=self.precision)
            out = experts.sorted(rows.bfloat16(), group_ends).type_as(rows)
        if spmd.is_type_checking():
            spmd.assert_type_like(out, rows)
        return out


@override(target=RoutedExperts.Config, exact=True, description="moe_kernels' fused expert step")
def fused_experts(config: RoutedExperts.Config, **options: Any) -> FusedRoutedExperts.Config:
    """The override. `options` are those of `FusedRoutedExperts.Config`."""
    return derive(config, FusedRoutedExperts.Config, **options)


def _read(linear: Any) -> Projection:
    """`w13` is `[E, 2, I, H]`, with the gate first."""
    bias = getattr(linear, "bias", None)
    return Projection(
        linear.weight.flatten(1, -2).bfloat16(), None if bias is None else bias.flatten(1).bfloat16()
    )


def _activation(function: Any) -> Activation | Callable[[Tensor], Tensor]:
    if type(function) is activations.SwiGLU:
        return resolve_activation("swiglu")
    if type(function) is activations.ClampedSwiGLU:
        return resolve_activation(ClampedSwiGLU(limit=function.limit, alpha=function.alpha, up_offset=1.0))
    return lambda pre: function(pre.unflatten(1, (2, pre.shape[1] // 2)))

"""The whole layer: a router, its experts, and perhaps a shared expert."""

import inspect
from typing import Any, Self

import torch
from torch import Tensor, nn

from moe_kernels import ClampedSwiGLU
from moe_kernels.modules.experts import GroupedExpertFFN, SharedExpert
from moe_kernels.modules.routing.router import TopKRouter
from moe_kernels.modules.routing.slots import NO_EXPERT, Routing, fill_padding, real_tokens, slots_per_expert
from moe_kernels.modules.routing.state import RouterState
from moe_kernels.modules.settings import check_sizes
from moe_kernels.modules.shards import keep_routing_weights
from moe_kernels.modules.upcycling import DenseWeights
from moe_kernels.ops.checks import INDICES, check_dtype, check_shapes
from moe_kernels.ops.permutation import as_matrix


class MoELayer(nn.Module):
    """A mixture of experts that stands wherever an MLP stood.

    Args:
        activation, low_memory, precision: as in `expert_ffn`.
        bias: give the experts' projections biases.
        shared_ffn_size: the width of an expert that every token goes through. Several shared experts are
            the same as one of their summed width.
        shared_gate: scale the shared expert's result by a learnt sigmoid gate.
        router: any module that maps `x` to a `Routing`; by default `TopKRouter` with its defaults.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_size: int,
        num_experts: int,
        top_k: int,
        *,
        activation: str | ClampedSwiGLU = "swiglu",
        bias: bool = False,
        shared_ffn_size: int = 0,
        shared_gate: bool = False,
        router: nn.Module | None = None,
        low_memory: bool = False,
        precision: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(hidden_size=hidden_size, num_experts=num_experts, top_k=top_k)
        check_sizes(shared_ffn_size=shared_ffn_size, least=0)
        if shared_gate and not shared_ffn_size:
            raise ValueError("shared_gate needs a shared expert, but shared_ffn_size is 0")
        if router is None:
            router = TopKRouter(hidden_size, num_experts, top_k, device=device, dtype=dtype)
        if not isinstance(router, nn.Module):
            raise TypeError(f"router must be an nn.Module, got {type(router).__name__}")
        _check_fit(router, top_k=top_k)
        self.hidden_size, self.num_experts, self.top_k = hidden_size, num_experts, top_k
        common: dict = {"activation": activation, "bias": bias, "device": device, "dtype": dtype}
        self.router = router
        self.experts = GroupedExpertFFN(
            hidden_size, ffn_size, num_experts, low_memory=low_memory, precision=precision, **common
        )
        self.shared = None
        if shared_ffn_size:
            self.shared = SharedExpert(hidden_size, shared_ffn_size, gate=shared_gate, **common)

    def __setattr__(self, name: str, value: Any) -> None:
        """`TopKRouter` keeps its own losses and counts. For any other router the layer does."""
        is_router = name == "router" and isinstance(value, nn.Module)
        if is_router:  # ids beyond the layer's experts would pass as "no expert"
            _check_fit(value, hidden_size=self.hidden_size, num_experts=self.num_experts)
        super().__setattr__(name, value)
        if is_router:
            device = next((parameter.device for parameter in value.parameters()), None)
            keeps_its_own = type(value).forward is TopKRouter.forward
            self.router_state = None if keeps_its_own else RouterState(self.num_experts, device)

    @classmethod
    def from_dense(cls, mlp: nn.Module, num_experts: int, top_k: int, **options: Any) -> Self:
        """Upcycle: a layer whose experts are all copies of `mlp`, and which starts out computing the same.

        Args:
            mlp: holds `nn.Linear`s named gate_proj, up_proj and down_proj; or two in the order they run,
                where a gated activation takes the first one's gate columns before its up columns.
            options: for the constructor. `activation` must be `mlp`'s, and the router's weights must sum to
                its `scale`. A shared expert starts out adding nothing.
        """
        dense = DenseWeights.of(mlp, options.get("activation", "swiglu"))
        hidden_size, ffn_size = dense.down.shape
        found: dict = {"bias": dense.has_bias, "device": dense.down.device, "dtype": dense.down.dtype}
        layer = cls(hidden_size, ffn_size, num_experts, top_k, **found | options)
        dense.fill(layer)
        return layer

    def reset_parameters(self) -> None:
        """Initialise every part, as after `to_empty`."""
        covered = [self] if self.shared is None else [self, *self.shared.children()]
        for module in self.modules():
            if module not in covered and hasattr(module, "reset_parameters"):
                module.reset_parameters()  # type: ignore[operator]

    def forward(self, x: Tensor, mask: Tensor | None = None, expert_ids: Tensor | None = None) -> Tensor:
        """A tensor like `x [..., H]`.

        Args:
            mask: `[...]`, False or 0 for padding, which gives zeros and enters no loss or count.
            expert_ids: `[..., K]`, ids recorded earlier for the router to replay.
        """
        real = real_tokens(x, mask)
        # TopKRouter and the experts skip padding by themselves.
        if self.shared is not None or self.router_state is not None:
            x = fill_padding(x, real)
        routing = self._route(x, mask, expert_ids)
        if self.router_state is not None:
            routing = self._enter(self.router_state, x, routing, real)
        keep_routing_weights(self.experts)
        if self.shared is None:
            return self.experts(x, *routing[:2])
        if getattr(self.experts, "dispatcher", None) is None:
            return fill_padding(self.experts(x, *routing[:2]) + self.shared(x), real)
        return fill_padding(self.experts(x, *routing[:2], self.shared), real)  # it runs while tokens travel

    def _route(self, x: Tensor, mask: Tensor | None, expert_ids: Tensor | None) -> Routing:
        options = {} if expert_ids is None else {"expert_ids": expert_ids}
        if mask is not None and (self.router_state is None or _takes_mask(self.router)):
            options["mask"] = mask
        routing = self.router(x, **options)
        if not isinstance(routing, Routing):
            raise TypeError(f"router must return a Routing, got {type(routing).__name__}")
        return routing

    def _enter(self, state: RouterState, x: Tensor, routing: Routing, real: Tensor | None) -> Routing:
        """Do for another router what `TopKRouter` does for itself."""
        ids, topk_weights, _, loss = routing
        check_shapes(x=(x, "... H"), expert_ids=(ids, "... K"), weights=(topk_weights, "... K"))
        check_dtype("expert_ids", ids.dtype, INDICES)
        if loss is not None and not (isinstance(loss, Tensor) and loss.dim() == 0):
            raise ValueError(f"the router's loss must be a scalar tensor, got {getattr(loss, 'shape', loss)}")
        ids = fill_padding(ids, real, NO_EXPERT)
        counts = slots_per_expert(as_matrix(ids), self.num_experts).sum(0)
        state.follow(ids.device)
        state.add_counts(counts, counts)
        return Routing(ids, topk_weights if loss is None else state.losses.add(topk_weights, loss))


def _check_fit(router: nn.Module, **sizes: int) -> None:
    for name, size in sizes.items():
        if getattr(router, name, size) != size:
            raise ValueError(f"router.{name} must be the layer's, {size}, got {getattr(router, name)}")


def _takes_mask(router: nn.Module) -> bool:
    parameters = inspect.signature(router.forward).parameters.values()
    return any(p.name == "mask" or p.kind is p.VAR_KEYWORD for p in parameters)

"""The router of the major MoE models: score the experts, choose some, weigh them, and take the losses."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_kernels.backends.routing import RouterConfig
from moe_kernels.modules.routing import losses, selection
from moe_kernels.modules.routing.scores import SCORES
from moe_kernels.modules.routing.slots import (
    NO_EXPERT,
    Routing,
    check_replayed_dtype,
    fill_padding,
    is_routed,
    per_slot,
    real_tokens,
    slots_per_expert,
    with_leading_axes,
)
from moe_kernels.modules.routing.state import RouterState
from moe_kernels.modules.settings import check_router
from moe_kernels.modules.shards import draw_uniform_
from moe_kernels.ops.checks import FLOATS, check_dtype, check_shapes
from moe_kernels.ops.permutation import as_matrix
from moe_kernels.ops.routing.fused import can_fuse, fused_routing
from moe_kernels.ops.routing.logits import router_logits
from moe_kernels.ops.routing.top_k import top_k


class TopKRouter(nn.Module):
    """Sends each token to `top_k` of `num_experts` experts. docs/routing.md has each model's settings.

    Args:
        score: "softmax", "sigmoid" or "sqrt_softplus" of the logits.
        normalize: make each token's weights sum to 1. With softmax this is the softmax after top-k.
        straight_through: with `top_k=1`, where normalised weights are constant, give them the gradient of
            their scores' logarithms, so that the task trains the router.
        scale: a factor for all weights.
        num_groups, top_groups: choose only within each token's `top_groups` best of `num_groups` groups.
        group_top_k: a group counts as the sum of this many of its highest scores.
        bias: learn a bias for the logits.
        jitter: in training, multiply the router's input by noise from `[1 - jitter, 1 + jitter]`.
        selection: "top_k"; "sinkhorn", which evens the scores out first, in training; or "expert_choice",
            in which each expert takes its `T * top_k / E` best tokens.
        round_to: in training, round each expert's rows to the nearest multiple of this.
        max_slots: with expert choice or rounding, the most experts per token; by default E, or `top_k + 2`.
        capacity_factor: drop what an expert gets beyond this multiple of the even load. None drops nothing.
        drop: an expert keeps its earliest tokens ("position") or those it weighs highest ("weight").
        balance_loss, sequence_balance_loss, global_balance_loss, z_loss: the losses' coefficients.
        bias_step, bias_rule: `update_balance` moves `selection_bias` by this much towards an even load
            ("sign"), or by this part of the way to the bias that would have made it even ("quantile").
        process_group: the ranks that share the global batch; by default all.

    Attributes:
        weight: `[E, H]`.
        selection_bias: `[E]` float32 buffer, added to the scores for the choice but not for the weights.
    """

    selection_bias: Tensor

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        *,
        score: str = "softmax",
        normalize: bool = True,
        straight_through: bool = True,
        scale: float = 1.0,
        num_groups: int = 1,
        top_groups: int = 1,
        group_top_k: int = 2,
        bias: bool = False,
        jitter: float = 0.0,
        selection: str = "top_k",
        round_to: int | None = None,
        max_slots: int | None = None,
        capacity_factor: float | None = None,
        drop: str = "position",
        balance_loss: float = 0.01,
        sequence_balance_loss: float = 0.0,
        global_balance_loss: float = 0.0,
        z_loss: float = 0.0,
        bias_step: float = 0.0,
        bias_rule: str = "sign",
        process_group: "dist.ProcessGroup | None" = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size, self.num_experts, self.top_k = hidden_size, num_experts, top_k
        self.score, self.normalize, self.scale, self.jitter = score, normalize, scale, jitter
        self.num_groups, self.top_groups, self.group_top_k = num_groups, top_groups, group_top_k
        self.selection, self.round_to, self.max_slots = selection, round_to, max_slots
        self.capacity_factor, self.drop = capacity_factor, drop
        self.balance_loss, self.sequence_balance_loss = balance_loss, sequence_balance_loss
        self.global_balance_loss, self.z_loss = global_balance_loss, z_loss
        self.bias_step, self.bias_rule, self.straight_through = bias_step, bias_rule, straight_through
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise TypeError(f"process_group must be a ProcessGroup, got {type(process_group).__name__}")
        # A group cannot be copied or pickled, but its name can.
        self._group_name = None if process_group is None else process_group.group_name
        check_router(self)
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(num_experts, device=device, dtype=dtype)) if bias else None
        self.register_buffer("selection_bias", torch.empty(num_experts, device=device, dtype=torch.float32))
        self._float32_bias = self.selection_bias.data
        self.router_state = RouterState(num_experts, device)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight as `nn.Linear` does, and zero the biases and counts."""
        draw_uniform_(self.weight, self.hidden_size**-0.5)
        if self.bias is not None:
            nn.init.zeros_(self.bias)
        nn.init.zeros_(self.selection_bias)
        self.router_state.reset_parameters()

    @property
    def process_group(self) -> "dist.ProcessGroup | None":
        """The ranks that share the global batch, or None in a single process."""
        if not (dist.is_available() and dist.is_initialized()):
            return None
        if self._group_name is None:
            return dist.group.WORLD
        return dist.distributed_c10d._resolve_process_group(self._group_name)

    def forward(self, x: Tensor, mask: Tensor | None = None, expert_ids: Tensor | None = None) -> Routing:
        """Route the tokens `x [..., H]`. Sequences run along the last axis before H.

        Args:
            mask: `[...]`, False or 0 for padding, which gets no expert and enters no loss or count.
            expert_ids: `[..., K]` to replay in place of a choice. The weights are computed afresh.
        """
        weight, state = self.weight, self.router_state
        check_shapes(weight=(weight, "E H"), x=(x, "... H"))
        check_dtype("x", x.dtype, FLOATS)
        real = real_tokens(x, mask)
        real = None if real is None else as_matrix(real)
        if expert_ids is not None:
            check_shapes(x=(x, "... H"), expert_ids=(expert_ids, "... K"))
            check_replayed_dtype(expert_ids.dtype, self.num_experts)
            expert_ids = fill_padding(as_matrix(expert_ids).long(), real, NO_EXPERT)
        self.follow(x.device)

        rows = fill_padding(as_matrix(x), real)
        if self.training and self.jitter:
            rows = rows.addcmul(rows, torch.empty_like(rows).uniform_(-self.jitter, self.jitter))
        if expert_ids is None and self._is_plain() and can_fuse(rows, weight, self._slots()):
            config = self._config(x.shape[:-1])
            routed, logits = fused_routing(rows, weight, self.bias, self.selection_bias, real, config)
            ids, topk_weights, counts, loss, _ = routed
            chosen = counts[0]
            state.add_counts(chosen, counts[1] if config.round_to else chosen)
            terms = [loss] if self.balance_loss or self.sequence_balance_loss or self.z_loss else []
        else:
            logits = router_logits(rows, weight)
            logits = logits if self.bias is None else logits + self.bias
            ids, topk_weights, terms = self._route(logits, real, expert_ids, x.shape[:-1])
        if terms:
            topk_weights = state.losses.add(topk_weights, sum(terms[1:], terms[0]))
        return Routing(*(with_leading_axes(t, x) for t in (ids, topk_weights, logits)))

    def _is_plain(self) -> bool:
        """The settings are those that `fused_routing` covers."""
        choice = self.score != "sqrt_softplus" and self.selection == "top_k" and self.bias_rule == "sign"
        return choice and self.capacity_factor is None and not self.global_balance_loss

    def _slots(self) -> int:
        """The most experts that top-k, and rounding where it applies, give a token."""
        rounds = self.training and self.round_to
        return min(self.max_slots or self.top_k + 2, self.num_experts) if rounds else self.top_k

    def _config(self, shape: torch.Size) -> RouterConfig:
        return RouterConfig(
            top_k=int(self.top_k),
            slots=int(self._slots()),
            sigmoid=self.score == "sigmoid",
            normalize=bool(self.normalize),
            straight_through=bool(self.straight_through and self.top_k == 1),
            scale=float(self.scale),
            num_groups=int(self.num_groups),
            top_groups=int(self.top_groups),
            group_top_k=int(self.group_top_k),
            round_to=int(self.round_to or 0) if self.training else 0,
            balance_loss=float(self.balance_loss),
            sequence_balance_loss=float(self.sequence_balance_loss),
            z_loss=float(self.z_loss),
            sequences=max(math.prod(shape[:-1]), 1) if self.sequence_balance_loss else 1,
        )

    def _route(
        self, logits: Tensor, real: Tensor | None, replayed: Tensor | None, shape: torch.Size
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The general path: the ids, the weights and the weighted losses."""
        experts, scores, state = self.num_experts, SCORES[self.score].value(logits), self.router_state
        tokens = logits.new_full((), logits.shape[0], dtype=torch.int64) if real is None else real.sum()
        rounds, drops = self.training and self.round_to, self.capacity_factor is not None
        if replayed is None or rounds or drops or (self.training and self.bias_rule == "quantile"):
            chosen, ids = self._choose(logits.detach(), scores.detach(), real, tokens)
        if replayed is not None:
            # Ids do not show what was dropped, so the router's own choice stands in for it.
            refill = drops and ids.shape == replayed.shape
            ids = torch.where(is_routed(replayed, experts), replayed, ids) if refill else replayed
            chosen = chosen if rounds else ids
        complete = real is None and replayed is None and ids is chosen and self.selection != "expert_choice"
        topk_weights = self._weigh(logits, scores, ids, None if complete else is_routed(ids, experts))
        if self.capacity_factor is not None:
            capacity = selection.share(tokens, self.top_k * self.capacity_factor, experts)
            priority = topk_weights.detach() if self.drop == "weight" else None
            ids = selection.drop_overflow(ids, experts, capacity, priority) if replayed is None else replayed
            topk_weights = fill_padding(topk_weights, is_routed(ids, experts))

        slots = slots_per_expert(chosen, experts)
        counts = slots.sum(0)
        state.add_counts(counts, counts if ids is chosen else slots_per_expert(ids, experts).sum(0))
        terms = []
        if self.balance_loss or self.sequence_balance_loss or self.global_balance_loss:
            probs = fill_padding(self._probabilities(logits, scores), real)
        if self.balance_loss:
            terms.append(self.balance_loss * losses.balance(probs.sum(0), counts, tokens))
        if self.sequence_balance_loss:
            terms.append(self.sequence_balance_loss * losses.sequence_balance(probs, slots, real, shape))
        if self.global_balance_loss:
            group = None if self.process_group is None else self.process_group.group_name
            terms.append(self.global_balance_loss * state.global_balance(probs.sum(0), counts, tokens, group))
        if self.z_loss:
            terms.append(self.z_loss * losses.z_loss(fill_padding(logits.logsumexp(1, True), real), tokens))
        return ids, topk_weights, terms

    def _choose(
        self, logits: Tensor, scores: Tensor, real: Tensor | None, tokens: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The ids before and after token rounding."""
        experts, k = self.num_experts, self.top_k
        if self.selection == "expert_choice":
            slots = min(self.max_slots or experts, experts)
            ids = selection.choose_tokens(scores, selection.share(tokens, k, experts), slots, real)
            return ids, ids
        keys = selection.sinkhorn(logits, real) if self.training and self.selection == "sinkhorn" else scores
        if self.training and self.bias_rule == "quantile":
            self.router_state.add_target(
                selection.even_bias(keys, self.selection_bias, k, real, tokens), tokens
            )
        keys = keys + self.selection_bias
        if self.top_groups < self.num_groups:
            keys = selection.limit_to_groups(keys, self.num_groups, self.top_groups, self.group_top_k)
        ids = fill_padding(top_k(keys, k), real, NO_EXPERT)
        if not (self.training and self.round_to):
            return ids, ids
        probs = self._probabilities(logits, scores)
        return ids, selection.round_to_tiles(probs, ids, self.round_to, self._slots(), real, tokens)

    def _probabilities(self, logits: Tensor, scores: Tensor) -> Tensor:
        return scores if self.score == "softmax" else SCORES[self.score].log(logits).softmax(1)

    def _weigh(self, logits: Tensor, scores: Tensor, ids: Tensor, routed: Tensor | None) -> Tensor:
        """The slots' weights. Those that `routed` leaves out get 0."""
        ids = fill_padding(ids, routed)
        if not self.normalize:
            shares = per_slot(scores, ids)
        else:
            logs = SCORES[self.score].log(per_slot(logits, ids))
            shares = fill_padding(logs, routed, torch.finfo(logs.dtype).min).softmax(1)
            if self.straight_through and 1 in (self.top_k, ids.shape[1]):
                logs = logs - logits.logsumexp(1, True) if self.score == "softmax" else logs
                shares = shares.detach() * (1 + (logs - logs.detach()).nan_to_num())
        return fill_padding(shares if self.scale == 1 else shares * self.scale, routed)

    def follow(self, device: torch.device) -> None:
        """Catch up with wrappers that move or cast parameters and buffers behind the module's back."""
        self.router_state.follow(device)
        if self.selection_bias.dtype != torch.float32:
            self._restore_bias()

    def _restore_bias(self) -> None:
        """Undo a cast of the selection bias: in 16 bits its small steps would be rounded away.

        FSDP casts a buffer by replacing its `.data`, whose memory `_float32_bias` shares and keeps.
        """
        cast, exact = self.selection_bias, self._float32_bias
        if cast.dtype != torch.float32:
            with torch.inference_mode(False):
                exact = cast.float() if exact.is_meta else exact.to(cast.device)
                self.selection_bias = torch.where(exact.to(cast.dtype) == cast, exact, cast.float())
        self._float32_bias = self.selection_bias.data

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "selection_bias" and value.dtype == torch.float32:  # as transformers' loader sets it
            self._float32_bias = value.data

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._restore_bias()
        super()._apply(fn, recurse)
        self._restore_bias()
        return self

    def _save_to_state_dict(self, *arguments: Any, **options: Any) -> None:
        self._restore_bias()
        super()._save_to_state_dict(*arguments, **options)

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        self._restore_bias()
        super()._load_from_state_dict(*arguments, **options)
        self.selection_bias = self.selection_bias.float()  # `assign=True` brings the checkpoint's dtype
        self._restore_bias()
        self.router_state.follow(self.selection_bias.device)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, num_experts={self.num_experts}, top_k={self.top_k}, score={self.score!r}"

"""The router of the major MoE models: score the experts, choose some, weigh them, and take the losses."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_kernels.modules.routing import losses, selection
from moe_kernels.modules.routing.ledger import Ledger
from moe_kernels.modules.routing.scores import SCORES
from moe_kernels.modules.routing.slots import (
    NO_EXPERT,
    Routing,
    fill_padding,
    is_routed,
    per_slot,
    real_tokens,
    slots_per_expert,
    with_leading_axes,
)
from moe_kernels.modules.settings import check_router
from moe_kernels.ops.checks import FLOATS, INDICES, check_dtype, check_shapes
from moe_kernels.ops.permutation import as_matrix
from moe_kernels.ops.routing.logits import router_logits
from moe_kernels.ops.routing.softmax import Settings, can_fuse, softmax_routing
from moe_kernels.ops.routing.top_k import top_k


class TopKRouter(nn.Module):
    """Sends each token to `top_k` of `num_experts` experts. docs/routing.md has each model's settings.

    Args:
        score: "softmax", "sigmoid" or "sqrt_softplus" of the logits.
        normalize: make each token's weights sum to 1. With softmax this is the softmax after top-k.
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
        self.bias_step, self.bias_rule = bias_step, bias_rule
        if process_group is not None and not isinstance(process_group, dist.ProcessGroup):
            raise TypeError(f"process_group must be a ProcessGroup, got {type(process_group).__name__}")
        # A group cannot be copied or pickled, but its name can.
        self._group_name = None if process_group is None else process_group.group_name
        check_router(self)
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(num_experts, device=device, dtype=dtype)) if bias else None
        self.register_buffer("selection_bias", torch.empty(num_experts, device=device, dtype=torch.float32))
        self.ledger = Ledger(num_experts, device)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight as `nn.Linear` does, and zero the biases and counts."""
        nn.init.uniform_(self.weight, -(self.hidden_size**-0.5), self.hidden_size**-0.5)
        if self.bias is not None:
            nn.init.zeros_(self.bias)
        nn.init.zeros_(self.selection_bias)
        self.ledger.reset_parameters()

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
        weight, ledger = self.weight, self.ledger
        check_shapes(weight=(weight, "E H"), x=(x, "... H"))
        check_dtype("x", x.dtype, FLOATS)
        real = real_tokens(x, mask)
        real = None if real is None else as_matrix(real)
        if expert_ids is not None:
            check_shapes(x=(x, "... H"), expert_ids=(expert_ids, "... K"))
            check_dtype("expert_ids", expert_ids.dtype, (torch.uint8, torch.int16, *INDICES))
            expert_ids = fill_padding(as_matrix(expert_ids).long(), real, NO_EXPERT)
        ledger.follow(x.device)

        rows = fill_padding(as_matrix(x), real)
        if self.training and self.jitter:
            rows = rows.addcmul(rows, torch.empty_like(rows).uniform_(-self.jitter, self.jitter))
        if expert_ids is None and self._is_plain() and can_fuse(x, self.num_experts, self.top_k):
            settings = Settings(int(self.top_k), self.normalize, self.scale, self.balance_loss, self.z_loss)
            ids, weights, counts, loss, logits = softmax_routing(
                rows, weight, self.bias, self.selection_bias, real, ledger.losses.grad, settings
            )
            ledger.add_counts(counts, counts)
            if self.balance_loss or self.z_loss:
                ledger.losses.enter_tied(loss, self.training)
        else:
            logits = router_logits(rows, weight)
            logits = logits if self.bias is None else logits + self.bias
            ids, weights, terms = self._route(logits, real, expert_ids, x.shape[:-1])
            if terms:
                weights = ledger.losses.enter(weights, sum(terms[1:], terms[0]), self.training)
        return Routing(*(with_leading_axes(t, x) for t in (ids, weights, logits)))

    def _is_plain(self) -> bool:
        """The settings are those that `softmax_routing` covers."""
        choice = self.score, self.selection, self.top_groups, self.bias_rule
        extras = self.round_to, self.capacity_factor, self.sequence_balance_loss, self.global_balance_loss
        return choice == ("softmax", "top_k", self.num_groups, "sign") and not any(extras)

    def _route(
        self, logits: Tensor, real: Tensor | None, replayed: Tensor | None, shape: torch.Size
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The general path: the ids, the weights and the weighted losses."""
        experts, scores = self.num_experts, SCORES[self.score].value(logits)
        tokens = logits.new_full((), logits.shape[0], dtype=torch.int64) if real is None else real.sum()
        if replayed is None:
            chosen, ids = self._choose(logits.detach(), scores.detach(), real, tokens)
        else:
            chosen = ids = replayed
        complete = real is None and replayed is None and ids is chosen and self.selection != "expert_choice"
        weights = self._weigh(logits, scores, ids, None if complete else is_routed(ids, experts))
        if self.capacity_factor is not None and replayed is None:
            capacity = selection.share(tokens, self.top_k * self.capacity_factor, experts)
            priority = weights.detach() if self.drop == "weight" else None
            ids = selection.drop_overflow(ids, experts, capacity, priority)
            weights = weights.masked_fill(ids == NO_EXPERT, 0)

        slots = slots_per_expert(chosen, experts)
        counts = slots.sum(0)
        self.ledger.add_counts(counts, counts if ids is chosen else slots_per_expert(ids, experts).sum(0))
        terms = []
        if self.balance_loss or self.sequence_balance_loss or self.global_balance_loss:
            probs = fill_padding(self._probabilities(logits, scores), real)
        if self.balance_loss:
            terms.append(self.balance_loss * losses.balance(probs.sum(0), counts, tokens))
        if self.sequence_balance_loss:
            terms.append(self.sequence_balance_loss * losses.sequence_balance(probs, slots, real, shape))
        if self.global_balance_loss:  # ranks need not evaluate in step, so only training communicates
            pooled = self.ledger.pool(counts) if self.training else counts
            group = self.process_group if self.training else None
            loss = losses.global_balance(probs.sum(0), pooled, tokens, group)
            terms.append(self.global_balance_loss * loss)
        if self.z_loss:
            terms.append(self.z_loss * losses.z_loss(fill_padding(logits.logsumexp(1, True), real), tokens))
        return ids, weights, terms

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
            self.ledger.add_target(selection.even_bias(keys, self.selection_bias, k, real, tokens), tokens)
        keys = keys + self.selection_bias
        if self.top_groups < self.num_groups:
            keys = selection.limit_to_groups(keys, self.num_groups, self.top_groups, self.group_top_k)
        ids = fill_padding(top_k(keys, k), real, NO_EXPERT)
        if not (self.training and self.round_to):
            return ids, ids
        probs, slots = self._probabilities(logits, scores), min(self.max_slots or k + 2, experts)
        return ids, selection.round_to_tiles(probs, ids, self.round_to, slots, real, tokens)

    def _probabilities(self, logits: Tensor, scores: Tensor) -> Tensor:
        return scores if self.score == "softmax" else SCORES[self.score].log(logits).softmax(1)

    def _weigh(self, logits: Tensor, scores: Tensor, ids: Tensor, routed: Tensor | None) -> Tensor:
        """The slots' weights. Those that `routed` leaves out get 0."""
        ids = fill_padding(ids, routed)
        if self.normalize:
            logs = SCORES[self.score].log(per_slot(logits, ids))
            weights = fill_padding(logs, routed, torch.finfo(logs.dtype).min).softmax(1)
        else:
            weights = per_slot(scores, ids)
        return fill_padding(weights if self.scale == 1 else weights * self.scale, routed)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Casts leave the selection bias alone: in 16 bits its small steps would be rounded away."""
        before = self.selection_bias
        super()._apply(fn, recurse)
        if self.selection_bias.dtype != torch.float32:
            self.selection_bias = before.to(self.selection_bias.device, torch.float32)
        return self

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self.selection_bias = self.selection_bias.float()  # `assign=True` brings the checkpoint's dtype

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, num_experts={self.num_experts}, top_k={self.top_k}, score={self.score!r}"

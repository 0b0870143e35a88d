"""`Exchange` for a compiled graph: on functional collectives, with no state, for a padded route."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moe_kernels.backends import requested_backend
from moe_kernels.modules.parallel.cargo import Cargo, stand_in
from moe_kernels.modules.parallel.route import Route
from moe_kernels.ops.permutation import combine_op, gather_op, restore_shape

collectives = torch.ops._c10d_functional  # those that a compiler can trace


class _Start(torch.autograd.Function):
    """Start an all-to-all, whose gradient is waited for here. With `stays`, only the gradient travels."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, splits: list[int], group: str, stays: bool) -> Tensor:
        return (
            stand_in(rows, len(rows)) if stays else collectives.all_to_all_single(rows, splits, splits, group)
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:  # type: ignore[override]
        return collectives.wait_tensor(grad), None, None, None


class _Finish(torch.autograd.Function):
    """Wait for an all-to-all, whose gradient starts from here."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, splits: list[int], group: str, stays: bool) -> Tensor:
        ctx.splits, ctx.group = splits, group
        return stand_in(rows, len(rows)) if stays else collectives.wait_tensor(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:  # type: ignore[override]
        return (
            collectives.all_to_all_single(grad.contiguous(), ctx.splits, ctx.splits, ctx.group),
            None,
            None,
            None,
        )


class TracedExchange:
    """Has the methods of `Exchange`. Each tensor travels by itself, and autograd does the rest."""

    def __init__(self, cargo: Cargo, group: dist.ProcessGroup) -> None:
        self._cargo, self._group = cargo, group.group_name
        self._stays = [bool(cargo.cast)] + [False] * (2 + len(cargo.cast))
        self._replies: list[Tensor] = []

    def send(self, route: Route) -> None:
        self._route = route
        maps = route.tokens, route.tokens, route.inverse, requested_backend()
        packed = [gather_op(tensor, None, *maps) for tensor in (*self._cargo[:3], *self._cargo.cast)]
        by_chunk = zip(*(rows.split([sum(sent) for sent in route.sent]) for rows in packed), strict=True)
        self._arriving = [self._each(_Start, chunk, parts) for chunk, parts in enumerate(by_chunk)]

    def receive(self, chunk: int) -> Cargo:
        x, topk_weights, ids, *cast = self._each(_Finish, chunk, self._arriving[chunk])
        return Cargo(x, topk_weights, ids, tuple(cast))

    def reply(self, chunk: int, results: Tensor) -> None:
        self._replies.append(_Start.apply(results, self._route.sent[chunk], self._group, False))

    def collect(self, shape: torch.Size) -> Tensor:
        replies = zip(self._replies, self._route.sent, strict=True)
        rows = torch.cat([_Finish.apply(rows, sent, self._group, False) for rows, sent in replies])
        tokens, inverse = self._route.tokens, self._route.inverse
        return restore_shape(combine_op(rows, None, tokens, tokens, inverse, requested_backend()), shape)

    def _each(self, stage: Any, chunk: int, parts: Sequence[Tensor]) -> list[Tensor]:
        peers = self._route.sent[chunk], self._group
        return [stage.apply(rows, *peers, stays) for rows, stays in zip(parts, self._stays, strict=True)]

"""`Exchange` for a compiled graph: on functional collectives, with no state, for a padded route."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moe_kernels.backends import requested_backend
from moe_kernels.modules.parallel.exchange import Cargo, stand_in
from moe_kernels.modules.parallel.route import Route
from moe_kernels.ops.permutation import combine_op, gather_op, restore_shape

_collectives = torch.ops._c10d_functional


class _Start(torch.autograd.Function):
    """Start an all-to-all, whose gradient is waited for here. With `stays`, only the gradient travels."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, splits: list[int], group: str, stays: bool) -> Tensor:
        return (
            stand_in(rows, len(rows))
            if stays
            else _collectives.all_to_all_single(rows, splits, splits, group)
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:  # type: ignore[override]
        return _collectives.wait_tensor(grad), None, None, None


class _Finish(torch.autograd.Function):
    """Wait for an all-to-all, whose gradient starts from here."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, splits: list[int], group: str, stays: bool) -> Tensor:
        ctx.splits, ctx.group = splits, group
        return stand_in(rows, len(rows)) if stays else _collectives.wait_tensor(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:  # type: ignore[override]
        return (
            _collectives.all_to_all_single(grad.contiguous(), ctx.splits, ctx.splits, ctx.group),
            None,
            None,
            None,
        )


class TracedExchange:
    """Has the methods of `Exchange`."""

    def __init__(self, cargo: Cargo, route: Route, group: dist.ProcessGroup) -> None:
        self._route, self._peers = route, (route.sent[0], group.group_name)
        self._stays = [bool(cargo.cast), False] + [False] * len(cargo.cast)
        maps = route.tokens, route.tokens, route.inverse, requested_backend()
        packed = [gather_op(tensor, None, *maps) for tensor in (cargo.x, cargo.choices, *cargo.cast)]
        self._arriving = [
            [_Start.apply(rows, *self._peers, stays) for rows, stays in zip(chunk, self._stays, strict=True)]
            for chunk in zip(*(rows.chunk(len(route.sent)) for rows in packed), strict=True)
        ]
        self._replies: list[Tensor] = []

    def receive(self, chunk: int) -> Cargo:
        arriving = zip(self._arriving[chunk], self._stays, strict=True)
        x, choices, *cast = (_Finish.apply(rows, *self._peers, stays) for rows, stays in arriving)
        return Cargo(x, choices, cast)

    def reply(self, chunk: int, results: Tensor) -> None:
        self._replies.append(_Start.apply(results, *self._peers, False))

    def collect(self, shape: torch.Size) -> Tensor:
        rows = torch.cat([_Finish.apply(rows, *self._peers, False) for rows in self._replies])
        tokens, inverse = self._route.tokens, self._route.inverse
        return restore_shape(combine_op(rows, None, tokens, tokens, inverse, requested_backend()), shape)

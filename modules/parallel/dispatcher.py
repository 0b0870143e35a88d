"""The dispatcher that takes tokens to the ranks that hold their experts, and brings the results back."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from moe_kernels.backends.protocol import sum_dtype
from moe_kernels.backends.transfers import Peers
from moe_kernels.experts.experts import Experts
from moe_kernels.experts.projection import GradientSink, LowRank, Projection
from moe_kernels.modules.parallel.cargo import Cargo
from moe_kernels.modules.parallel.exchange import Exchange
from moe_kernels.modules.parallel.late import LateGradients
from moe_kernels.modules.parallel.route import Route, exact_route, padded_route
from moe_kernels.modules.parallel.traced import TracedExchange
from moe_kernels.modules.shards import is_sharded, local
from moe_kernels.ops.library import observed
from moe_kernels.ops.permutation import as_matrix

Shared = Callable[[Tensor], Tensor] | None


@dataclass(frozen=True)
class AllToAll:
    """The fields are `expert_parallel`'s arguments. Every rank of the mesh makes each call."""

    mesh: DeviceMesh
    chunks: int = 1
    rows_per_peer: int | None = None

    def __call__(
        self, experts: Experts, x: Tensor, expert_ids: Tensor, topk_weights: Tensor, shared: Shared = None
    ) -> Tensor:
        """`experts.routed` for weights that are DTensors, plus `shared(x)`, run while tokens travel."""
        if self.rows_per_peer is None:
            return self._round_trip_untraced(experts, x, expert_ids, topk_weights, shared)
        return self._round_trip(experts, x, expert_ids, topk_weights, shared)

    def _round_trip(
        self, experts: Experts, x: Tensor, expert_ids: Tensor, topk_weights: Tensor, shared: Shared
    ) -> Tensor:
        group, count = self.mesh.get_group(), experts.up.weight.shape[0]
        ranks = group.size()
        first = group.rank() * (count // ranks)
        up, down = self._own(experts.up, ranks), self._own(experts.down, ranks)
        experts = experts._replace(up=up, down=down)
        dtype = experts.check(x, expert_ids, topk_weights)  # so a mistake is raised on the rank that made it

        tokens, ids = as_matrix(x).to(dtype), as_matrix(expert_ids)
        weights, numbers = as_matrix(topk_weights).to(sum_dtype(dtype)), ids.clamp(-1, count).int() + 1
        cargo = Cargo(tokens, weights, numbers, experts.cast_tokens(tokens))
        peers = Peers(count, ranks, self.chunks, self.rows_per_peer or 0)
        exchange: Exchange | TracedExchange
        if torch.compiler.is_compiling():
            exchange = TracedExchange(cargo, group)
        else:
            exchange = Exchange(cargo, group, late := LateGradients())
            if not observed(tokens):  # a policy for selective checkpointing must see the step's op
                experts = experts._replace(up=late.watch("up", up), down=late.watch("down", down))
        route = self._route(experts, cargo, ids, peers, group)

        exchange.send(route)
        extra = None if shared is None else shared(x)
        for chunk, max_rows in enumerate(route.slots):
            rows, weights, ids, cast = exchange.receive(chunk)
            own_ids = ids - (first + 1)  # those of other ranks fall out of range, and mean "no expert"
            exchange.reply(chunk, experts.routed(rows, own_ids, weights, max_rows, cast))
        out = exchange.collect(x.shape)
        return out if extra is None else out + extra

    _round_trip_untraced = torch.compiler.disable(_round_trip)  # the number of rows depends on the data

    def _route(self, experts: Experts, cargo: Cargo, ids: Tensor, peers: Peers, group: ProcessGroup) -> Route:
        needs = [torch.is_grad_enabled() and t.requires_grad for t in (cargo.x, cargo.topk_weights)]
        if self.rows_per_peer is None:
            return exact_route(ids, peers, any(needs), group)
        if not torch.compiler.is_compiling():  # the host cannot ask the others, so any backward returns both
            needs = [any(needs) or (torch.is_grad_enabled() and _trains(experts))] * 2
        return padded_route(ids, peers, needs, group)

    def _own(self, projection: Projection, ranks: int) -> Projection:
        """This rank's experts.

        An expert sees every rank's loss, so it gets their sum where data parallelism takes the mean. The sink
        divides that.
        """
        weight, bias, adapter, _ = projection
        if not is_sharded(weight):
            raise TypeError("an expert weight is no longer a DTensor: load whole weights before sharding")
        if adapter is not None:
            adapter = LowRank(self._own_factor(adapter.a), self._own_factor(adapter.b))
        sink = GradientSink(factor=1 / ranks)
        return Projection(local(weight), None if bias is None else local(bias), adapter, sink)

    def _own_factor(self, factor: Tensor) -> Tensor:
        """PEFT's adapters are whole on every rank. Backward gathers their gradients, so they stay equal."""
        if not is_sharded(factor):
            factor = DTensor.from_local(factor, self.mesh, run_check=False).redistribute(
                placements=[Shard(0)]
            )
        return local(factor)


def _trains(experts: Experts) -> bool:
    tensors = [t for p in (experts.up, experts.down) for t in (p.weight, p.bias, *(p.adapter or ()))]
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)

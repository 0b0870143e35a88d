"""The dispatcher that takes tokens to the ranks that hold their experts, and brings the results back."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from moe_kernels.backends.protocol import sum_dtype
from moe_kernels.experts.experts import Experts
from moe_kernels.experts.projection import GradientSink, LowRank, Projection
from moe_kernels.modules.parallel.exchange import Cargo, Exchange
from moe_kernels.modules.parallel.late import LateGradients
from moe_kernels.modules.parallel.route import exact_route, owners, padded_route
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
        count, ranks = experts.up.weight.shape[0], self.mesh.size()
        first = self.mesh.get_local_rank() * (count // ranks)
        experts = experts._replace(up=self._own(experts.up), down=self._own(experts.down))
        dtype = experts.check(x, expert_ids, topk_weights)  # so a mistake is raised on the rank that made it

        # Ids count from 1, as a padding row is all zeros. As floats they are exact up to 2^24.
        ids, wide = as_matrix(expert_ids), sum_dtype(dtype)
        choices = torch.cat([ids.clamp(-1, count).to(wide) + 1, as_matrix(topk_weights).to(wide)], dim=1)
        tokens = as_matrix(x).to(dtype)
        cargo = Cargo(tokens, choices, experts.cast_tokens(tokens))
        experts, exchange, slots = self._send(experts, cargo, owners(ids, count, ranks))
        extra = None if shared is None else shared(x)
        for chunk, max_rows in enumerate(slots):
            rows, choices, cast = exchange.receive(chunk)
            ids, weights = choices.tensor_split(2, dim=1)
            own_ids = ids.int() - (first + 1)  # those of other ranks fall out of range, and mean "no expert"
            exchange.reply(chunk, experts.routed(rows, own_ids, weights, max_rows, tuple(cast)))
        out = exchange.collect(x.shape)
        return out if extra is None else out + extra

    _round_trip_untraced = torch.compiler.disable(_round_trip)  # the number of rows depends on the data

    def _send(
        self, experts: Experts, cargo: Cargo, targets: Tensor
    ) -> tuple[Experts, Exchange | TracedExchange, list[int | None]]:
        """Start the tokens off. Returns the experts to run, the exchange, and each chunk's `max_rows`."""
        group, traced = self.mesh.get_group(), torch.compiler.is_compiling()
        needs = [torch.is_grad_enabled() and tensor.requires_grad for tensor in (cargo.x, cargo.choices)]
        if self.rows_per_peer is None:
            route = exact_route(targets, self.chunks, any(needs), group)
        elif traced:
            route = padded_route(targets, self.chunks, self.rows_per_peer, needs[0] + 2 * needs[1], group)
            return experts, TracedExchange(cargo, route, group), route.slots
        else:  # the host cannot ask the other ranks, so any backward pass returns all gradients
            trains = any(needs) or (torch.is_grad_enabled() and _trains(experts))
            route = padded_route(targets, self.chunks, self.rows_per_peer, 3 * trains, group)
        late = LateGradients()
        if not observed(cargo.x):  # a policy for selective checkpointing must see the step's op
            experts = experts._replace(up=late.watch("up", experts.up), down=late.watch("down", experts.down))
        return experts, Exchange(cargo, route, group, late), route.slots

    def _own(self, projection: Projection) -> Projection:
        """This rank's experts.

        An expert sees every rank's loss, so it gets their sum where data parallelism takes the mean. The sink
        divides that.
        """
        weight, bias, adapter, _ = projection
        if not is_sharded(weight):
            raise TypeError("an expert weight is no longer a DTensor: load whole weights before sharding")
        if adapter is not None:
            adapter = LowRank(self._own_factor(adapter.a), self._own_factor(adapter.b))
        sink = GradientSink(factor=1 / self.mesh.size())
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

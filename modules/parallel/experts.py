"""`GroupedExpertFFN` with its experts spread over the ranks of a mesh."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from moe_kernels import expert_ffn
from moe_kernels.modules.experts import GroupedExpertFFN
from moe_kernels.modules.parallel.dispatch import Dispatch
from moe_kernels.modules.routing.slots import check_tokens
from moe_kernels.ops.checks import matmul_operands
from moe_kernels.ops.permutation import as_matrix


class ShardedExperts(GroupedExpertFFN):
    """The class that `expert_parallel` gives a `GroupedExpertFFN`, once its parameters are DTensors."""

    mesh: DeviceMesh

    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """This rank's shards."""
        gate_up, down, *biases = super().tensors()
        gate_up_bias, down_bias = (None if bias is None else self._local(bias) for bias in biases)
        return self._local(gate_up), self._local(down), gate_up_bias, down_bias

    def _local(self, parameter: Tensor) -> Tensor:
        if not isinstance(parameter, DTensor):
            raise TypeError("an expert weight is no longer a DTensor: load whole weights before sharding")
        local, ranks = parameter.to_local(), self.mesh.size()
        if local.grad_fn is not None and ranks > 1:
            # An expert sees every rank's loss, so it gets their sum where data parallelism takes the mean.
            local.register_hook(lambda grad: grad.div_(ranks))
        return local

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Draw each shard from a stream of its own, or ranks with one seed would hold the same experts."""
        weight = self.down_proj
        assert isinstance(weight, DTensor)
        if weight.is_meta:
            return
        shard = 0
        for axis, placement in enumerate(weight.placements):
            if not placement.is_replicate():
                shard = shard * weight.device_mesh.size(axis) + weight.device_mesh.get_local_rank(axis)
        where = "cpu" if generator is None else generator.device
        seed = int(torch.randint(2**62, (), generator=generator, device=where))
        super().reset_parameters(torch.Generator(weight.device).manual_seed(seed + shard))

    @torch.compiler.disable  # the number of rows depends on the data
    def forward(
        self, x: Tensor, expert_ids: Tensor, weights: Tensor, shared: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """As `GroupedExpertFFN`, plus `shared(x)`, run while the tokens travel. Every rank calls it."""
        gate_up, down, gate_up_bias, down_bias = self.tensors()
        # Checked before anything is sent, so that a mistake is raised on the rank that made it.
        check_tokens(x, expert_ids, weights, gate_up)
        tokens, _ = matmul_operands(x=as_matrix(x), down_proj=down.new_empty(0))  # autocast halves the bytes

        trip = Dispatch(tokens, as_matrix(expert_ids), as_matrix(weights), len(down), self.mesh.get_group())
        extra = None if shared is None else shared(x)
        tokens, expert_ids, weights = trip.receive()
        results = expert_ffn(
            tokens,
            gate_up,
            down,
            expert_ids,
            weights,
            activation=self.activation,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            low_memory=self.low_memory,
            max_rows=trip.slots,
        )
        out = trip.combine(results).view(x.shape)
        return out if extra is None else out + extra

    def on_sorted(self, rows: Tensor, group_ends: Tensor) -> Tensor:
        """Refused: rows that are already in expert order have no way to other ranks."""
        raise TypeError("on_sorted does not work after expert_parallel: call experts(x, expert_ids, weights)")

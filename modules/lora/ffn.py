"""`expert_ffn` with adapters, and our experts module while it holds them."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from moe_kernels.backends import requested_backend
from moe_kernels.backends.activation import Activation
from moe_kernels.experts.activations import resolve_activation, to_op_arguments
from moe_kernels.modules.experts import GroupedExpertFFN
from moe_kernels.modules.lora.adapter import Adapter
from moe_kernels.modules.lora.step import forward_op
from moe_kernels.modules.lora.unfused import Projection, unfused_ffn
from moe_kernels.modules.routing.slots import check_tokens
from moe_kernels.ops.checks import check_shapes, matmul_operands
from moe_kernels.ops.permutation import as_matrix


def adapted_ffn(
    x: Tensor, expert_ids: Tensor, weights: Tensor, up: Projection, activation: Activation, down: Projection
) -> Tensor:
    """`unfused_ffn` for two projections with adapters: as one op, unless their own parameters are trained."""
    assert up.adapter is not None and down.adapter is not None
    frozen = {"gate_up": up.weight, "down": down.weight, "gate_up_bias": up.bias, "down_bias": down.bias}
    if any(tensor is not None and tensor.requires_grad for tensor in frozen.values()):
        return unfused_ffn(x, expert_ids, weights, up, activation.__call__, down)
    check_tokens(x, expert_ids, weights, up.weight)
    x, *parameters = matmul_operands(x=x, **frozen)
    up_a, up_b = up.adapter.factors(x.dtype)
    down_a, down_b = down.adapter.factors(x.dtype)
    check_shapes(
        gate_up=(up.weight, "E N H"),
        down=(down.weight, "E H I"),
        gate_up_bias=(up.bias, "E N?"),
        down_bias=(down.bias, "E H?"),
        up_a=(up_a, "E R H"),
        up_b=(up_b, "E N R"),
        down_a=(down_a, "E S I"),
        down_b=(down_b, "E H S"),
    )
    if up.weight.shape[1] != activation.parts * down.weight.shape[2]:
        raise ValueError(f"the activation does not fit gate_up {list(up.weight.shape)} to down's input")
    tensors = as_matrix(x), as_matrix(weights), up_a, up_b, down_a, down_b, *parameters, as_matrix(expert_ids)
    return forward_op(*tensors, *to_op_arguments(activation), requested_backend())[0].view(x.shape)


class AdaptedExpertFFN(GroupedExpertFFN):
    """The class that a `GroupedExpertFFN` has while it holds adapters."""

    lora_up: Adapter
    lora_down: Adapter

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        up, down = self._projections()
        arguments: tuple = x, expert_ids, weights, up, resolve_activation(self.activation), down
        if self.low_memory and torch.is_grad_enabled():
            return checkpoint(adapted_ffn, *arguments, use_reentrant=False, preserve_rng_state=False)
        return adapted_ffn(*arguments)

    def on_sorted(self, rows: Tensor, group_ends: Tensor) -> Tensor:
        up, down = self._projections()
        return down(resolve_activation(self.activation)(up(rows, group_ends)), group_ends)

    def _projections(self) -> tuple[Projection, Projection]:
        gate_up, down, gate_up_bias, down_bias = self.tensors()
        return Projection(gate_up, gate_up_bias, self.lora_up), Projection(down, down_bias, self.lora_down)

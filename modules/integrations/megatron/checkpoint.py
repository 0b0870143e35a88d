"""Our stacked parameters in a distributed checkpoint, as Megatron's own experts store theirs.

Those store each expert's matrix as a shard of one tensor `[layers, E, out, in]`, or under a key of its own.
Gate and up are separate shards, so that they are joined rightly under any tensor-parallel size.
"""

from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor, ShardedTensorFactory
from torch import Tensor

from moe_kernels.modules.integrations.megatron.linear import StackedLinear


def sharded_linear(
    linear: StackedLinear, prefix: str, name: str, offsets: tuple, groups: Any, by_expert: bool
) -> dict[str, Any]:
    """The entries of `sharded_state_dict` for the child `name` of the experts at `prefix`.

    Args:
        offsets: `(axis, index, size)` for each axis that stands before the experts', such as the layers'.
        groups: the `ProcessGroupCollection`.
        by_expert: give each expert keys of its own.
    """
    count, tp_rank, tp_size = linear.shape[0], groups.expt_tp.rank(), groups.expt_tp.size()
    experts = range(groups.ep.rank() * count, (groups.ep.rank() + 1) * count)

    def place(key: str, expert: int) -> tuple[str, tuple]:
        """The expert's key and leading axes. Megatron may have changed the start of `key`."""
        if not by_expert:
            return key, (*offsets, (len(offsets), expert, groups.ep.size() * count))
        start, _, end = key.rpartition(f"{name}.")
        return f"{start}{expert}.{name}.{end}", offsets

    def split(key: str, stack: Tensor, replica_id: Any, flattened_range: slice | None) -> list[list]:
        """The optimizer's moments are split by this too."""
        if flattened_range is not None:
            raise ValueError(f"{key} cannot be stored from a flattened range")
        axis = min(linear.axis, stack.dim() - 1) - 1  # within one expert's matrix or bias
        shards: list[list] = []
        for expert, matrix in zip(experts, stack.detach(), strict=True):
            own_key, leading = place(key, expert)
            shards.append([])
            for part, block in enumerate(matrix.chunk(linear.parts, axis)):
                suffix, index, blocks = "", part * tp_size + tp_rank, linear.parts * tp_size
                if by_expert and linear.parts == 2:
                    suffix, index, blocks = ("_w", "_v")[part], tp_rank, tp_size
                position = *leading, (len(leading) + axis, index, blocks)
                shards[-1].append(
                    ShardedTensor.from_rank_offsets(
                        own_key + suffix,
                        block,
                        *position,
                        replica_id=replica_id,
                        prepend_axis_num=len(leading),
                    )
                )
        return shards

    def extra_state(expert: int) -> ShardedObject:
        """Empty, but Megatron's own linears ask for it when they load."""
        key, leading = place(f"{prefix}experts.{name}._extra_state", expert)
        _, index, shape = zip(*leading or [(0, 0, 1)], strict=True)
        return ShardedObject(key, None, shape, index, (0, tp_rank, groups.expt_dp.rank()))

    entries: dict[str, Any] = {f"{prefix}{name}._extra_state": [extra_state(expert) for expert in experts]}
    for kind, parameter in linear.named_parameters():
        key, replica_id = f"{prefix}experts.{name}.{kind}", (0, 0, groups.expt_dp.rank())
        entries[f"{prefix}{name}.{kind}"] = ShardedTensorFactory(key, parameter, split, _join, replica_id)
    return entries


def _join(shards: list[list[Tensor]]) -> Tensor:
    return torch.stack([torch.cat(blocks) for blocks in shards])

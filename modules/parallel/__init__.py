"""Expert parallelism. `dispatcher` leads a call: `route` says where rows go, and `exchange` moves them."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from moe_kernels.modules.experts import GroupedExpertFFN
from moe_kernels.modules.lora.sites import find_sites, use_our_step
from moe_kernels.modules.parallel.clip import clip_grad_norm_
from moe_kernels.modules.parallel.dispatcher import AllToAll
from moe_kernels.modules.parallel.fsdp import prepare_for_fsdp
from moe_kernels.modules.settings import check_model, check_sizes
from moe_kernels.modules.shards import from_local
from moe_kernels.quant.packed import PackedWeight

__all__ = ["clip_grad_norm_", "expert_parallel"]

Model = TypeVar("Model", bound=nn.Module)

# `save_pretrained` calls this on every rank. transformers' own gathers only what transformers has sharded.
_SAVE_HOOK = "gather_sharded_state_dict_for_save"


def expert_parallel(
    model: Model, mesh: DeviceMesh, *, chunks: int = 1, rows_per_peer: int | None = None
) -> Model:
    """Spread the experts in `model`, ours or transformers', over `mesh`, in place.

    Their parameters become DTensors sharded by expert, with the values that the mesh's first rank held, and
    the calls stay the same. Their gradients are those of the mean of the ranks' losses, as under FSDP.
    Every rank calls this with the same options, before `fully_shard` and before making the optimizer.

    Args:
        model: on any device, meta included.
        mesh: one axis, such as `mesh["ep"]`, whose size divides the number of experts.
        chunks: send the tokens in that many parts, so that one travels while the experts work on another.
        rows_per_peer: the most tokens that one rank sends to another, or to itself, in one call. That many
            rows then always travel, and the host never waits. Passing it fails an assertion on the device.

    Returns:
        `model`.
    """
    check_model(model)
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, got {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(f'mesh must have one axis, such as mesh["ep"], got shape {list(mesh.shape)}')
    check_sizes(chunks=chunks, rows_per_peer=1 if rows_per_peer is None else rows_per_peer)
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise TypeError("DistributedDataParallel cannot hold sharded experts: use fully_shard in its place")
    names = {module: name for name, module in model.named_modules()}
    found = {names[site.experts]: site.experts for site in find_sites(model)}
    if not found:
        raise ValueError(
            "model must hold a MoELayer, a GroupedExpertFFN or experts that use transformers' interface, "
            f"but {type(model).__name__} has none"
        )
    for name, experts in found.items():  # all first, so that a refusal leaves the model as it was
        _check_shardable(name or "model", experts, mesh)
    _check_ranks_agree(mesh, chunks=chunks, rows_per_peer=rows_per_peer)

    sharded: dict[Tensor, nn.Parameter] = {}  # tied weights stay tied
    for name, experts in found.items():
        for module in experts.modules():
            for key, whole in list(module.named_parameters(recurse=False)):
                if whole not in sharded:
                    sharded[whole] = _shard(whole, mesh)
                setattr(module, key, sharded[whole])
        experts.dispatcher = AllToAll(mesh, chunks, rows_per_peer)
        prepare_for_fsdp(experts, model.get_submodule(name.rpartition(".")[0]) if name else None)
        use_our_step(experts)
    for module in model.modules():
        if hasattr(type(module), _SAVE_HOOK):
            setattr(module, _SAVE_HOOK, _gather_for_saving)
    return model


def _check_shardable(name: str, experts: Any, mesh: DeviceMesh) -> None:
    by_expert = mesh, (Shard(0),)  # as a sharded load leaves a weight
    if (
        getattr(experts, "dispatcher", None) is not None
        or getattr(experts, "_is_expert_parallel", False)
        or getattr(experts, "_is_fsdp_managed_module", False)
        or any(
            isinstance(p, DTensor) and (p.device_mesh, p.placements) != by_expert
            for p in experts.parameters()
        )
    ):
        raise ValueError(f"{name} is already sharded: call expert_parallel once, and before fully_shard")
    if isinstance(experts, GroupedExpertFFN) and type(experts).forward is not GroupedExpertFFN.forward:
        raise TypeError(
            f"{name} must keep GroupedExpertFFN's forward, but {type(experts).__name__} has its own"
        )
    if (count := len(experts.down_proj)) % mesh.size():
        raise ValueError(f"{name} has {count} experts, which do not divide over {mesh.size()} ranks")
    for key, _ in experts.named_parameters():
        if not key.removesuffix("_bias").endswith("_proj") and not key.startswith(("lora_up.", "lora_down.")):
            raise ValueError(
                f"{name}.{key} is no weight, bias or adapter of a projection, so it cannot be sharded"
            )


def _check_ranks_agree(mesh: DeviceMesh, **options: int | None) -> None:
    """Otherwise their collectives would differ in number or size, and hang."""
    mine = torch.tensor([value or 0 for value in options.values()], device=mesh.device_type)
    dist.all_reduce(extremes := torch.stack([mine, -mine]), dist.ReduceOp.MAX, mesh.get_group())
    for name, most, negated_least in zip(options, *extremes.tolist(), strict=True):
        if most != -negated_least:
            raise ValueError(f"{name} must be the same on all ranks, got {-negated_least or None} and {most}")


def _shard(whole: Tensor, mesh: DeviceMesh) -> nn.Parameter:
    shard = whole.detach()
    if isinstance(shard, PackedWeight):  # no collective takes one, so each rank keeps its own part
        shard = from_local(shard.chunk(mesh.size())[mesh.get_local_rank()].clone(), mesh)
    elif not isinstance(shard, DTensor):
        shard = distribute_tensor(shard, mesh, [Shard(0)])
    return nn.Parameter(shard, whole.requires_grad)


def _gather_for_saving(model: nn.Module, state: dict, config: Any, *, save_on_this_rank: bool = True) -> dict:
    """Whole tensors, one at a time, kept only in the CPU memory of the rank that writes them."""
    whole = {}
    for key, value in state.items():
        tensor = value.full_tensor() if isinstance(value, DTensor) else value
        if save_on_this_rank:
            whole[key] = tensor.cpu() if isinstance(value, DTensor) else tensor
    return whole

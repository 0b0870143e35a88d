"""Expert parallelism: `dispatcher` runs a rank's share, `dispatch` routes to it, `transfer` moves rows."""

from typing import TypeVar

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from moe_kernels.modules.experts import GroupedExpertFFN
from moe_kernels.modules.parallel.clip import clip_grad_norm_
from moe_kernels.modules.parallel.dispatcher import AllToAll
from moe_kernels.modules.settings import check_model

__all__ = ["clip_grad_norm_", "expert_parallel"]

Model = TypeVar("Model", bound=nn.Module)


def expert_parallel(model: Model, mesh: DeviceMesh) -> Model:
    """Spread the experts of every `MoELayer` or `GroupedExpertFFN` in `model` over `mesh`, in place.

    Their parameters become DTensors sharded by expert, with the values that the mesh's first rank held, and
    the calls stay the same. Their gradients are those of the mean of the ranks' losses, as under FSDP.
    Every rank calls this, before `fully_shard` and before making the optimizer.

    Args:
        model: on any device, meta included.
        mesh: one axis, such as `mesh["ep"]`, whose size divides the number of experts.

    Returns:
        `model`.
    """
    check_model(model)
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, got {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(f'mesh must have one axis, such as mesh["ep"], got shape {list(mesh.shape)}')
    found = {name or "model": m for name, m in model.named_modules() if isinstance(m, GroupedExpertFFN)}
    if not found:
        raise ValueError(
            f"model must hold a MoELayer or GroupedExpertFFN, but {type(model).__name__} has none"
        )
    for name, experts in found.items():  # all first, so that a refusal leaves the model as it was
        _check_shardable(name, experts, mesh.size())

    sharded: dict[Tensor, nn.Parameter] = {}  # tied weights stay tied
    for experts in found.values():
        for name, whole in list(experts.named_parameters()):
            if whole not in sharded:
                shard = distribute_tensor(whole.detach(), mesh, [Shard(0)])
                sharded[whole] = nn.Parameter(shard, whole.requires_grad)
            setattr(experts, name, sharded[whole])
        experts.dispatcher = AllToAll(mesh)
    return model


def _check_shardable(name: str, experts: GroupedExpertFFN, ranks: int) -> None:
    if any(isinstance(parameter, DTensor) for parameter in experts.parameters()):
        raise ValueError(f"{name} is already sharded: call expert_parallel once, and before fully_shard")
    if type(experts) is not GroupedExpertFFN:
        raise TypeError(
            f"{name} must be a plain GroupedExpertFFN to be sharded, got {type(experts).__name__}"
        )
    if "lora_up" in experts._modules:
        raise TypeError(f"{name} must be a plain GroupedExpertFFN to be sharded, but it has adapters")
    if experts.num_experts % ranks:
        raise ValueError(f"{name} has {experts.num_experts} experts, which do not divide over {ranks} ranks")

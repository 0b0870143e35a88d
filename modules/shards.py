"""Parameters that may be DTensors. They are known by a method, since some builds of torch lack the class."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor."""
    return hasattr(type(tensor), "to_local")  # torch.compile hides it on the tensor itself


def local(tensor: Any) -> Tensor:
    """This rank's part of a DTensor, with autograd; any other tensor as it is."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def from_local(part: Tensor, mesh: Any) -> Tensor:
    """The DTensor of which `part` holds this rank's experts, on a mesh with one axis."""
    from torch.distributed.tensor import DTensor, Shard

    return DTensor.from_local(part, mesh, [Shard(0)], run_check=False)


def like(weight: Any, part: Tensor) -> Tensor:
    """`part`, which has an entry for each expert in `local(weight)`, spread over the ranks as `weight` is."""
    if not is_sharded(weight):
        return part
    if local(weight).shape[1:] != weight.shape[1:]:
        raise ValueError(f"the weight must be sharded by expert only, got {weight.placements}")
    whole = torch.empty(weight.shape[0], *part.shape[1:], device="meta")
    return type(weight).from_local(
        part, weight.device_mesh, weight.placements, shape=whole.shape, stride=whole.stride()
    )


@torch.no_grad()
def draw_uniform_(parameter: Any, bound: float, generator: torch.Generator | None = None) -> None:
    """Fill `parameter` from ±`bound`. Each shard has its own stream, or one seed would make all equal."""
    if is_sharded(parameter) and not parameter.is_meta:
        mesh, shard = parameter.device_mesh, 0
        for axis, placement in enumerate(parameter.placements):
            if not placement.is_replicate():
                shard = shard * mesh.size(axis) + mesh.get_local_rank(axis)
        where = "cpu" if generator is None else generator.device
        seed = int(torch.randint(2**62, (), generator=generator, device=where))
        generator = torch.Generator(parameter.device).manual_seed(seed + shard)
    local(parameter).uniform_(-bound, bound, generator=generator)


def keep_routing_weights(experts: nn.Module) -> None:
    """If `fully_shard` casts the inputs of `experts`, let it cast the tokens alone. Call it before them.

    Its `MixedPrecisionPolicy` would round the float32 routing weights too.
    """
    if hasattr(experts, "_get_fsdp_state"):
        _cast_tokens_only(experts)


@torch.compiler.disable
def _cast_tokens_only(experts: Any) -> None:
    state = experts._get_fsdp_state()
    if (policy := state._mp_policy).cast_forward_inputs and policy.param_dtype is not None:
        state._mp_policy = replace(policy, cast_forward_inputs=False)
        experts.register_forward_pre_hook(partial(_cast_tokens, policy.param_dtype))


def _cast_tokens(dtype: torch.dtype, experts: nn.Module, arguments: tuple) -> tuple:
    return *(x.to(dtype) for x in arguments[:1]), *arguments[1:]

"""Adding adapters to their weights, a matrix at a time and with one rounding."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moe_kernels.modules.lora.adapter import Factors
from moe_kernels.modules.lora.sharding import is_flattened
from moe_kernels.modules.lora.sites import Site
from moe_kernels.modules.shards import is_sharded
from moe_kernels.quant.packed import PackedWeight

MAX_LOSS = 0.5

Change = tuple[Tensor, Tensor]  # a dense matrix, and what is to be added to it


def changes(weight: Tensor, factors: Factors) -> Iterator[Change]:
    """Each expert's matrix of `weight [E, out, in]`, and its adapter's product in float32 or wider."""
    wide = torch.promote_types(weight.dtype, torch.float32)
    for expert, (a, b) in enumerate(zip(factors.a, factors.b, strict=True)):
        with torch.autocast(weight.device.type, enabled=False):
            change = (b.to(weight.device, wide) * factors.scale) @ a.to(weight.device, wide)
        yield unpacked(weight[expert]), change


def unpacked(weight: Tensor) -> Tensor:
    """The dense numbers of a packed weight; a dense one as it is."""
    return weight.dequantize() if isinstance(weight, PackedWeight) else weight


def rounding_loss(found: Iterable[Change]) -> float:
    """The norm of the error that rounding the sums makes, over that of the changes: 1 if all are lost."""
    sums: dict[torch.device, Any] = {}
    for matrix, change in found:
        error = (matrix + change).to(matrix.dtype).to(change.dtype) - matrix - change
        squares = torch.stack([error.square().sum(), change.square().sum()])
        sums[matrix.device] = sums.get(matrix.device, 0) + squares
    lost, total = sum((part.cpu() for part in sums.values()), torch.zeros(2)).tolist()
    return (lost / total) ** 0.5 if total else 0.0


def check_rounding(found: Iterable[Change], max_loss: float) -> None:
    """Refuse a merge that would overflow, or keep too little of the adapters."""
    loss = rounding_loss(found)
    if not loss < float("inf"):
        raise ValueError("the merged weights would hold NaN or infinity")
    if min(loss, 1) > max_loss:
        raise ValueError(
            f"rounding to the weights' dtype would lose {min(loss, 1):.0%} of what the adapters add, and "
            f"max_loss is {max_loss}: keep the adapters apart, call model.float() first, or raise max_loss"
        )


def check_whole(site: Site) -> None:
    """The site's weight and adapter can be read, and summed."""
    weight = site.stored
    if weight.is_meta or is_sharded(weight) or is_flattened(weight, 3):
        raise ValueError(f"the weight under {site.name} must be whole and in memory, not sharded or on meta")
    if not weight.is_floating_point() or weight.element_size() < 2:
        raise ValueError(f"{site.target} is quantised as {weight.dtype}: open the model with hf.load_packed")
    if not all(parameter.isfinite().all() for parameter in site.parameters()):
        raise ValueError(f"{site.name} holds NaN or infinity, which merging would spread to the weights")
    if site.wrapper is not None and site.wrapper.merged:
        raise ValueError(f"PEFT has merged {site.target} already: call unmerge_adapter first")


def check_writable(experts: nn.Module, parameter: str) -> None:
    """A write to the weight must last. One that a parametrization or a hook computes is made anew."""
    if type(experts._parameters.get(parameter)) not in (nn.Parameter, PackedWeight):
        raise ValueError(
            f"{parameter} of {type(experts).__name__} is parametrized or quantised by another library, so "
            'a merge would not last: use lora.export(model, folder, layout="merged"), or keep the adapters'
        )


def unpack_(experts: nn.Module, parameter: str) -> None:
    """Make a packed weight dense, since packing the sum again would round the adapter away."""
    if isinstance(weight := getattr(experts, parameter), PackedWeight):
        setattr(experts, parameter, nn.Parameter(weight.dequantize(), requires_grad=False))


@torch.no_grad()
def add_to_weights(sites: list[Site], max_loss: float) -> None:
    """Add each site's adapter to its weight in place. All are checked first."""
    owners: dict[tuple[torch.device, int], str] = {}
    for site in sites:
        check_whole(site)
        check_writable(site.experts, site.parameter)
        memory = getattr(site.stored, "records", site.stored)
        if (first := owners.setdefault((memory.device, memory.data_ptr()), site.name)) != site.name:
            raise ValueError(f"{first} and {site.name} adapt one tied weight, which cannot take both")
    check_rounding((change for site in sites for change in changes(site.weight, site.read())), max_loss)
    for site in sites:  # memory may run out here, so no sum is made until all are dense
        unpack_(site.experts, site.parameter)
    for site in sites:
        for matrix, change in changes(site.weight, site.read()):
            matrix.copy_(matrix + change)

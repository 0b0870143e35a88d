"""The file of adapters: plain tensors and numbers from `torch.save`, read without running any code.

{"format": "moe_kernels.lora", "version": 1, "adapters": {name: {"a": ..., "b": ..., "alpha": ...}}}
"""

import os
import pickle
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_kernels.modules.lora.adapter import Adapter
from moe_kernels.modules.settings import check_factors, check_sizes
from moe_kernels.ops.checks import FLOATS, check_dtype, check_shapes

FORMAT, VERSION = "moe_kernels.lora", 1
# What `torch.compile`, `checkpoint_wrapper` and `FullyShardedDataParallel` call the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


class Stored(NamedTuple):
    """One adapter as the file holds it."""

    a: Tensor  # [E, rank, in]
    b: Tensor  # [E, out, rank]
    alpha: float


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a `DTensor`, a class that some builds of PyTorch lack."""
    return hasattr(tensor, "full_tensor")


def is_flattened(tensor: Tensor) -> bool:
    """What `FullyShardedDataParallel` leaves of a 3-D parameter: a flat piece, or a shape without memory."""
    return not is_sharded(tensor) and (tensor.dim() != 3 or not tensor.untyped_storage().nbytes())


def stored_name(model: nn.Module, name: str) -> str:
    """An adapter's name without what PyTorch's wrappers add, so that the file fits the plain model too."""
    kept = []
    parent: nn.Module | None = model
    for part in name.split("."):
        if part not in _WRAPPED and not isinstance(parent, nn.parallel.DistributedDataParallel):
            kept.append(part)
        parent = getattr(parent, part, None)  # the adapter itself may not be there yet
    return ".".join(kept)


def write(adapters: dict[str, Adapter], path: str | os.PathLike) -> None:
    """Replace the file in one step, so that a failed write leaves the last one whole."""

    def whole(tensor: Any) -> Tensor:
        tensor = tensor.detach()
        return (tensor.full_tensor() if is_sharded(tensor) else tensor).to("cpu", copy=True)

    for name, adapter in adapters.items():
        if is_flattened(adapter.a) or is_flattened(adapter.b):
            raise ValueError(
                f"{name} has been flattened and split over the ranks: gather the parameters before saving, "
                "as FullyShardedDataParallel.summon_full_params does"
            )
    entries = {name: Stored(whole(m.a), whole(m.b), m.alpha)._asdict() for name, m in adapters.items()}
    if any(is_sharded(m.a) for m in adapters.values()) and torch.distributed.get_rank() != 0:
        return
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        torch.save({"format": FORMAT, "version": VERSION, "adapters": entries}, partial)
        with partial.open("r+b") as file:  # or the new name could reach the disk before the contents
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: str | os.PathLike) -> dict[str, Stored]:
    """The file's adapters by name, checked."""
    with open(path, "rb") as file:
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError, ValueError) as error:
            raise ValueError(f"{path} is damaged, or was not written by lora.save") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by lora.save")
    if content.get("version") != VERSION:
        raise ValueError(f"{path} has format version {content.get('version')}; this release reads {VERSION}")
    try:
        return {name: _checked(**entry) for name, entry in content["adapters"].items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def _checked(a: Tensor, b: Tensor, alpha: float) -> Stored:
    check_shapes(a=(a, "E R K"), b=(b, "E N R"))
    check_dtype("a", a.dtype, FLOATS)
    check_sizes(rank=a.shape[1])
    check_factors(alpha=alpha, positive=True)
    return Stored(a, b, alpha)

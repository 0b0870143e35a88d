"""What the step needs for `precision="fp8"`: its back end, the tokens' cast, and the weights' casts.

Nothing in 8 bits is kept for backward, which casts the tokens again and each weight's transpose.
"""

import sys
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from moe_kernels.backends import AUTOMATIC, get_backend, warn_once
from moe_kernels.backends.protocol import Backend, Operand
from moe_kernels.ops.library import light_op
from moe_kernels.quant import e4m3, formats
from moe_kernels.quant.e4m3 import Scaled

# A weight's name in the step -> the tensor that it is, or is a view of. The cache knows a weight by that.
Owners = dict[str, weakref.ref]


class _Entry(NamedTuple):
    cast: Scaled
    storage: weakref.ref
    version: int


_cache: WeakIdKeyDictionary = WeakIdKeyDictionary()  # owner -> the view's layout -> `_Entry`
_open_blocks = 0
# A stage of the step -> the weights that it reads, and whether transposed.
_READS = {
    "forward": [("up", False), ("down", False)],
    "down": [("down", True)],
    "up": [("up", True)],
    "both": [("down", True), ("up", True)],
    "sliced": [("up", False), ("down", True), ("up", True)],
}


@contextmanager
def fp8_weight_cache() -> Iterator[None]:
    """Inside the block each weight is cast to FP8 once for forward and once for backward.

    The caller promises that no weight changes there. The setting holds for the whole process, so that it
    reaches autograd's threads. The casts are freed at the block's end, or with their weight.
    """
    global _open_blocks
    _open_blocks += 1
    hook = register_optimizer_step_post_hook(lambda *_: _cache.clear())  # fused steps count no version
    try:
        yield
    finally:
        hook.remove()
        _open_blocks -= 1
        if not _open_blocks:
            _cache.clear()


def check_precision(precision: object) -> None:
    """Raise unless it is one that the step has."""
    if precision is not None and precision != "fp8":
        raise ValueError(f"precision must be None or 'fp8', got {precision!r}")


def get_fp8_backend(name: str, device: torch.device) -> Backend:
    """The back end that multiplies in FP8 on `device`."""
    if name == AUTOMATIC and device.type != "cuda":
        warn_once(f"using the slower reference back end on {device}: the FP8 kernels need an NVIDIA GPU")
        name = "reference"
    return get_backend(name, device, e4m3.DTYPE)


def cast_tokens(x: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    """The data and the scales of `x [T, H]`."""
    return get_fp8_backend(backend, x.device).fp8.encode(x)[:2]


cast_tokens_op = light_op("cast_tokens")(cast_tokens)


@torch.library.register_fake(cast_tokens_op)
def fake_cast(x: Tensor, backend: str = "") -> tuple[Tensor, Tensor]:
    """Unwritten data and scales for `x [T, H]`."""
    data = x.new_empty((x.shape[0], e4m3.padded(x.shape[1])), dtype=torch.uint8)
    return data, x.new_empty((x.shape[0], 1), dtype=torch.float32)


def find_owners(tensors: dict[str, Tensor], traced: bool) -> Owners:
    """The weights that may be cached.

    A compiled graph refills its buffers and counts no version, so there only parameters qualify. Memory
    that is taken while it warms up for a CUDA graph must not outlive the call, so then none does.
    """
    trees = sys.modules.get("torch._inductor.cudagraph_trees") if traced and tensors["x"].is_cuda else None
    if trees is not None and trees.get_manager(tensors["x"].device.index, create_if_none_exists=False):
        return {}
    weights = {name: tensors[f"{name}.weight"] for name in ("up", "down") if f"{name}.weight" in tensors}
    owners = {name: weight if weight._base is None else weight._base for name, weight in weights.items()}
    return {
        name: weakref.ref(owner)
        for name, owner in owners.items()
        if not traced or isinstance(owner, torch.nn.Parameter)
    }


def cast_name(projection: str, transposed: bool) -> str:
    """How the names of a cast's data and scales begin, among the step's tensors."""
    return f"{projection}.cast_t" if transposed else f"{projection}.cast"


def cast_weight(kernels: Backend, weight: Operand) -> Scaled:
    """The rows of `weight [E, N, K]` in FP8."""
    if isinstance(weight, Tensor):
        return kernels.fp8.encode(weight)
    runs = (formats.take(weight, piece) for piece in formats.pieces(weight))
    data, scales, _ = zip(*(kernels.fp8.encode(formats.decode(run)) for run in runs), strict=True)
    return Scaled(torch.cat(data), torch.cat(scales), weight.shape[2])


def cached_casts(
    kernels: Backend, tensors: dict[str, Tensor], owners: Owners, stage: str, wanted: Collection[str] = ()
) -> dict[str, Tensor]:
    """If the cache is open, the casts that this stage of the step reads, as tensors for the step."""
    found: dict[str, Tensor] = {}
    if not _open_blocks or (tensors["x"].is_cuda and torch.cuda.is_current_stream_capturing()):
        return found  # a CUDA graph casts anew
    for name, transposed in _READS[stage]:
        owner = owners[name]() if name in owners else None
        unread = name == "up" and transposed and "x" not in wanted
        packed = f"{name}.part0" in tensors  # never cached: its casts would be larger than it is
        if owner is not None and not unread and not packed:
            key = cast_name(name, transposed)
            cast = _cached(kernels, tensors[f"{name}.weight"], transposed, owner)
            found[f"{key}_data"], found[f"{key}_scales"] = cast.data, cast.scales
    return found


def _cached(kernels: Backend, weight: Tensor, transposed: bool, owner: Tensor) -> Scaled:
    stream = torch._C._cuda_getCurrentRawStream(weight.get_device()) if weight.is_cuda else None
    layout = weight.storage_offset(), weight.shape, weight.stride(), weight.dtype, transposed, stream
    storage, version = weight.untyped_storage(), 0 if owner.is_inference() else owner._version
    entries = _cache.setdefault(owner, {})
    if (entry := entries.get(layout)) is None or entry.storage() is not storage or entry.version != version:
        cast = kernels.fp8.encode(weight.mT if transposed else weight)
        entry = entries[layout] = _Entry(cast, weakref.ref(storage), version)
    return entry.cast

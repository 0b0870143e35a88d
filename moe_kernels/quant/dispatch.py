"""What PyTorch's operators do to a `PackedWeight`. Those that keep it packed act on its records."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from moe_kernels.quant.formats import FORMATS
from moe_kernels.quant.layout import join_parts, read_layout, split_records

if TYPE_CHECKING:
    from moe_kernels.quant.packed import PackedWeight

aten = torch.ops.aten
# Each takes the operator and its arguments, and returns None if the result cannot stay packed.
_RULES: dict[Any, Callable[..., Any]] = {}


def dispatch(cls: type["PackedWeight"], op: Any, args: tuple, kwargs: dict) -> Any:
    """Run `op` by its rule, or else on the decoded numbers, unless a write to those would be lost."""
    first = args[0][0] if args and isinstance(args[0], (list, tuple)) else args[0] if args else None
    if isinstance(first, cls) and op in _RULES:
        # A view is an inference tensor if its base is, whatever the mode.
        with torch.inference_mode(first.is_inference() if op.is_view else torch.is_inference_mode_enabled()):
            if (result := _RULES[op](op, *args, **kwargs)) is not None:
                return result
    for index, argument in enumerate(op._schema.arguments):
        given = args[index] if index < len(args) else kwargs.get(argument.name)
        held = given if isinstance(given, (list, tuple)) else [given]
        if argument.alias_info is not None and any(isinstance(x, cls) for x in held):
            raise RuntimeError(  # after a TypeError, Python would try `a = a + b` for `a += b`
                f"{op} would {'change' if argument.alias_info.is_write else 'view'} a packed weight, which "
                "is frozen and coarser than an update to it. Work on its dequantize(); for adapters, see "
                "lora.merge and lora.export"
            )
    if op is not aten.copy_.default:
        message = "a packed weight is decoded whole, which is slow and takes the memory of a dense one"
        warnings.warn(f"moe_kernels: {message}", stacklevel=1)  # one place, so Python shows it once
    args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
    return op(*args, **kwargs)


def _rule(*ops: Any) -> Callable:
    def register(function: Callable) -> Callable:
        _RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def _counts_experts(weight: Tensor, dim: int) -> bool:
    return weight.dim() == 3 and dim in (0, -3)


def _alike(a: "PackedWeight", b: Any) -> bool:
    return isinstance(b, type(a)) and (a.packing, a.transposed) == (b.packing, b.transposed)


@_rule(aten.detach.default, aten.alias.default, aten.clone.default, aten._pin_memory.default)
def _whole(op: Any, weight: "PackedWeight", *args: Any, memory_format: Any = None) -> Tensor:
    return weight.with_records(op(weight.records, *args))


@_rule(aten.is_pinned.default)
def _is_pinned(op: Any, weight: "PackedWeight", *args: Any) -> bool:
    return op(weight.records, *args)


@_rule(aten._to_copy.default, aten.empty_like.default, aten.zeros_like.default)
def _convert(op: Any, weight: "PackedWeight", *, dtype: Any = None, **options: Any) -> Tensor:
    return weight.with_records(op(weight.records, **options), dtype=dtype or weight.dtype)


@_rule(aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten.to.other, aten.reshape.default)
@_rule(aten.mT.default, aten.narrow.default, aten.chunk.default, aten.contiguous.default)
def _composite(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Autograd breaks these into the others, but not under inference mode."""
    return op.decompose(*args, **kwargs)


@_rule(aten.new_zeros.default, aten.new_empty.default)
def _new(op: Any, weight: "PackedWeight", size: list, *, dtype: Any = None, **options: Any) -> Tensor:
    """Room for another number of experts, which FSDP2 then copies its shard into."""
    if len(size) == 3 and tuple(size[1:]) == weight.shape[1:] and dtype is None:
        return weight.with_records(op(weight.records, (size[0], weight.records.shape[-1]), **options))
    return op(weight.records, size, dtype=dtype or weight.dtype, **options)


@_rule(aten.copy_.default)
def _copy(op: Any, weight: "PackedWeight", source: Any, non_blocking: bool = False) -> Tensor | None:
    if isinstance(source, Tensor) and source.dtype == torch.uint8 and source.shape == weight.records.shape:
        # `set_model_state_dict` copies a full state dict's records straight into each shard.
        source = weight.with_records(source, packing=read_layout(source))
    if not isinstance(source, type(weight)):
        return None
    if not _alike(weight, source):
        raise ValueError(f"cannot copy {source.packing} into {weight.packing}")
    op(weight.records, source.records, non_blocking)
    return weight


@_rule(aten.view.default, aten._unsafe_view.default, aten.as_strided.default)
def _view(
    op: Any, weight: "PackedWeight", size: list, stride: Any = None, offset: Any = None
) -> Tensor | None:
    if tuple(size) == weight.shape and (stride is None or tuple(stride) == weight.stride()) and not offset:
        return weight.with_records(aten.alias(weight.records))
    if stride is None and tuple(size) in ((-1,), (weight.numel(),)):
        return weight.with_records(aten.alias(weight.records), flat=True)
    return None


@_rule(aten.transpose.int, aten.t.default)
def _transpose(op: Any, weight: "PackedWeight", dim0: int = 0, dim1: int = 1) -> Tensor | None:
    last = weight.dim() - 1
    if {dim0 % weight.dim(), dim1 % weight.dim()} != {last - 1, last}:
        return None
    return weight.with_records(aten.alias(weight.records), transposed=not weight.transposed)


@_rule(aten.permute.default)
def _permute(op: Any, weight: "PackedWeight", dims: list) -> Tensor | None:
    return _transpose(op, weight, -1, -2) if list(dims) in ([0, 2, 1], [1, 0]) else None


@_rule(aten.slice.Tensor, aten.select.int, aten.index_select.default)
def _some_experts(op: Any, weight: "PackedWeight", dim: int = 0, *args: Any) -> Tensor | None:
    return weight.with_records(op(weight.records, 0, *args)) if _counts_experts(weight, dim) else None


@_rule(aten.index.Tensor)
def _index(op: Any, weight: "PackedWeight", indices: list) -> Tensor | None:
    fits = weight.dim() == 3 and len(indices) == 1 and indices[0].dim() <= 1
    return weight.with_records(op(weight.records, indices)) if fits else None


@_rule(aten.split.Tensor, aten.split_with_sizes.default)
def _split(op: Any, weight: "PackedWeight", sizes: Any, dim: int = 0) -> list | None:
    if not _counts_experts(weight, dim):
        return None
    return [weight.with_records(records) for records in op(weight.records, sizes)]


@_rule(aten.unbind.int)
def _unbind(op: Any, weight: "PackedWeight", dim: int = 0) -> list | None:
    return [weight.with_records(r) for r in op(weight.records)] if _counts_experts(weight, dim) else None


@_rule(aten.stack.default)
def _stack(op: Any, weights: list, dim: int = 0) -> Tensor | None:
    if dim != 0 or not all(_alike(weights[0], w) and w.dim() == 2 for w in weights):
        return None
    return weights[0].with_records(op([w.records for w in weights]))


@_rule(aten.cat.default)
def _cat(op: Any, weights: list, dim: int = 0) -> Tensor | None:
    """More experts, or more output rows, as when a checkpoint's gate and up are joined."""
    first = weights[0]
    if not all(isinstance(w, type(first)) and w.dim() == 3 for w in weights):
        return None
    if _counts_experts(first, dim) and all(_alike(first, w) for w in weights):
        return first.with_records(op([w.records for w in weights]))
    kinds = {(w.format, w.packing.columns, w.transposed) for w in weights}
    if dim % 3 != 1 + first.transposed or len(kinds) > 1:
        return None
    rows, columns = [w.packing.rows for w in weights], first.packing.columns
    parts = FORMATS[first.format].stack_rows(
        [split_records(w.records, w.packing) for w in weights], rows, columns
    )
    records, layout = join_parts(parts, first.format, sum(rows), columns)
    return first.with_records(records, packing=layout)


@_rule(aten.equal.default)
def _equal(op: Any, weight: "PackedWeight", other: Any) -> bool | None:
    same = _alike(weight, other) and weight.dtype == other.dtype and op(weight.records, other.records)
    return same or None  # other codes may still stand for the same numbers

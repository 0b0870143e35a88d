"""Frozen weights in a packed format, which stand where the dense weights stood."""

from typing import Any

import torch
from torch import Tensor

from moe_kernels.quant.dispatch import dispatch
from moe_kernels.quant.encoded import Encoded
from moe_kernels.quant.format import Parts
from moe_kernels.quant.formats import FORMATS, batches, check_format, decode
from moe_kernels.quant.layout import Layout, join_parts, new_records, read_layout, split_records

DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class PackedWeight(Tensor):
    """A stack of matrices in a packed format, with the shape and dtype of the numbers that it stands for.

    It stays packed when it is moved, cast, transposed, or cut along the experts. A cast changes only the
    dtype that it is decoded to. Other arithmetic decodes all of it first, and arithmetic in place raises.

    Attributes:
        records: uint8 `[E, bytes]`, as `quant.layout` describes them.
        transposed: the shape is `[E, in, out]`, as gpt-oss's. The records always hold `[out, in]`.
    """

    records: Tensor
    packing: Layout
    transposed: bool

    def __new__(
        cls,
        records: Tensor,
        packing: Layout,
        dtype: torch.dtype,
        transposed: bool = False,
        flat: bool = False,
    ) -> "PackedWeight":
        if dtype not in DTYPES:
            raise TypeError(f"a packed weight stands for floats of 16 to 64 bits, not {dtype}")
        matrix = (packing.columns, packing.rows) if transposed else (packing.rows, packing.columns)
        shape = torch.Size((*records.shape[:-1], *matrix))
        size = (
            (shape.numel(),) if flat else shape
        )  # FSDP2 keeps a flat view of each shard, and never reads it
        self = Tensor._make_wrapper_subclass(cls, size, dtype=dtype, device=records.device)
        self.records, self.packing, self.transposed = records, packing, transposed
        return self

    @property
    def format(self) -> str:
        """The format's name."""
        return self.packing.format

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The memory that it takes."""
        return self.records.nbytes

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The numbers as a dense tensor, in `dtype` or its own."""
        stack = self.with_records(self.records.reshape(-1, self.records.shape[-1]), dtype=dtype or self.dtype)
        return decode(_encoded(stack)).contiguous().view(self.shape)

    def with_records(self, records: Tensor, **changes: Any) -> "PackedWeight":
        """A weight like this one around other records. `changes` are arguments of the constructor."""
        same: dict = {"packing": self.packing, "dtype": self.dtype, "transposed": self.transposed}
        same["flat"] = self.dim() == 1
        return PackedWeight(records, **same | changes)

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, PackedWeight):
            raise RuntimeError("a packed weight's data must be packed too; for adapters, see lora.merge")
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]  # the shape, dtype and device
        self.records, self.packing, self.transposed = other.records, other.packing, other.transposed

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"PackedWeight({self.format!r}, shape={list(self.shape)}, {self.dtype}, device='{self.device}')"
        )

    def __reduce_ex__(self, protocol: Any) -> tuple:
        is_parameter = isinstance(self, torch.nn.Parameter)
        return restore, (self.records, tuple(self.packing), self.dtype, self.transposed, is_parameter)

    # PyTorch's protocols for a tensor subclass: its operators, torch.compile, and FSDP2.

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return dispatch(cls, op, args, kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], tuple]:
        return ["records"], (self.packing, self.dtype, self.transposed, self.dim() == 1)

    @staticmethod
    def __tensor_unflatten__(inner: dict, arguments: tuple, size: Any, stride: Any) -> "PackedWeight":
        return PackedWeight(inner["records"], *arguments)

    def fsdp_pre_all_gather(
        self, mesh: Any, size: torch.Size, stride: Any, module: Any, policy: Any
    ) -> tuple:
        if size[0] % mesh.size():
            raise ValueError(
                f"FSDP2 cannot share {size[0]} packed experts evenly among {mesh.size()} ranks: shard over a "
                "number of ranks that divides them, or name the packed weights in ignored_params"
            )
        return (self.records,), None

    def fsdp_post_all_gather(
        self, gathered: tuple[Tensor], metadata: None, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple | None:
        # From the second time on, FSDP2 has gathered into the records that `out` holds.
        return (self.with_records(gathered[0], dtype=dtype), gathered) if out is None else None


def restore(records: Tensor, packing: tuple, dtype: torch.dtype, transposed: bool, parameter: bool) -> Tensor:
    """Rebuild a pickled weight. Pickles name this function, so it keeps its place and its arguments."""
    layout = Layout(*packing) if records.is_meta or not records.numel() else read_layout(records)
    weight = PackedWeight(records, layout, dtype, transposed)
    return torch.nn.Parameter(weight, requires_grad=False) if parameter else weight


torch.serialization.add_safe_globals([restore])


def pack(weight: Tensor, format: str, device: torch.device | str | None = None) -> PackedWeight:
    """Round expert weights to a packed format, a few experts at a time.

    Args:
        weight: `[E, out, in]`, of any sizes and strides.
        format: "fp8", "mxfp4", "nvfp4", "int4" or "nf4".
        device: where the rounding is done and the result is kept; by default where `weight` is.
    """
    check_format(format)
    if isinstance(weight, PackedWeight):
        raise TypeError(
            f"weight is already packed as {weight.format}; to round it again, dequantize it first"
        )
    if not isinstance(weight, Tensor) or weight.dtype not in DTYPES:
        raise TypeError(
            f"weight must be a tensor of 16- to 64-bit floats, got {getattr(weight, 'dtype', weight)!r}"
        )
    if weight.dim() != 3 or 0 in weight.shape[1:]:
        raise ValueError(f"weight must have the shape [E, out, in], got {list(weight.shape)}")
    count, rows, columns = weight.shape
    layout = Layout(format, rows, columns)
    records = new_records(count, layout, weight.device if device is None else torch.device(device))
    for batch in [] if records.is_meta else batches(count, rows * columns):
        values = weight.detach()[batch].to(records.device).float()
        if not values.isfinite().all():
            raise ValueError("weight holds NaN or infinity, which a packed format cannot")
        for place, part in zip(
            split_records(records[batch], layout), FORMATS[format].encode(values), strict=True
        ):
            place.copy_(part)
    return PackedWeight(records, layout, weight.dtype)


def from_parts(parts: Parts, format: str, rows: int, columns: int, dtype: torch.dtype) -> PackedWeight:
    """A weight from the codes and scales that another library made, bit for bit."""
    return PackedWeight(*join_parts(parts, format, rows, columns), dtype)


def operand(weight: Tensor | Encoded) -> Tensor | Encoded:
    """What a back end's matmul takes for `weight [E, ...]`: a packed weight's parts, or `weight` itself."""
    if not isinstance(weight, PackedWeight):
        return weight
    if weight.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "a packed weight cannot be trained: set its requires_grad to False, and add adapters"
        )
    return _encoded(weight)


def _encoded(weight: PackedWeight) -> Encoded:
    layout, records = weight.packing, weight.records
    shape = records.shape[0], layout.rows, layout.columns
    return Encoded(layout.format, split_records(records, layout), shape, weight.dtype, weight.transposed)

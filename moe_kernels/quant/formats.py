"""The packed formats by name, and decoding in plain PyTorch."""

import torch
from torch import Tensor

from moe_kernels.quant.block_fp8 import BlockFP8
from moe_kernels.quant.encoded import Encoded
from moe_kernels.quant.format import Format
from moe_kernels.quant.int4 import Int4
from moe_kernels.quant.mxfp4 import MXFP4
from moe_kernels.quant.nf4 import NF4
from moe_kernels.quant.nvfp4 import NVFP4

FORMATS: dict[str, Format] = {
    "fp8": BlockFP8(),
    "mxfp4": MXFP4(),
    "nvfp4": NVFP4(),
    "int4": Int4(),
    "nf4": NF4(),
}
SCRATCH = 416 << 20  # bytes of decoded matrices that exist at a time, or one matrix if that is larger
_BATCH = 1 << 22  # elements that are held in float32 at a time, or one matrix if that is larger


def check_format(name: object) -> None:
    """Raise unless `name` is a format's."""
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, got {name!r}")


def batches(count: int, size: int, most: int = _BATCH) -> list[slice]:
    """Cut `count` matrices of `size` into the fewest even runs within `most`. A run has at least one."""
    runs = -(-count // max(most // max(size, 1), 1))
    return [slice(i * count // runs, (i + 1) * count // runs) for i in range(runs)]


def pieces(stack: Encoded) -> list[slice]:
    """The runs of matrices that a back end decodes at a time."""
    count, rows, columns = stack.stored_shape
    return batches(count, rows * columns * stack.dtype.itemsize, SCRATCH)


def take(stack: Encoded, matrices: slice) -> Encoded:
    """`stack[matrices]`, as views."""
    parts = tuple(part[matrices] for part in stack.parts)
    return stack._replace(parts=parts, stored_shape=(len(parts[0]), *stack.stored_shape[1:]))


def decode(stack: Encoded, out: Tensor | None = None) -> Tensor:
    """The numbers that a packed stack stands for, each computed in float32 and rounded to its dtype once.

    They are written to `out`, of the stored shape, if that is given.
    """
    count, rows, columns = stack.stored_shape
    if out is None:
        out = torch.empty(stack.stored_shape, dtype=stack.dtype, device=stack.parts[0].device)
    for batch in batches(count, rows * columns):
        out[batch] = FORMATS[stack.format].decode(take(stack, batch).parts, rows, columns)
    return out.mT if stack.transposed else out

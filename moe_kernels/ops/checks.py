"""Argument checks for the public functions. Every error names the argument at fault."""

import operator
from collections.abc import Collection

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)
MAX_ROWS = 2**30  # row numbers are int32, and the hopper back end clips rows at an offset of 2^30


def check_tensors(**arguments: object) -> None:
    """Each argument is a tensor, on the device of the first."""
    first = None
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
        if first is None:
            first = name, value.device
        elif value.device != first[1]:
            raise ValueError(f"{name} is on {value.device}, but {first[0]} is on {first[1]}")


def check_shapes(**arguments: tuple[Tensor | None, str]) -> None:
    """Each argument is a tensor that fits its pattern, such as "G K N", on the device of the first.

    A letter stands for the same size wherever it appears. "..." stands for any leading sizes, again the
    same everywhere. A pattern that ends in "?" also takes None.
    """
    given = {name: pair for name, pair in arguments.items() if pair[0] is not None or pair[1][-1] != "?"}
    check_tensors(**{name: pair[0] for name, pair in given.items()})
    known: dict[str, tuple[object, str]] = {}
    for name, (tensor, pattern) in given.items():
        assert tensor is not None
        letters = pattern.rstrip("?").split()
        sizes: list[object] = list(tensor.shape)
        if letters[0] == "..." and len(sizes) >= len(letters) - 1:
            leading = len(sizes) - len(letters) + 1
            sizes = [sizes[:leading], *sizes[leading:]]
        if len(sizes) != len(letters):
            raise ValueError(f"{name} must have shape [{', '.join(letters)}], got {list(tensor.shape)}")
        for letter, size in zip(letters, sizes, strict=True):
            if letter not in known:
                known[letter] = size, name
            elif size != known[letter][0]:
                raise ValueError(
                    f"{name} must have shape [{', '.join(letters)}] with {letter} = {known[letter][0]} "
                    f"as in {known[letter][1]}, got {list(tensor.shape)}"
                )


def check_dtype(name: str, dtype: torch.dtype, allowed: Collection[torch.dtype]) -> None:
    """`dtype` is one of those allowed."""
    if dtype not in allowed:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, allowed))}, got {dtype}")


def check_row_count(name: str, rows: int) -> None:
    """The kernels can number that many rows."""
    if rows >= MAX_ROWS:
        raise ValueError(f"{name} must give fewer than 2^30 rows, got {rows}")


def wrap_dim(dim: int, rank: int) -> int:
    """`dim`, checked and counted from the front."""
    if isinstance(dim, bool) or not isinstance(dim, int):
        raise TypeError(f"dim must be an int, got {type(dim).__name__}")
    if not -rank <= dim < rank:
        raise ValueError(f"dim must be between {-rank} and {rank - 1}, got {dim}")
    return operator.index(dim) % rank  # a plain int even where torch.compile made it symbolic


def matmul_operands(**operands: Tensor | None) -> list[Tensor]:
    """Cast the operands as autocast casts those of a matmul, and check that they share one float dtype.

    An absent operand stays None.
    """
    lead_name, lead = next(iter(operands.items()))
    assert lead is not None
    check_dtype(lead_name, lead.dtype, FLOATS)
    kind = lead.device.type
    autocast = kind != "meta" and torch.is_autocast_enabled(kind)
    result: list = []
    for name, operand in operands.items():
        if operand is not None:
            if autocast and operand.is_floating_point() and operand.dtype != torch.float64:
                operand = operand.to(torch.get_autocast_dtype(kind))
            if result and operand.dtype != result[0].dtype:
                raise TypeError(
                    f"{name} must have the dtype of {lead_name}, {result[0].dtype}, got {operand.dtype}"
                )
        result.append(operand)
    return result

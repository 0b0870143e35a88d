"""Argument checks for the public functions. Every error names the argument at fault."""

import operator
from collections.abc import Collection
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)
MAX_ROWS = 2**30  # row numbers are int32, and the hopper back end clips rows at an offset of 2^30
_PLAIN_TYPES = Tensor, torch.nn.Parameter
_matched: set[tuple] = set()  # what `check_shapes` has passed: matching takes as long as several launches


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
    if forward_ad._current_level >= 0:
        refuse_tangents(**arguments)  # type: ignore[arg-type]


def refuse_tangents(**arguments: Tensor) -> None:
    """No argument takes part in forward-mode differentiation. A custom op would drop its tangent."""
    if forward_ad._current_level >= 0:
        for name, value in arguments.items():
            differentiable = value.is_floating_point() or value.is_complex()
            transformed = torch._C._functorch.is_functorch_wrapped_tensor(value)
            if differentiable and (transformed or forward_ad.unpack_dual(value).tangent is not None):
                raise NotImplementedError(
                    f"{name} has a tangent, but moe_kernels has no forward-mode derivatives"
                )


def check_shapes(**arguments: tuple[Tensor | None, str]) -> None:
    """Each argument is a tensor that fits its pattern, such as "G K N", on the device of the first.

    A letter stands for the same size wherever it appears. "..." stands for any leading sizes, again the
    same everywhere. A pattern that ends in "?" also takes None.
    """
    if torch.compiler.is_compiling() or forward_ad._current_level >= 0:
        return _match_shapes(arguments)
    seen: list = []
    for x, pattern in arguments.values():
        if x is None:
            seen.append(pattern)
        elif type(x) in _PLAIN_TYPES and not x._has_symbolic_sizes_strides:
            seen += pattern, x.shape, x.device
        else:
            return _match_shapes(arguments)
    if (key := tuple(seen)) not in _matched:
        _match_shapes(arguments)
        if len(_matched) >= 1024:
            _matched.clear()
        _matched.add(key)


def _match_shapes(arguments: dict[str, tuple[Tensor | None, str]]) -> None:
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


def check_count(name: str, count: int, *, least: int) -> None:
    """`count` is a whole number of at least `least`."""
    if isinstance(count, bool) or not isinstance(count, Integral | torch.SymInt):
        raise TypeError(f"{name} must be an int, got {type(count).__name__}")
    if count < least:
        raise ValueError(f"{name} must be at least {least}, got {count}")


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


def matmul_dtype(**operands: Tensor | None) -> torch.dtype:
    """The one float dtype that the operands share, once autocast has cast them as it does for a matmul."""
    lead_name, lead = next(iter(operands.items()))
    assert lead is not None
    check_dtype(lead_name, lead.dtype, FLOATS)
    kind = lead.device.type
    autocast = kind != "meta" and torch.is_autocast_enabled(kind)
    shared = torch.get_autocast_dtype(kind) if autocast and lead.dtype != torch.float64 else lead.dtype
    for name, operand in operands.items():
        if operand is not None and operand.dtype != shared:
            cast = autocast and operand.is_floating_point() and torch.float64 not in (operand.dtype, shared)
            if not cast:
                raise TypeError(f"{name} must have the dtype of {lead_name}, {shared}, got {operand.dtype}")
    return shared


def matmul_operands(**operands: Tensor | None) -> list[Any]:
    """The operands in their `matmul_dtype`. An absent one stays None."""
    dtype = matmul_dtype(**operands)
    return [None if operand is None else operand.to(dtype) for operand in operands.values()]

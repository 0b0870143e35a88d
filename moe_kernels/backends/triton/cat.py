"""Concatenation: one launch copies dozens of inputs, each with its own address, length and strides.

Those travel as kernel arguments. A table in device memory would need a copy from the host first, and a CUDA
graph would read that copy's source again at every replay.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, chain
from math import gcd, prod
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.backends.triton.launch import INTERPRETED, cdiv, launch, power_of_two
from moe_kernels.backends.triton.numerics import narrow

_TILE_BYTES = 16384
_WARPS, _FLAT_WARPS = 4, 16
_WIDTH, _TRANSPOSED_WIDTH = 512, 128
_WORDS = 448  # of 8 bytes: with the other arguments, the 4 KiB that a launch can carry
_GROUP = tl.constexpr(8)
# Triton compiles anew for an argument of 1, a multiple of 16, or another width. `2 * n + _BIAS` is never one.
_BIAS = tl.constexpr(2**62 + 1)
_BY_SIZE = {1: tl.int8, 2: tl.int16, 4: tl.int32, 8: tl.int64}
_NUMBERS = {torch.bool: tl.uint8} | {
    getattr(torch, name): getattr(tl, name)
    for name in ("uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
}


class _Axis(NamedTuple):
    """What the inputs of one launch share of an axis."""

    size: int  # for the joined axis, per unit of an input's length
    out_stride: int
    joined: bool
    dense: bool  # the inputs' stride is 1


@triton.jit
def _find_record(records: tl.tuple, FIELDS: tl.constexpr) -> tl.tuple:
    """The last record whose first program is not after this one.

    Arguments have no run-time index, so a branch finds the group of records and selects find the record.
    """
    program, record = 2 * tl.program_id(0).to(tl.int64) + _BIAS, records[:FIELDS]
    span: tl.constexpr = _GROUP * FIELDS
    for group in tl.static_range(0, len(records), span):
        after = records[group + span] if group + span < len(records) else program + 1
        if (records[group] <= program) & (program < after):
            for at in tl.static_range(group, group + span, FIELDS):
                if records[at] <= program:
                    record = records[at : at + FIELDS]
    return [word - _BIAS >> 1 for word in record]


@triton.jit
def _multiple(value: tl.tensor, OF: tl.constexpr) -> tl.tensor:
    """`value`, in a form that shows the compiler what divides it."""
    return value // OF * OF


@triton.jit
def _pointer(address: tl.tensor, TYPE: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(address.to(tl.pointer_type(TYPE)), VECTOR * TYPE.primitive_bitwidth // 8)


@triton.jit
def cat_kernel(
    records: tl.tuple,
    sizes: tl.tuple,
    out_strides: tl.tuple,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    JOINED: tl.constexpr,
    DENSE: tl.constexpr,
    OUT_DENSE: tl.constexpr,
    VECTOR: tl.constexpr,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    """A record is an input's first program, address, address in the result, length, and strides."""
    record = _find_record(records, 4 + len(sizes))
    tile = tl.program_id(0) - record[0].to(tl.int32)
    source, target = _pointer(record[1], SOURCE, VECTOR), _pointer(record[2], TARGET, VECTOR)
    inside = tl.full([HEIGHT, WIDTH], True, tl.int1)
    for axis in tl.static_range(len(sizes)):
        size = sizes[axis] * record[3] if axis == JOINED else sizes[axis]
        if (axis == DENSE) | (axis == OUT_DENSE):
            size = _multiple(size, VECTOR)
        step = WIDTH if axis == 0 else HEIGHT if axis == 1 else 1
        tiles = tl.cast((size + step - 1) // step, tl.int32)
        index = (tile % tiles).to(tl.int64) * step
        if axis < 2:
            index += tl.arange(0, WIDTH)[None, :] if axis == 0 else tl.arange(0, HEIGHT)[:, None]
            inside &= index < size
        source += index if axis == DENSE else index * _multiple(record[4 + axis], VECTOR)
        target += index if axis == OUT_DENSE else index * _multiple(out_strides[axis], VECTOR)
        tile //= tiles
    values = tl.load(source, inside)
    if SOURCE != TARGET and (SOURCE.is_bf16() or TARGET.is_bf16() or TARGET.is_fp16()):
        values = narrow(values.to(tl.float32), TARGET)  # by way of float32, as torch converts
    tl.store(target, values, inside)


@lru_cache(4096)
def _collapse(
    shape: tuple[int, ...], out_strides: tuple[int, ...], dim: int, strides: tuple[int, ...]
) -> tuple[tuple[_Axis, ...], tuple[int, ...]]:
    """The fewest axes that describe an input's copy, the result's fastest first, and the input's strides."""
    axes: list[_Axis] = []
    kept: list[int] = []
    for d in sorted(range(len(shape)), key=out_strides.__getitem__):
        if shape[d] == 1 and d != dim:
            continue
        last = axes[-1] if axes and not axes[-1].joined else None
        if last and (strides[d], out_strides[d]) == (last.size * kept[-1], last.size * last.out_stride):
            axes[-1] = last._replace(size=last.size * shape[d], joined=d == dim)
        else:
            axes.append(_Axis(shape[d], out_strides[d], d == dim, strides[d] == 1))
            kept.append(strides[d])
    return tuple(axes), tuple(kept)


def _tiling(axes: Sequence[_Axis], length: int, area: int) -> tuple[list[int], int, int]:
    """An order of the axes, and the width and height of a tile over the first two, for a typical `length`."""
    if len(axes) == 1:
        return [0], area, 1
    extents = [power_of_two(axis.size * length if axis.joined else axis.size) for axis in axes]
    # Where the inputs are dense along another axis than the result, a tile must span both.
    across = [axis.dense and not axes[0].dense for axis in axes]
    order = [0, *sorted(range(1, len(axes)), key=lambda a: (across[a], extents[a]), reverse=True)]
    width = min(extents[0], _TRANSPOSED_WIDTH if any(across) else _WIDTH)
    height = min(extents[order[1]], area // width)
    return order, area // height, height


def _copy(axes: Sequence[_Axis], types: tuple, inputs: list[tuple], device: torch.device) -> None:
    """Copy inputs of one type and layout. Each is an address, an address in the result, length, strides."""
    sources, targets, lengths, all_strides = zip(*inputs, strict=True)
    source_bytes, target_bytes = (kind.primitive_bitwidth // 8 for kind in types)
    area = _TILE_BYTES // max(source_bytes, target_bytes)
    order, width, height = _tiling(axes, sum(lengths) // len(lengths), area)
    columns = list(zip(*all_strides, strict=True))
    axes, strides = [axes[a] for a in order], [columns[a] for a in order]
    sizes, out_strides, is_joined, is_dense = zip(*axes, strict=True)
    joined, dense = is_joined.index(True), is_dense.index(True) if any(is_dense) else -1
    out_dense = 0 if out_strides[0] == 1 else -1

    vector = 16 // min(source_bytes, target_bytes)  # how many elements can move as one
    vector = gcd(vector, gcd(*sources) // source_bytes, gcd(*targets) // target_bytes)
    for a, size in enumerate(sizes):
        run = size * gcd(*lengths) if a == joined else size
        vector = gcd(vector, run if a == dense else gcd(*strides[a]))
        vector = gcd(vector, run if a == out_dense else out_strides[a])

    steps = [width, height, *[1] * len(axes)]
    layers = prod(cdiv(size, steps[a]) for a, size in enumerate(sizes) if a != joined)
    unit, step = sizes[joined], steps[joined]
    programs = [-(-length * unit // step) * layers for length in lengths]
    fields, bias = 4 + len(axes), _BIAS.value
    group = _GROUP.value
    batch = group if len(inputs) <= group else max(_WORDS // fields // group, 1) * group
    constants = *types, joined, dense, out_dense, vector, width, height
    warps = _WARPS if len(axes) > 1 else _FLAT_WARPS
    for begin in range(0, len(inputs), batch):
        *firsts, total = accumulate(programs[begin : begin + batch], initial=0)
        rest = (column[begin : begin + batch] for column in (sources, targets, lengths, *strides))
        words = [2 * value + bias for value in chain.from_iterable(zip(firsts, *rest, strict=True))]
        words += [2 * total + bias] * (batch * fields - len(words))  # records that no program reaches
        launch(cat_kernel, device, total, (tuple(words), sizes, out_strides), constants, num_warps=warps)


def _element_types(dtype: torch.dtype, out: Tensor) -> tuple | None:
    """The types in which the kernel loads and stores, or None if it cannot make this copy."""
    if INTERPRETED and not out.is_cpu:  # the interpreter would follow the addresses on the host
        return None
    if dtype == out.dtype:
        return (_BY_SIZE[dtype.itemsize],) * 2 if dtype.itemsize in _BY_SIZE else None
    return (_NUMBERS[dtype], _NUMBERS[out.dtype]) if {dtype, out.dtype} <= _NUMBERS.keys() else None


def cat(tensors: Sequence[Tensor], dim: int, out: Tensor) -> None:
    """`Backend.cat`."""
    if out.numel() == 0:
        return
    shape, out_strides = (*out.shape[:dim], 1, *out.shape[dim + 1 :]), out.stride()
    base, pitch, start = out.data_ptr(), out_strides[dim] * out.itemsize, 0
    launches: dict[tuple, list[tuple]] = defaultdict(list)
    before = None
    for tensor in tensors:
        if length := tensor.shape[dim]:
            if (layout := (tensor.dtype, tensor.stride())) != before:  # neighbours are usually alike
                axes, strides = _collapse(shape, out_strides, dim, layout[1])
                types, before = _element_types(layout[0], out), layout
                inputs = launches[axes, types] if types else None
            if inputs is None:
                out.narrow(dim, start, length).copy_(tensor)
            else:
                inputs.append((tensor.data_ptr(), base + start * pitch, length, strides))
            start += length
    for (axes, types), inputs in launches.items():
        _copy(axes, types, inputs, out.device)

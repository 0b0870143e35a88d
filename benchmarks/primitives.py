"""The cases for the routing plan, the sort, the cat and the grouped matmuls, each beside its torch twin."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.experts import randn, random_routing
from benchmarks.measure import OURS, TOLERANCE, Case, Forward, Work
from benchmarks.shapes import Shape
from benchmarks.timing import best_device
from moe_kernels import grouped_matmul_slice_k, grouped_matmul_slice_m, radix_sort, strided_cat
from moe_kernels.backends import get_backend, requested_backend

TORCH = "torch-eager"
PLAN_EXPERTS, PLAN_TOP_K = 128, 8
CAT_WIDTH = 2048
CATS = [  # layout, inputs, rows in each
    ("contiguous", 8, 16384),
    ("contiguous", 64, 2048),
    ("contiguous", 512, 256),
    ("sliced", 8, 16384),
    ("transposed", 8, 16384),
    ("expanded", 8, 16384),
    ("sliced", 512, 256),
]


def primitive_cases(shapes: dict[str, Shape], shrink: int) -> Iterator[Case]:
    """The matmuls take their sizes from `shapes`; the other sizes are fixed, and divided by `shrink`."""

    def small(size: int) -> int:
        return max(size // shrink, 1)

    for power in (11, 13, 15, 17):
        tokens = small(2**power)
        yield Case("plan", f"{tokens * PLAN_TOP_K} slots", partial(_plan, tokens))
    lengths = [(small(2**power),) for power in (16, 20, 24)]
    for size in [*lengths, (small(16384), 128), (64, small(65536))]:
        yield Case("sort", f"float32 {list(size)}", partial(_sort, size, torch.float32))
    for dtype in (torch.bfloat16, torch.int64):
        label = f"{str(dtype).removeprefix('torch.')} {list(lengths[1])}"
        yield Case("sort", label, partial(_sort, lengths[1], dtype))
    for name, size in itertools.product(("int32", "int64"), lengths):
        keys = partial(_sort, size, getattr(torch, name), key_bits=8)
        yield Case("sort-8-bits", f"{name} {list(size)}", keys)
    for layout, count, rows in CATS:
        label = f"{count} {layout} [{small(rows)}, {CAT_WIDTH}]"
        yield Case("cat", label, partial(_cat, layout, count, small(rows), CAT_WIDTH))
    for group, make in {"slice-m": _slice_m, "slice-k": _slice_k}.items():
        yield from (Case(group, name, partial(make, shape), shape) for name, shape in shapes.items())


def _exact(ours: Forward, theirs: Forward) -> Work:
    return Work(contenders={OURS: ours, TORCH: theirs}, reference=theirs)


def _plan(tokens: int) -> Work:
    def ours() -> tuple[Tensor, Tensor]:
        # As the layer makes it: inside the op of the whole step, with no op of its own.
        plan = get_backend(requested_backend(), expert_ids.device).plan(expert_ids, PLAN_EXPERTS)
        return plan.order, plan.group_ends

    def argsort_and_counts() -> tuple[Tensor, Tensor]:
        slots = expert_ids.flatten()
        # Unlike `bincount`, this does not wait for the device.
        counts = slots.new_zeros(PLAN_EXPERTS).scatter_add_(0, slots, ones)
        return slots.argsort(stable=True), counts.cumsum(0)

    expert_ids, _ = random_routing(Shape(tokens, 1, 1, PLAN_EXPERTS, PLAN_TOP_K))
    ones = torch.ones_like(expert_ids).flatten()
    return _exact(ours, argsort_and_counts)


def _sort(size: tuple[int, ...], dtype: torch.dtype, key_bits: int | None = None) -> Work:
    keys = torch.empty(size, dtype=dtype, device=best_device())
    if dtype.is_floating_point:
        keys.normal_()
    else:
        keys.random_(0, key_bits and 2**key_bits)
    return _exact(partial(radix_sort, keys, key_bits=key_bits), partial(torch.sort, keys, stable=True))


def _cat(layout: str, count: int, rows: int, width: int) -> Work:
    new = partial(torch.randn, dtype=torch.bfloat16, device=best_device())
    layouts: dict[str, Callable[[], Tensor]] = {
        "contiguous": lambda: new(rows, width),
        "sliced": lambda: new(rows, 2 * width)[:, width:],
        "transposed": lambda: new(width, rows).mT,
        "expanded": lambda: new(1, width).expand(rows, width),
    }
    tensors = [layouts[layout]() for _ in range(count)]
    return _exact(partial(strided_cat, tensors), partial(torch.cat, tensors))


def _groups(shape: Shape) -> tuple[Tensor, list[slice]]:
    ends = random_routing(shape)[0].flatten().bincount(minlength=shape.experts).cumsum(0).int()
    return ends, [slice(*bounds) for bounds in itertools.pairwise([0, *ends.tolist()])]


def _matmul(
    shape: Shape, ours: Callable, operands: tuple[Tensor, Tensor, Tensor], reference: Forward
) -> Work:
    return Work(
        contenders={OURS: partial(ours, *operands), TORCH: partial(torch._grouped_mm, *operands)},
        reference=reference,
        tolerance=TOLERANCE[shape.torch_dtype],
        flops=4 * shape.rows * shape.hidden * shape.ffn,
    )


def _slice_m(shape: Shape) -> Work:
    """The up projection: `[T * K, H]` rows times `[E, 2I, H]` weights, transposed."""

    def reference() -> Tensor:
        return torch.cat([rows[g].float() @ w.float() for g, w in zip(groups, weight, strict=True)])

    ends, groups = _groups(shape)
    rows = randn(shape, shape.rows, shape.hidden)
    weight = randn(shape, shape.experts, 2 * shape.ffn, shape.hidden, std=shape.hidden**-0.5).mT
    return _matmul(shape, grouped_matmul_slice_m, (rows, weight, ends), reference)


def _slice_k(shape: Shape) -> Work:
    """The gradient of the up projection's weights: `[2I, T * K]` times `[T * K, H]`."""

    def reference() -> Tensor:
        return torch.stack([grad[:, g].float() @ rows[g].float() for g in groups])

    ends, groups = _groups(shape)
    grad, rows = randn(shape, shape.rows, 2 * shape.ffn).mT, randn(shape, shape.rows, shape.hidden)
    return _matmul(shape, grouped_matmul_slice_k, (grad, rows, ends), reference)

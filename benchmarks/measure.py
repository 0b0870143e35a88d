"""One comparison: check every contender's results, weigh its memory, then time those that were right."""

import gc
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.shapes import Shape
from benchmarks.timing import Run, host_time, interleaved, kernel_times, synchronize

OURS, BOUND, FROZEN = "ours", "dense-bound", "frozen"
TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 1e-4}  # of the relative error norm

Forward = Callable[[], Tensor | Sequence[Tensor]]
Row = dict[str, Any]  # one contender's figures, as they stand in the JSON


@dataclass(kw_only=True)
class Work:
    """The same computation, done several ways."""

    contenders: dict[str, Forward]
    reference: Forward
    tolerance: float = 0.0
    flops: int = 0
    leaves: Sequence[Tensor] = field(default_factory=list)  # a step includes their gradients
    d_out: Tensor | None = None
    # Makers of runs that do a part of the work, and so are timed but not checked.
    bounds: dict[str, Callable[[], Run]] = field(default_factory=dict)


class Case(NamedTuple):
    """A line of the report. Its tensors are made only when its turn comes."""

    group: str
    label: str
    make: Callable[[], Work]
    shape: Shape | None = None


class WrongResultError(ValueError):
    """A contender disagrees with the reference."""


def measure(
    work: Work, names: Sequence[str], rounds: int, seconds: float, profile: str | None = None
) -> dict[str, Row]:
    """The figures of the contenders in `names`. A peer that fails gets a reason; our failure is raised."""
    want = _step(work, work.reference)
    rows: dict[str, Row] = {}
    runs: dict[str, Run] = {}
    for name, forward in work.contenders.items():
        if name not in names:
            continue
        try:
            rows[name] = _check(work, forward, want) | _memory(work, forward)
            runs[name] = partial(_step, work, forward)
        except Exception as error:
            if name.startswith(OURS):
                raise
            rows[name] = {"failed": f"{type(error).__name__}: {error}".splitlines()[0]}
    del want
    for name, make in work.bounds.items():
        if name in names:
            rows[name], runs[name] = {}, make()
    for name, ms in interleaved(runs, rounds, seconds).items():
        rows[name] |= {"ms": ms} | ({"tflops": work.flops / ms / 1e9} if work.flops else {})
    if OURS in runs and torch.accelerator.is_available():
        rows[OURS]["host_ms"] = host_time(runs[OURS], seconds)
    if profile in runs:
        rows[profile]["kernels"] = kernel_times(runs[profile])
    return rows


@torch.no_grad()
def relative_error(got: Tensor, want: Tensor) -> float:
    """The error's norm over that of `want`; infinite for NaN, another shape, or unequal integers."""
    if got.shape != want.shape:
        return math.inf
    if torch.equal(got, want):
        return 0.0
    if not want.is_floating_point():
        return math.inf
    # In pieces, since a float32 copy of the largest gradients does not fit.
    pieces = zip(got.chunk(16), want.chunk(16), strict=True)
    norms = [torch.stack([(a.float() - b.float()).norm(), b.float().norm()]) for a, b in pieces]
    error, size = torch.stack(norms).norm(dim=0)
    return (error / size).nan_to_num(math.inf, math.inf).item()


def _as_list(result: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def _gradients(work: Work, outputs: list[Tensor]) -> Sequence[Tensor]:
    return torch.autograd.grad(outputs, work.leaves, work.d_out) if work.leaves else ()


def _step(work: Work, forward: Forward) -> list[Tensor]:
    outputs = _as_list(forward())
    return [*outputs, *_gradients(work, outputs)]


def _check(work: Work, forward: Forward, want: Sequence[Tensor]) -> Row:
    began = time.perf_counter()
    got = _step(work, forward)
    synchronize()
    first_call = time.perf_counter() - began
    error = max(relative_error(*pair) for pair in zip(got, want, strict=True))
    if error > work.tolerance:
        raise WrongResultError(f"the error is {error:.1e}, and {work.tolerance:.0e} is allowed")
    repeatable = all(map(torch.equal, got, _step(work, forward)))
    return {"error": error, "repeatable": repeatable, "first_call_s": first_call}


def _memory(work: Work, forward: Forward) -> Row:
    """Memory kept for backward, and the step's peak. Neither counts inputs, outputs or gradients."""
    if not torch.accelerator.is_available():
        return {}
    gc.collect()  # or tensors that an earlier call left in cycles would be freed while we count
    synchronize()
    before = torch.accelerator.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    results = _as_list(forward())
    kept = torch.accelerator.memory_allocated() - before - sum(t.nbytes for t in results)
    results += _gradients(work, results)
    peak = torch.accelerator.max_memory_allocated() - before - sum(t.nbytes for t in results)
    return {"kept_mib": kept / 2**20, "peak_mib": peak / 2**20}

"""Clocks that are fair on an accelerator."""

import math
import random
import statistics
import time
from collections.abc import Callable

import torch
from torch.autograd import DeviceType

Run = Callable[[], object]


def best_device() -> torch.device:
    """The accelerator, or the CPU where there is none."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def synchronize() -> None:
    """Wait for the accelerator, if there is one."""
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()


def elapsed(run: Run, repeats: int = 1) -> float:
    """Seconds a call, over calls made back to back: the host's time counts where it is the slower side."""
    synchronize()
    began = time.perf_counter()
    for _ in range(repeats):
        run()
    synchronize()
    return (time.perf_counter() - began) / repeats


def sustained(run: Run, seconds: float) -> float:
    """Time `seconds` of calls after two thirds of that untimed: a card's clock lags behind its load."""
    spent, repeats = 0.0, 1
    while True:
        each = elapsed(run, repeats)
        spent += each * repeats
        if spent >= seconds * 2 / 3:
            return elapsed(run, math.ceil(seconds / each))
        repeats = min(4 * repeats, math.ceil((seconds * 2 / 3 - spent) / each))


def interleaved(runs: dict[str, Run], rounds: int, seconds: float) -> dict[str, float]:
    """Each run's median milliseconds. The runs take turns, in a new order each round."""
    orders = (random.sample(list(runs), len(runs)) for _ in range(rounds))
    times = [{name: sustained(runs[name], seconds) for name in order} for order in orders]
    return {name: 1000 * statistics.median(turn[name] for turn in times) for name in runs}


def host_time(run: Run, seconds: float, calls: int = 10) -> float:
    """The host's median milliseconds a call, over bursts that are too short to fill the device's queue."""
    bursts, end = [], time.perf_counter() + seconds
    while True:
        synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            run()
        bursts.append(time.perf_counter() - began)
        if began >= end:
            return 1000 * statistics.median(bursts) / calls


def kernel_times(run: Run, repeats: int = 10) -> list[tuple[str, float]]:
    """A call's kernels in launch order, with their mean milliseconds. On a CPU, the operators by cost."""
    with torch.profiler.profile(acc_events=True) as profile:
        elapsed(run, repeats)
    kernels = [e for e in profile.events() if e.device_type != DeviceType.CPU and not e.is_user_annotation]
    kernels.sort(key=lambda event: event.time_range.start)
    count, names = len(kernels) // repeats, [event.name for event in kernels]
    if kernels and names == names[:count] * repeats:
        return [
            (names[i], statistics.mean(event.device_time for event in kernels[i::count]) / 1000)
            for i in range(count)
        ]
    # No kernels, or calls that differ: sum by name.
    totals = [
        (row.key, (row.self_device_time_total if kernels else row.self_cpu_time_total) / repeats / 1000)
        for row in profile.key_averages()
        if not kernels or row.device_type != DeviceType.CPU
    ]
    return sorted(totals, key=lambda total: -total[1])[:20]

"""Results as text, and the record of where they were taken."""

import json
import platform
import statistics
from collections import defaultdict
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks.measure import OURS, Row
from benchmarks.shapes import Shape
from benchmarks.timing import best_device
from moe_kernels.backends import AUTOMATIC, default_backend, requested_backend

Result = dict[str, Any]  # a case's "group", "label", "shape" and "rows"

_COLUMNS = {  # key -> (heading, format)
    "ms": ("ms", ".3f"),
    "ratio": ("/ ours", ".2f"),
    "tflops": ("TFLOP/s", ".3g"),
    "host_ms": ("host ms", ".2f"),
    "kept_mib": ("kept MiB", ".0f"),
    "peak_mib": ("peak MiB", ".0f"),
    "error": ("error", ".1e"),
    "repeatable": ("same bits", ""),
    "first_call_s": ("first s", ".1f"),
}
HEADING = " " * 18 + "".join(f"{heading:>10}" for heading, _ in _COLUMNS.values())


def environment() -> dict[str, str]:
    """The hardware, the back end and the versions."""
    device, backend = best_device(), requested_backend()
    name = getattr(torch.get_device_module(device), "get_device_name", lambda: device.type)()
    found = {
        "device": name,
        "host": f"{platform.system()} {platform.machine()}, {torch.get_num_threads()} threads",
        "backend": default_backend(device, torch.bfloat16)[0] if backend == AUTOMATIC else backend,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    for package in ("moe-training-kernels", "triton", "torch-npu", "sonic-moe"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def load(path: Path) -> dict[str, Any]:
    """A saved run."""
    try:
        record = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(record, dict) or not record.get("environment") or not record.get("results"):
        raise ValueError(f"{path} is not a run saved by this command")
    return record


def ratios(rows: dict[str, Row]) -> dict[str, float]:
    """Each timed contender's time over ours."""
    return {name: row["ms"] / rows[OURS]["ms"] for name, row in rows.items() if "ms" in row and OURS in rows}


def by_group(results: list[Result]) -> dict[str, list[Result]]:
    """The results under their groups' names, in order."""
    groups = defaultdict(list)
    for result in results:
        groups[result["group"]].append(result)
    return groups


def table(result: Result) -> str:
    """One case's lines, to stand under `HEADING`."""
    shape = result["shape"] or {}
    sizes = " ".join(f"{key}={value}" for key, value in shape.items() if value != getattr(Shape, key, None))
    lines, over_ours = [f"{result['group']} {result['label']}  {sizes}".rstrip()], ratios(result["rows"])
    for name, row in result["rows"].items():
        row = row | {"ratio": over_ours.get(name)}
        cells = (
            "" if row.get(key) is None else format(row[key], spec) for key, (_, spec) in _COLUMNS.items()
        )
        figures = f"not timed: {row['failed']}" if "failed" in row else "".join(f"{c:>10}" for c in cells)
        lines.append(f"  {name:16}{figures}".rstrip())
        if kernels := row.get("kernels"):
            total = "all of these", sum(ms for _, ms in kernels)
            lines += [f"{ms:28.3f}  {kernel[:80]}" for kernel, ms in [*kernels, total]]
    return "\n".join(lines)


def summary(results: list[Result]) -> str:
    """Each contender's time over ours, as a geometric mean and a range for each group."""
    lines = []
    for group, members in by_group(results).items():
        found = [ratios(result["rows"]) for result in members]
        for name in dict.fromkeys(name for case in found for name in case if name != OURS):
            values = [case[name] for case in found if name in case]
            lines.append(
                f"{group}: {name} takes {statistics.geometric_mean(values):.2f} times our time "
                f"(geometric mean of {len(values)}, from {min(values):.2f} to {max(values):.2f})"
            )
    return "\n".join(lines)

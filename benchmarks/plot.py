"""Results as a picture: a row of panels for each group of cases."""

import math
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.measure import OURS
from benchmarks.report import Result, by_group, ratios

COLOURS = {
    "ours": "#0072b2",
    "ours-low-memory": "#56b4e9",
    "sonic": "#009e73",
    "torch-compiled": "#d55e00",
    "torch-eager": "#e69f00",
    "dense-bound": "#bbbbbb",
}
LABELS = {
    "ms": "ms (lower is better)",
    "ratio": "time over ours (lower is better)",
    "tflops": "TFLOP/s (higher is better)",
    "peak_mib": "peak working memory, MiB (lower is better)",
}


def draw(record: dict[str, Any], path: Path) -> None:
    """Draw a run's JSON record."""
    groups = by_group(record["results"])
    figure = Figure(figsize=(11, 3.2 * len(groups) + 0.6), layout="constrained")
    figure.suptitle("{device}, torch {torch}".format(**record["environment"]))
    legend: dict[str, Any] = {}
    rows = figure.subfigures(len(groups), squeeze=False)[:, 0]
    for row, (group, results) in zip(rows, groups.items(), strict=True):
        is_sweep = group.startswith("sweep")
        keys = ["ms" if is_sweep else "tflops" if _series(results, "tflops") else "ratio"]
        if any(peak >= 1 for peak in _series(results, "peak_mib").get(OURS, [])):
            keys.append("peak_mib")
        for axes, key in zip(row.subplots(1, len(keys), squeeze=False)[0], keys, strict=True):
            (_lines if is_sweep else _bars)(axes, results, key)
            axes.set_title(f"{group}: {LABELS[key]}", fontsize=10, parse_math=False)
            axes.spines[["top", "right"]].set_visible(False)
            legend |= {name: handle for handle, name in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(handles=legend.values(), loc="outside lower center", ncols=len(COLOURS), frameon=False)
    figure.savefig(path, dpi=110)


def _series(results: list[Result], key: str) -> dict[str, list[float]]:
    """Each contender's figure in every case, or NaN where it has none."""
    if key == "ratio":
        cases = [ratios(result["rows"]) for result in results]
    else:
        cases = [{name: row.get(key, math.nan) for name, row in result["rows"].items()} for result in results]
    found = {name: [case.get(name, math.nan) for case in cases] for name in COLOURS}
    return {name: values for name, values in found.items() if not all(map(math.isnan, values))}


def _bars(axes: Axes, results: list[Result], key: str) -> None:
    series = _series(results, key)
    for index, (name, values) in enumerate(series.items()):
        places = [case - 0.4 + 0.8 * (index + 0.5) / len(series) for case in range(len(results))]
        axes.bar(places, values, 0.8 / len(series), color=COLOURS[name], label=name)
    labels = [result["label"] for result in results]
    axes.set_xticks(range(len(labels)), labels, rotation=25, ha="right", fontsize=8, parse_math=False)


def _lines(axes: Axes, results: list[Result], key: str) -> None:
    factors = [int(result["label"].removeprefix("x")) for result in results]
    for name, values in _series(results, key).items():
        axes.plot(factors, values, "o-", color=COLOURS[name], label=name)
    axes.set_xticks(factors, [result["label"] for result in results])
    # From zero, so that a cost in proportion to the size is a line through the origin.
    axes.set(xlim=0, ylim=(0, 1.05 * axes.get_ylim()[1]))

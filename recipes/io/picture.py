"""The picture at the end of a run, and that of several runs."""

from pathlib import Path

import numpy as np
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from moe_kernels.recipes.errors import InputError, explained
from moe_kernels.recipes.io.metrics import read_metrics


def draw(folder: Path) -> None:
    """Write `training.png`: the losses, and the last recorded load of each layer's experts."""
    losses: dict[str, dict[int, float]] = {"loss": {}, "held_out_loss": {}}
    loaded = None
    for record in read_metrics(folder):
        for name in losses.keys() & record.keys():
            losses[name][record["step"]] = record[name]
        loaded = record if "expert_load" in record else loaded

    figure = Figure(figsize=(11, 4), layout="constrained")
    curves, grid = figure.subplots(1, 2)
    for values, label, style in zip(losses.values(), ("training", "held out"), ("-", "o-"), strict=True):
        curves.plot(list(values), list(values.values()), style, label=label)
    curves.set(title="Loss", xlabel="step", ylabel="nats a token")
    curves.legend()
    if loaded is not None:
        load = np.array(loaded["expert_load"], dtype=float)
        load /= load.mean(axis=1, keepdims=True).clip(min=1e-9)
        colours = TwoSlopeNorm(vmin=0, vcenter=1, vmax=max(load.max(), 2))
        image = grid.imshow(load, aspect="auto", cmap="coolwarm", norm=colours)
        figure.colorbar(image, label="÷ an even share")
        grid.set(title=f"Expert load at step {loaded['step']}", xlabel="expert", ylabel="MoE layer")
    for axis in (curves.xaxis, grid.xaxis, grid.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.savefig(folder / "training.png", dpi=120)


def compare(folders: list[Path], path: Path) -> list[str]:
    """Draw the runs' curves together into `path`. Returns a line on each run's last losses."""
    titles = {
        "loss": "Training loss",
        "held_out_loss": "Held-out loss",
        "max_load": "Busiest expert ÷ an even share",
    }
    figure = Figure(figsize=(15, 4), layout="constrained")
    panels = dict(zip(titles, figure.subplots(1, 3), strict=True))
    lines, curves = [], []
    for number, folder in enumerate(folders):
        if not (folder / "metrics.jsonl").is_file() or not (records := list(read_metrics(folder))):
            raise InputError(f"there is no run with metrics in {folder}")
        line = f"{folder}: step {records[-1]['step']}"
        for name, panel in panels.items():
            points = {record["step"]: np.max(record[name]) for record in records if name in record}
            style = {"color": f"C{number}", "marker": "o" if name == "held_out_loss" else ""}
            curve = panel.plot(list(points), list(points.values()), **style)
            line += f", {name} {[*points.values()][-1]:.4f}" if points else ""
        lines.append(line)
        curves += curve
    for name, panel in panels.items():
        panel.set(title=titles[name], xlabel="step")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    for label in panels["loss"].legend(curves, [f" {folder}" for folder in folders]).get_texts():
        label.set_parse_math(False)  # a folder's name is no formula
    with explained(f"cannot write {path}", ValueError, OSError):
        figure.savefig(path, dpi=120)
    return lines

"""The picture at the end of a run."""

from pathlib import Path

import numpy as np
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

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

"""Any recipe, made small enough for one GPU or a CPU. The routing stays as it is."""

from typing import NamedTuple

from moe_kernels.recipes.config.recipe import BYTE_VALUES
from moe_kernels.recipes.config.settings import Settings


class Scale(NamedTuple):
    """Upper limits for a recipe's settings, and the values that replace others."""

    limits: Settings
    values: Settings


SCALES = {
    "gpu": Scale(
        {"model.hidden_size": 1024, "model.layers": 4, "model.head_size": 64}
        | {"train.seq_len": 1024, "train.batch_size": 16, "train.steps": 1000, "train.warmup_steps": 50},
        {"train.learning_rate": 1e-3},
    ),
    "cpu": Scale(
        {"model.hidden_size": 64, "model.layers": 2, "model.head_size": 16}
        | {"train.seq_len": 64, "train.batch_size": 16, "train.steps": 200, "train.warmup_steps": 20},
        {"train.learning_rate": 5e-3, "train.dtype": "auto"},
    ),
}


def scaled(full: Settings, name: str) -> Settings:
    """A recipe's settings at the named scale. Widths shrink with the hidden size, to whole heads."""
    limits, values = SCALES[name]
    small = full | {key: min(full[key], limit) for key, limit in limits.items()} | values
    ratio, unit = small["model.hidden_size"] / full["model.hidden_size"], small["model.head_size"]
    for key in ("model.dense_ffn_size", "moe.ffn_size", "moe.shared_ffn_size"):
        small[key] = min(full[key], unit * max(round(full[key] * ratio / unit), 1))
    small["model.heads"], small["model.kv_heads"] = max(small["model.hidden_size"] // unit, 1), 0
    dense = small["model.dense_layers"] = min(full["model.dense_layers"], 1)
    small["model.moe_every"] = min(full["model.moe_every"], small["model.layers"] - dense)
    small["train.accumulation"] = 1
    if not (full["data.paths"] or full["data.tokenizer"]):
        small["model.vocab_size"] = BYTE_VALUES
    return small

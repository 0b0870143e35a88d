"""Running `moe-train` in this process, and reading what it wrote."""

from pathlib import Path

from moe_kernels.recipes.cli import main
from moe_kernels.recipes.config.request import new_request
from moe_kernels.recipes.io.metrics import read_metrics

MICRO = Path(__file__).with_name("micro.toml")


def command(*words):
    return main([str(word) for word in words])


def train(out, *words, status=0):
    """Run the micro recipe, and return its records without the timings."""
    assert command(MICRO, "--out", out, *words) == status
    return records(out)


def records(out):
    timings = ("tokens_per_second", "mfu")
    return [
        {key: value for key, value in record.items() if key not in timings} for record in read_metrics(out)
    ]


def column(found, key="loss"):
    return [record[key] for record in found if key in record]


def recipe(name=MICRO, scale=None, **options):
    """`train__steps=3` sets train.steps."""
    return new_request(str(name), scale, {k.replace("__", "."): v for k, v in options.items()}).recipe


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}

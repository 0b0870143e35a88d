"""The experts' step in FP8, with and without the cache of cast weights, beside the 16-bit step."""

import argparse
import random
import statistics
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import torch

from benchmarks.experts import expert_work
from benchmarks.measure import OURS, Row, Work, measure
from benchmarks.options import require_positive
from benchmarks.report import environment
from benchmarks.shapes import CORE_SHAPES, parse_shape
from moe_kernels import fp8_weight_cache

PLAIN, CACHED, UNCACHED = f"{OURS}-16", f"{OURS}-fp8-cached", f"{OURS}-fp8"
BLOCKS: dict[str, Callable[[], AbstractContextManager]] = {
    PLAIN: nullcontext,
    CACHED: fp8_weight_cache,
    UNCACHED: nullcontext,
}
TOLERANCE, TINY_TOLERANCE = 7e-2, 0.15  # of the relative error norm, which scatters in small results


def compare(work: Work, rounds: int, seconds: float, profile: bool) -> dict[str, Row]:
    """Each contender's figures. They take turns, in a new order each round."""
    turns: dict[str, list[Row]] = {name: [] for name in BLOCKS}
    for _ in range(rounds):
        for name in random.sample(list(BLOCKS), len(BLOCKS)):
            with BLOCKS[name]():
                turns[name].append(measure(work, [name], 1, seconds, name if profile else None)[name])
    return {name: rows[0] | {"ms": statistics.median(r["ms"] for r in rows)} for name, rows in turns.items()}


def main(argv: Sequence[str]) -> None:
    """Run the command."""
    tiny = not torch.accelerator.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shapes", nargs="+", default=list(CORE_SHAPES), help="as for `python -m benchmarks`")
    add("--rounds", type=int, default=1 if tiny else 3, help="turns that each contender gets")
    add("--seconds", type=float, default=0.01 if tiny else 0.3, help="timed in a turn")
    add("--profile", action="store_true", help="also list each kernel's milliseconds")
    args = parser.parse_args(argv)
    require_positive(parser, args, "rounds", "seconds")
    try:
        shapes = {text: parse_shape(text, 64 if tiny else 1) for text in args.shapes}
    except ValueError as error:
        parser.error(str(error))
    print(", ".join(f"{key} {value}" for key, value in environment().items()))
    print("| shape | contender | ms | speed-up | error | kept MiB | peak MiB |\n|---|---|" + "--:|" * 5)
    for text, shape in shapes.items():
        fp8 = {"precision": "fp8"}
        work = expert_work(shape, {PLAIN: {}, CACHED: fp8, UNCACHED: fp8})
        rows = compare(
            replace(work, tolerance=TINY_TOLERANCE if tiny else TOLERANCE),
            args.rounds,
            args.seconds,
            args.profile,
        )
        for name, row in rows.items():
            memory = " | ".join(f"{row.get(key, torch.nan):.0f}" for key in ("kept_mib", "peak_mib"))
            times = f"{row['ms']:.2f} | {rows[PLAIN]['ms'] / row['ms']:.2f}"
            print(f"| {text} | {name} | {times} | {row['error']:.1e} | {memory} |", flush=True)
            if args.profile:
                print("  ", ", ".join(f"{kernel[:24]} {ms:.2f}" for kernel, ms in row["kernels"]))


if __name__ == "__main__":
    main(sys.argv[1:])

"""Check and time moe_kernels beside its peers, on the best device present."""

import argparse
import dataclasses
import json
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks import report
from benchmarks.experts import LOW_MEMORY, adapter_cases, expert_cases, layer_cases, sweep_cases
from benchmarks.measure import BOUND, FROZEN, OURS, Case, WrongResultError, measure
from benchmarks.options import require_positive
from benchmarks.primitives import primitive_cases
from benchmarks.shapes import CORE_SHAPES, FIELDS, SHAPES, parse_shape
from benchmarks.timing import best_device
from moe_kernels import use_backend
from moe_kernels.backends import NAMES, unsupported_reason

# suite -> its default shapes
SUITES = {"primitives": CORE_SHAPES, "experts": SHAPES, "layer": SHAPES, "sweep": ["qwen3-30b"]}
SUITES["adapters"] = ["qwen3-30b", "qwen3-30b-short"]
CONTENDERS = [OURS, LOW_MEMORY, "sonic", "torch-compiled", "torch-eager", BOUND, FROZEN]
INSTALLED = [name for name in CONTENDERS if name != "sonic" or find_spec("sonicmoe")]
CPU_DEFAULTS = {
    "shrink": 32,
    "rounds": 1,
    "seconds": 0.02,
    "contenders": [name for name in INSTALLED if name != "torch-compiled"],
}


def make_parser() -> argparse.ArgumentParser:
    """The command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suite", nargs="?", choices=SUITES, help="by default, all")
    shapes = (
        f"a name ({', '.join(SHAPES)}), key=value pairs ({', '.join(FIELDS)}), or both: olmoe,tokens=4096"
    )
    add("--shapes", nargs="+", metavar="SHAPE", help=shapes)
    add("--only", nargs="+", default=[""], metavar="TEXT", help="run the cases whose name holds one of these")
    add("--list", action="store_true", help="print the cases' names and leave")
    add("--contenders", nargs="+", choices=CONTENDERS, default=INSTALLED, help="a CPU omits torch-compiled")
    add("--backend", choices=NAMES, help="ours; by default the device's own")
    add("--rounds", type=int, default=3, help="turns that each contender gets (3; on a CPU 1)")
    add("--seconds", type=float, default=0.3, help="timed in a turn (0.3; on a CPU 0.02)")
    add("--shrink", type=int, default=1, help="divide the built-in sizes by this (1; on a CPU 32)")
    add("--profile", nargs="?", const=OURS, choices=CONTENDERS, help="list our kernels, or this one's")
    add("--out", type=Path, help="the JSON file; the plot goes beside it (runs/benchmarks/SUITE.json)")
    add("--redraw", type=Path, metavar="JSON", help="print and plot a saved run, and measure nothing")
    if not torch.accelerator.is_available():
        parser.set_defaults(**CPU_DEFAULTS)
    return parser


def select_cases(args: argparse.Namespace) -> list[Case]:
    """The cases that the command line asks for."""
    makers: dict[str, Any] = {"experts": expert_cases, "layer": layer_cases, "sweep": sweep_cases}
    makers |= {"adapters": adapter_cases, "primitives": partial(primitive_cases, shrink=args.shrink)}
    cases = []
    for suite in [args.suite] if args.suite else SUITES:
        texts = args.shapes or SUITES[suite]
        cases += makers[suite]({text: parse_shape(text, args.shrink) for text in texts})
    cases = [case for case in cases if any(text in f"{case.group} {case.label}" for text in args.only)]
    if not cases:
        raise ValueError(f"no case's name holds any of {args.only}; --list prints the names")
    return cases


def run_cases(cases: Iterable[Case], args: argparse.Namespace) -> Iterator[report.Result]:
    """Measure one case after the other."""
    for case in cases:
        torch.manual_seed(0)
        try:
            with torch.set_grad_enabled(case.shape is not None and case.shape.backward):
                rows = measure(case.make(), args.contenders, args.rounds, args.seconds, args.profile)
        except WrongResultError as error:
            sys.exit(f"{case.group} {case.label}: our result is wrong: {error}")
        except torch.OutOfMemoryError:
            rows = {OURS: {"failed": "the case does not fit in the device's memory; try --shrink"}}
        shape = case.shape and dataclasses.asdict(case.shape)
        yield {"group": case.group, "label": case.label, "shape": shape, "rows": rows}


def show(record: dict[str, Any], results: Iterable[report.Result], path: Path) -> None:
    """Print each result as it comes, then the means, and draw the plot beside `path`."""
    print(", ".join(f"{key} {value}" for key, value in record["environment"].items()))
    print(report.HEADING)
    for result in results:
        print(report.table(result), flush=True)
    print(report.summary(record["results"]), flush=True)
    from benchmarks.plot import draw  # matplotlib is slow to import

    draw(record, path.with_suffix(".png"))
    print(f"Results in {path}, plot in {path.with_suffix('.png')}")


def saving(record: dict[str, Any], results: Iterable[report.Result], path: Path) -> Iterator[report.Result]:
    """Add each result to the record and its file, so that an interrupted run keeps what it has."""
    for result in results:
        record["results"].append(result)
        path.write_text(json.dumps(record, indent=1) + "\n")
        yield result


def main(argv: Sequence[str]) -> None:
    """Run the command."""
    parser = make_parser()
    args = parser.parse_args(argv)
    require_positive(parser, args, "rounds", "seconds", "shrink")
    path = args.out or Path("runs", "benchmarks", f"{args.suite or 'all'}.json")
    try:
        if args.redraw:
            record = report.load(args.redraw)
            return show(record, record["results"], args.redraw)
        cases = select_cases(args)
        if args.list:
            return print(*(f"{case.group} {case.label}" for case in cases), sep="\n")
        if path.suffix.lower() != ".json":
            raise ValueError(f"--out must name a .json file, got {path}")
        if args.backend and (reason := unsupported_reason(args.backend, best_device(), torch.bfloat16)):
            raise ValueError(f"--backend {args.backend} cannot run on {best_device()}: {reason}")
        path.parent.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    with use_backend(args.backend) if args.backend else nullcontext():
        command = f"{parser.prog} {shlex.join(argv)}".strip()
        record = {"command": command, "environment": report.environment(), "results": []}
        show(record, saving(record, run_cases(cases, args), path), path)


if __name__ == "__main__":
    main(sys.argv[1:])

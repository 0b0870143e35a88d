"""A LoRA step over packed experts, beside the same step over their bfloat16 values."""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from benchmarks.options import require_positive
from benchmarks.report import environment
from benchmarks.shapes import SHAPES, Shape
from benchmarks.timing import best_device, interleaved
from moe_kernels import pack, use_backend
from moe_kernels.backends import NAMES, requested_backend
from moe_kernels.experts.activations import resolve_activation
from moe_kernels.experts.experts import Experts
from moe_kernels.experts.projection import LowRank, Projection
from moe_kernels.quant.formats import FORMATS

Step = Callable[[], tuple[Tensor, ...]]
TOLERANCE = 1e-3


def draw(*shape: int) -> Tensor:
    """Random bfloat16 rows of about unit length."""
    return torch.randn(shape, dtype=torch.bfloat16, device=best_device()) * shape[-1] ** -0.5


def draw_weights(shape: Shape) -> list[Tensor]:
    """The gate-and-up and the down weights."""
    return [draw(shape.experts, 2 * shape.ffn, shape.hidden), draw(shape.experts, shape.hidden, shape.ffn)]


def make_step(shape: Shape, weights: list[Tensor], rank: int) -> Step:
    """Forward, and the gradients of the tokens, routing weights and adapters, always on the same inputs."""
    torch.manual_seed(0)
    x, d_out = (draw(shape.tokens, shape.hidden) * shape.hidden**0.5 for _ in range(2))
    topk_weights, ids = torch.randn(shape.tokens, shape.experts, device=x.device).softmax(1).topk(shape.top_k)
    adapters = [LowRank(draw(len(w), rank, w.shape[2]), draw(len(w), w.shape[1], rank) / 8) for w in weights]
    leaves = [leaf.requires_grad_() for leaf in (x, topk_weights, *adapters[0], *adapters[1])]
    up, down = (
        Projection(weight, adapter=adapter) for weight, adapter in zip(weights, adapters, strict=True)
    )
    experts = Experts(up, down, resolve_activation(shape.activation))

    def step() -> tuple[Tensor, ...]:
        out = experts.routed(x, ids, topk_weights)
        return out.detach(), *torch.autograd.grad(out, leaves, d_out)

    return step


def difference(step: Step, twin: Step) -> float:
    """The largest relative difference between a packed step's results and its dense twin's.

    The matmul that decodes is the portable one, which rounds one gradient less often than Hopper's. So
    under `hopper` the twin runs on both back ends, and the nearer counts.
    """
    got, backend, found = step(), requested_backend(), []
    for name in [backend, "triton"] if backend == "hopper" else [backend]:
        with use_backend(name):
            errors = [
                (a.float() - b.float()).norm() / b.float().norm() for a, b in zip(got, twin(), strict=True)
            ]
        found.append(torch.stack(errors).max())
    return float(torch.stack(found).min())


def replayed(step: Step) -> Callable[[], None]:
    """The step as a CUDA graph, which leaves out the host's time."""
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def peak_mib(step: Step) -> float:
    """What a step allocates at its peak."""
    if not torch.accelerator.is_available():
        return float("nan")
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    step()
    return (torch.accelerator.max_memory_allocated() - before) / 2**20


def main(argv: Sequence[str]) -> None:
    """Run the command."""
    tiny = not torch.accelerator.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shape", choices=SHAPES, default="qwen3-30b")
    add("--tokens", type=int, nargs="+", default=[512] if tiny else [2048, 16384])
    add("--formats", choices=FORMATS, nargs="+", default=list(FORMATS))
    add("--backends", choices=NAMES, nargs="+", default=["reference"] if tiny else ["hopper", "triton"])
    add("--rank", type=int, default=16)
    add("--graph", action="store_true", help="time the steps as CUDA graphs")
    add("--rounds", type=int, default=3, help="turns that each contender gets")
    add("--seconds", type=float, default=0.01 if tiny else 0.3, help="timed in a turn")
    args = parser.parse_args(argv)
    require_positive(parser, args, "tokens", "rank", "rounds", "seconds")
    if args.graph and not torch.cuda.is_available():
        parser.error("--graph needs a CUDA device")
    print(", ".join(f"{key} {value}" for key, value in environment().items()))
    shapes = [replace(SHAPES[args.shape], tokens=tokens).shrunk(64 if tiny else 1) for tokens in args.tokens]
    dense = draw_weights(shapes[0])
    packed = {format: [pack(weight, format) for weight in dense] for format in args.formats}
    print(
        "| back end | tokens | weights | ms | ÷ bf16 | peak MiB | differs by |\n|---|--:|---|--:|--:|--:|--:|"
    )
    for backend in args.backends:
        for shape in shapes:
            with use_backend(backend):
                steps, differences = {"bf16": make_step(shape, dense, args.rank)}, {"bf16": 0.0}
                for format, weights in packed.items():
                    steps[format] = make_step(shape, list(weights), args.rank)
                    twin = make_step(shape, [weight.dequantize() for weight in weights], args.rank)
                    differences[format] = difference(steps[format], twin)
                    if not differences[format] < TOLERANCE:
                        sys.exit(f"{format} differs from its decoded values by {differences[format]:.1e}")
                runs: dict = {name: replayed(step) if args.graph else step for name, step in steps.items()}
                times = interleaved(runs, args.rounds, args.seconds)
                for name, ms in times.items():
                    figures = f"{ms:.2f} | {ms / times['bf16']:.2f} | {peak_mib(steps[name]):.0f}"
                    print(
                        f"| {backend} | {shape.tokens} | {name} | {figures} | {differences[name]:.0e} |",
                        flush=True,
                    )


if __name__ == "__main__":
    main(sys.argv[1:])

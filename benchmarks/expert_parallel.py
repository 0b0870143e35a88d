"""Expert parallelism from one device: the bytes counted, a mesh of one rank, and eight with simulated links.

python -m benchmarks.expert_parallel
"""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from benchmarks.options import require_positive
from benchmarks.shapes import SHAPES, Shape
from benchmarks.timing import Run, best_device, sustained
from moe_kernels import spare_multiprocessors
from moe_kernels.backends.transfers import Peers
from moe_kernels.modules import GroupedExpertFFN, expert_parallel
from moe_kernels.modules.parallel.route import plan_transfers
from moe_kernels.modules.routing.selection import limit_to_groups

NODE = 8  # devices that share the fast links
TRANSFERS = 4  # tokens and results, and the gradients of both


class Model(NamedTuple):
    """A layer with one device's tokens, and its router's groups."""

    shape: Shape
    num_groups: int = 1
    top_groups: int = 1

    def route(self) -> Tensor:
        """One rank's `[T, K]` ids, from scores that favour no expert."""
        generator = torch.Generator().manual_seed(0)
        scores = torch.rand(self.shape.tokens, self.shape.experts, generator=generator).to(best_device())
        if self.num_groups > 1:
            scores = limit_to_groups(scores, self.num_groups, self.top_groups, 2)
        return scores.topk(self.shape.top_k).indices


MODELS = {
    "qwen3-30b": Model(SHAPES["qwen3-30b"]),
    "deepseek-v3": Model(Shape(8192, 7168, 2048, 256, 8), 8, 4),
}


def rows_to_ranks(model: Model, degree: int) -> tuple[Tensor, Tensor]:
    """What rank 0 has for each rank: the tokens, and the slots."""
    rows, slots = plan_transfers(model.route(), Peers(model.shape.experts, degree, 1, 0)).counts.long().T
    return rows, slots


def bytes_to_ranks(model: Model, degree: int) -> tuple[Tensor, Tensor]:
    """What rank 0 sends to each rank in a step: with a row for each token and rank, and for each slot."""
    (rows, slots), row, top_k = rows_to_ranks(model, degree), 2 * model.shape.hidden, model.shape.top_k
    filler = -(row + 8 * top_k) % 128
    routing = 3 * 4 * top_k + filler  # the ids, the weights and their gradients
    return rows * (TRANSFERS * row + routing), slots * TRANSFERS * row


def traffic(models: dict[str, Model], options: argparse.Namespace) -> None:
    print("| layer | devices | degree | bytes a token | with a row a slot | links, ms |\n" + "|---" * 6 + "|")
    for name, model in models.items():
        for devices in options.devices:
            sent, by_slot = bytes_to_ranks(model, degree := min(devices, model.shape.experts))
            ours, theirs = (int(each[1:].sum() / model.shape.tokens) for each in (sent, by_slot))
            links = max(sent[1:NODE].sum() / options.node_gbs, sent[NODE:].sum() / options.network_gbs) / 1e6
            print(f"| {name} | {devices} | {degree} | {ours:,} | {theirs:,} | {links:.1f} |", flush=True)


def step(
    model: Model, mesh: DeviceMesh | None, forwards: int = 1, precision: str | None = None, **options: Any
) -> Run:
    """The experts' forward and backward pass. Any further forward passes come first, without gradients."""
    shape, device, ids = model.shape, best_device(), model.route()
    experts = GroupedExpertFFN(
        shape.hidden, shape.ffn, shape.experts, precision=precision, device="meta", dtype=torch.bfloat16
    )
    if mesh is not None:
        expert_parallel(experts, mesh, **options)
    experts.to_empty(device=device).reset_parameters()
    x = torch.randn(shape.tokens, shape.hidden, device=device, dtype=torch.bfloat16, requires_grad=True)
    weights = torch.rand(ids.shape, device=device, requires_grad=True)

    def run() -> None:
        with torch.no_grad():
            for _ in range(forwards - 1):
                experts(x, ids, weights)
        torch.autograd.grad(experts(x, ids, weights), (x, weights, *experts.parameters()), x.detach())

    return run


def captured(run: Run) -> Run:
    """The replay of a CUDA graph."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        run()
    return lambda inputs=run: graph.replay()  # type: ignore[misc]  # `run` keeps the graph's inputs alive


def milliseconds(run: Run, seconds: float) -> float:
    run()  # compiles
    return 1000 * sustained(run, seconds)


@contextmanager
def world(backend: str | None, size: int) -> Iterator[DeviceMesh]:
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=size)
    yield init_device_mesh(best_device().type, (size,))
    dist.destroy_process_group()


def one_rank(model: Model, seconds: float) -> None:
    """The real code and collectives on a mesh of one, where each all-to-all is a copy."""
    plain = milliseconds(step(model, None), seconds)
    print(f"unsharded: {plain:.2f} ms")
    with world(None, 1) as mesh:
        runs = {
            "one rank": step(model, mesh),
            "with rows_per_peer": step(model, mesh, rows_per_peer=model.shape.tokens),
        }
        if mesh.device_type == "cuda":
            runs["in a CUDA graph"] = captured(runs["with rows_per_peer"])
        for name in list(runs):
            time = milliseconds(runs.pop(name), seconds)  # a graph must be gone before its process group
            print(f"{name}: {time:.2f} ms, {time / plain:.2f} times that", flush=True)


def simulated(model: Model, options: argparse.Namespace) -> None:
    """One rank of a node. What is hidden is the time saved against a step that waits for every transfer."""
    from benchmarks.links import simulated_links

    def timed(graph: bool, *work: Any, chunks: int = 1) -> float:
        run = step(model, mesh, *work, chunks=chunks, rows_per_peer=bound if graph else None)
        return milliseconds(captured(run) if graph else run, options.seconds)

    bound = int(rows_to_ranks(model, NODE)[0].max() * 1.02)
    with (
        world("fake", NODE) as mesh,
        simulated_links(model.shape, NODE, options.node_gbs, options.held) as links,
    ):
        for name, graph in {"eager": False, "CUDA graph": True}.items():
            with links.in_series():
                delay = links.delay(step(model, mesh, rows_per_peer=bound if graph else None))
                serial = timed(graph)
            print(f"simulated, {name}, nothing overlapped: {serial:.2f} ms, of which links {delay:.2f} ms")
            for chunks, spare in product(options.chunks, options.spare):
                with spare_multiprocessors(spare):
                    time = timed(graph, chunks=chunks)
                print(f"{chunks} chunks, {spare} spare: {time:.2f} ms, {(serial - time) / delay:.0%} hidden")
        for precision in (None, "fp8"):  # the work of OPTMoE's published figure
            links.fp8 = precision is not None
            time = timed(True, 2, precision, chunks=max(options.chunks))
            print(f"two forward passes and a backward, {precision or 'bf16'}, CUDA graph: {time:.2f} ms")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--devices", type=int, nargs="+", default=[8, 64, 256], choices=[2**n for n in range(11)])
    add("--node-gbs", type=float, default=360, help="GB/s that a device sends within its node")
    add("--network-gbs", type=float, default=40, help="GB/s that it sends to other nodes")
    add("--chunks", type=int, nargs="+", default=[1, 2, 3], help="of the simulated steps")
    add("--spare", type=int, nargs="+", default=[0, 16], help="multiprocessors that the matmuls leave free")
    add("--held", type=int, default=16, help="multiprocessors that a simulated transfer holds")
    add("--seconds", type=float, default=0.5, help="for each timing")
    add("--shrink", type=int, default=1, help="divide tokens and widths by this")
    options = parser.parse_args(arguments)
    require_positive(parser, options, "node_gbs", "network_gbs", "chunks", "held", "seconds", "shrink")

    models = {name: m._replace(shape=m.shape.shrunk(options.shrink)) for name, m in MODELS.items()}
    traffic(models, options)
    one_rank(models["qwen3-30b"], options.seconds)
    if best_device().type == "cuda":
        simulated(models["qwen3-30b"], options)


if __name__ == "__main__":
    main()

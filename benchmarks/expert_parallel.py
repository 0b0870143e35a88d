"""Expert parallelism from one device: the bytes counted, one rank's work timed, and the links on paper.

python -m benchmarks.expert_parallel
"""

import argparse
import copy
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from benchmarks.options import require_positive
from benchmarks.shapes import SHAPES, Shape
from benchmarks.timing import Run, best_device, sustained
from moe_kernels import expert_ffn, unpermute
from moe_kernels.backends.protocol import shorten
from moe_kernels.modules import GroupedExpertFFN, expert_parallel
from moe_kernels.modules.parallel.dispatch import pack, plan_by_rank
from moe_kernels.modules.routing.selection import limit_to_groups

NODE = 8  # devices that share the fast links
TRANSFERS = 4  # tokens and results, and the gradients of both
HEADING = (
    "| layer | devices | degree | bytes a token | with a row a slot | experts, ms | packing, ms "
    "| links, ms | with a row a slot | step, ms |\n" + "|---" * 10 + "|"
)


class Model(NamedTuple):
    """A layer with one device's tokens, and its router's groups."""

    shape: Shape
    num_groups: int = 1
    top_groups: int = 1

    def route(self) -> Tensor:
        """One rank's `[T, K]` ids, from scores that favour no expert."""
        scores = torch.rand(self.shape.tokens, self.shape.experts, device=best_device())
        if self.num_groups > 1:
            scores = limit_to_groups(scores, self.num_groups, self.top_groups, 2)
        return scores.topk(self.shape.top_k).indices


MODELS = {
    "qwen3-30b": Model(SHAPES["qwen3-30b"]),
    "deepseek-v3": Model(Shape(8192, 7168, 2048, 256, 8), 8, 4),
}


def leaf(*sizes: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(sizes, dtype=dtype, device=best_device()).mul_(sizes[-1] ** -0.5).requires_grad_()


def expert_work(model: Model, degree: int) -> Run:
    """Rank 0's experts, forward and backward, on what all ranks would send it."""
    shape, local = model.shape, model.shape.experts // degree
    ids = torch.cat([sent[(sent < local).any(1)] for sent in (model.route() for _ in range(degree))])
    x, weights = leaf(len(ids), shape.hidden), leaf(*ids.shape, dtype=torch.float32)
    gate_up, down = leaf(local, 2 * shape.ffn, shape.hidden), leaf(local, shape.hidden, shape.ffn)
    slots = int((ids < local).sum())

    def run() -> None:
        out = expert_ffn(x, gate_up, down, ids, weights, max_rows=slots)
        for grad in torch.autograd.grad(out, (gate_up, down, x, weights), x)[:2]:
            grad.div_(degree)

    return run


def packing_work(model: Model, degree: int) -> Run:
    """A sender's plan, gather and combine, forward and backward."""
    x, ids, local = leaf(model.shape.tokens, model.shape.hidden), model.route(), model.shape.experts // degree

    def run() -> None:
        plan = plan_by_rank(ids, local, degree)[0]
        plan = shorten(plan, int(plan.group_ends[-1]))
        torch.autograd.grad(unpermute(pack(x, plan), plan), x, x)

    return run


def bytes_to_ranks(model: Model, degree: int) -> tuple[Tensor, Tensor]:
    """What rank 0 sends to each rank in a step: with a row for each token and rank, and for each slot."""
    plan, slot_ends = plan_by_rank(model.route(), model.shape.experts // degree, degree)
    rows, slots = (ends.diff(prepend=ends.new_zeros(1)).double() for ends in (plan.group_ends, slot_ends))
    row, choices = 2 * model.shape.hidden, 8 * model.shape.top_k
    return rows * (TRANSFERS * row + 2 * choices), slots * TRANSFERS * row


def estimate(name: str, model: Model, devices: int, options: argparse.Namespace) -> None:
    degree = min(devices, model.shape.experts)
    traffic = bytes_to_ranks(model, degree)
    ours, per_slot = (int(sent[1:].sum() / model.shape.tokens) for sent in traffic)
    links, links_per_slot = (
        float(max(sent[1:NODE].sum() / options.node_gbs, sent[NODE:].sum() / options.network_gbs)) / 1e6
        for sent in traffic
    )
    experts = milliseconds(expert_work(model, degree), options.seconds)
    packing = milliseconds(packing_work(model, degree), options.seconds)
    print(
        f"| {name} | {devices} | {degree} | {ours:,} | {per_slot:,} | {experts:.1f} | {packing:.1f} "
        f"| {links:.1f} | {links_per_slot:.1f} | {experts + packing + links:.1f} |",
        flush=True,
    )


def milliseconds(run: Run, seconds: float) -> float:
    run()  # compiles
    return 1000 * sustained(run, seconds)


def one_rank(model: Model, seconds: float) -> None:
    """The real code on a mesh of one, where each all-to-all is a copy, beside the unsharded module."""
    shape, device = model.shape, best_device()
    plain = GroupedExpertFFN(shape.hidden, shape.ffn, shape.experts, device=device, dtype=torch.bfloat16)
    x, ids = leaf(shape.tokens, shape.hidden), model.route()
    weights = leaf(*ids.shape, dtype=torch.float32)
    sharded = expert_parallel(copy.deepcopy(plain), init_device_mesh(device.type, (1,)))
    for name, experts in {"unsharded": plain, "one rank": sharded}.items():

        def run(experts: GroupedExpertFFN = experts) -> None:
            torch.autograd.grad(experts(x, ids, weights), (x, weights, *experts.parameters()), x)

        print(f"{name}: {milliseconds(run, seconds):.2f} ms", flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--devices", type=int, nargs="+", default=[8, 64, 256], choices=[2**n for n in range(11)])
    add("--node-gbs", type=float, default=360, help="GB/s that a device sends within its node")
    add("--network-gbs", type=float, default=40, help="GB/s that it sends to other nodes")
    add("--seconds", type=float, default=0.3, help="for each timing")
    add("--shrink", type=int, default=1, help="divide tokens and widths by this")
    options = parser.parse_args(arguments)
    require_positive(parser, options, "node_gbs", "network_gbs", "seconds", "shrink")

    models = {name: m._replace(shape=m.shape.shrunk(options.shrink)) for name, m in MODELS.items()}
    torch.manual_seed(0)
    print(HEADING)
    for name, model in models.items():
        for devices in options.devices:
            estimate(name, model, devices, options)
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    one_rank(models["qwen3-30b"], options.seconds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

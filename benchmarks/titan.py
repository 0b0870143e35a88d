"""The override against torchtitan's own experts, forward and backward on qwen3-30b's sorted rows.

python -m benchmarks.titan
"""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor
from torchtitan.distributed.local_compile import apply_local_compile
from torchtitan.models.common.config_utils import make_routed_experts_config

from benchmarks.options import require_positive
from benchmarks.shapes import SHAPES
from benchmarks.timing import Run, best_device, interleaved
from moe_kernels.modules.integrations.torchtitan import fused_experts


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=0.5, help="for each timing")
    parser.add_argument("--rounds", type=int, default=3, help="of which the median counts")
    parser.add_argument("--shrink", type=int, default=1, help="divide tokens and widths by this")
    options = parser.parse_args(arguments)
    require_positive(parser, options, "seconds", "rounds", "shrink")

    torch.manual_seed(0)
    shape = SHAPES["qwen3-30b"].shrunk(options.shrink)
    sizes = {"dim": shape.hidden, "hidden_dim": shape.ffn, "num_experts": shape.experts, "top_k": shape.top_k}
    with best_device():
        config = make_routed_experts_config(**sizes, param_init={}, enable_ep=False)
        experts = fused_experts(config).build().bfloat16()  # its `w13` and `w2` are torchtitan's own
        ids = torch.rand(shape.tokens, shape.experts).topk(shape.top_k).indices
        ends = ids.flatten().bincount(minlength=shape.experts).cumsum(0, dtype=torch.int32)
        rows, d_out = (torch.randn(shape.rows, shape.hidden, dtype=torch.bfloat16) for _ in range(2))
    for weight in experts.parameters():
        torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
    inputs = rows.requires_grad_(), *experts.parameters()

    def theirs(rows: Tensor, ends: Tensor) -> Tensor:
        return experts.w2(experts.activation_fn(experts.w13(rows, ends), offsets=ends), ends)

    def step(forward: Callable[[Tensor, Tensor], Tensor]) -> Run:
        return lambda: torch.autograd.grad(forward(rows, ends), inputs, d_out)

    apply_local_compile(["fused_binary_activation"])
    runs = {
        "torchtitan, its activation compiled": step(theirs),
        "torchtitan, compiled whole": step(torch.compile(theirs)),
        "moe_kernels": step(experts.on_sorted),
    }
    gradients = [run() for run in runs.values()]
    for got, want in zip(gradients[-1], gradients[0], strict=True):  # type: ignore[call-overload]
        assert (got - want).norm() < 0.02 * want.norm(), "the gradients differ"
    del gradients
    for name, time in interleaved(runs, options.rounds, options.seconds).items():
        print(f"{name}: {time:.2f} ms")


if __name__ == "__main__":
    main()

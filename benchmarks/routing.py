"""What routing costs beside `expert_ffn`, and what token rounding gains: `python -m benchmarks.routing`."""

import argparse
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from benchmarks.options import require_positive
from benchmarks.shapes import Shape, parse_shape
from benchmarks.timing import Run, best_device, interleaved
from moe_kernels.modules import MoELayer, TopKRouter, aux_loss

TILE = 128  # rows in the matmuls' tile
ROUTERS: dict[str, dict] = {
    "default": {},
    "deepseek-v3": {
        "score": "sigmoid",
        "scale": 2.5,
        "num_groups": 8,
        "top_groups": 4,
        "bias_step": 1e-3,
        "balance_loss": 0,
        "sequence_balance_loss": 1e-4,
    },
    "rounded": {"round_to": TILE},
}


def layer_step(layer: MoELayer, inputs: list[Tensor], grads: list[Tensor]) -> None:
    """Forward and backward through the router, its losses and the experts."""
    torch.autograd.grad([layer(inputs[0]), aux_loss(layer)], inputs, grads)


def experts_step(layer: MoELayer, inputs: list[Tensor], ids: Tensor, grad: Tensor) -> None:
    """Forward and backward through `expert_ffn` alone."""
    torch.autograd.grad(layer.experts(inputs[0], ids, inputs[1]), inputs, grad)


def contenders(shape: Shape, routers: list[str]) -> dict[str, Run]:
    """Each router's layer, and `expert_ffn` on the plain and the rounded routing. All share their weights."""
    where: dict = {"device": best_device(), "dtype": shape.torch_dtype}
    x, grad = torch.randn(2, shape.tokens, shape.hidden, **where)
    x.requires_grad_()
    plain = MoELayer(shape.hidden, shape.ffn, shape.experts, shape.top_k, **where)
    runs: dict[str, Run] = {}
    for name in dict.fromkeys(["default", *routers]):
        router = TopKRouter(shape.hidden, shape.experts, shape.top_k, **ROUTERS[name], **where)
        layer = MoELayer(shape.hidden, 1, shape.experts, shape.top_k, router=router, **where)
        router.weight, layer.experts = plain.router.weight, plain.experts  # type: ignore[assignment]
        if name in ("default", "rounded"):
            with torch.no_grad():
                ids, weights, *_ = router(x)
            inputs = [x, weights.requires_grad_(), *layer.experts.parameters()]
            runs[f"expert_ffn, {name}"] = partial(experts_step, layer, inputs, ids, grad)
        grads = [grad, x.new_ones((), dtype=torch.float32)]
        runs[f"layer, {name}"] = partial(layer_step, layer, [x, *layer.parameters()], grads)
    return runs


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["qwen3-30b", "fine-grained"])
    parser.add_argument("--routers", nargs="+", choices=ROUTERS, default=list(ROUTERS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.3, help="timed in each turn")
    arguments = parser.parse_args(argv)
    require_positive(parser, arguments, "rounds", "seconds")
    try:
        shapes = {text: parse_shape(text) for text in arguments.shapes}
    except ValueError as error:
        parser.error(str(error))
    torch.manual_seed(0)
    for text, shape in shapes.items():
        runs = contenders(shape, arguments.routers)
        for run in runs.values():
            run()
        times = interleaved(runs, arguments.rounds, arguments.seconds)
        for name, ms in times.items():
            print(f"{text:18} {name:20} {ms:7.3f} ms {ms / times['expert_ffn, default']:6.3f}×", flush=True)


if __name__ == "__main__":
    main()

"""The cases for the experts alone, for the whole layer, and for the sweep."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measure import OURS, TOLERANCE, Case, Forward, Work
from benchmarks.peers import Experts, float32_loop, peers
from benchmarks.shapes import Shape
from benchmarks.timing import Run, best_device
from moe_kernels import expert_ffn
from moe_kernels.modules import MoELayer, TopKRouter

LOW_MEMORY = f"{OURS}-low-memory"
SWEEP_FACTORS = (1, 2, 5, 10)


def expert_cases(shapes: dict[str, Shape]) -> Iterator[Case]:
    """`expert_ffn` with the routing given."""
    return (Case("experts", name, partial(_experts, shape), shape) for name, shape in shapes.items())


def layer_cases(shapes: dict[str, Shape]) -> Iterator[Case]:
    """`MoELayer`, beside the peers behind a float32 softmax router in plain torch."""
    return (Case("layer", name, partial(_layer, shape), shape) for name, shape in shapes.items())


def sweep_cases(shapes: dict[str, Shape]) -> Iterator[Case]:
    """`expert_ffn` as the tokens, and then the experts, grow to ten times the shape's."""
    for name, shape in shapes.items():
        for key in ("tokens", "experts"):
            for factor in SWEEP_FACTORS:
                grown = dataclasses.replace(shape, **{key: factor * getattr(shape, key)})
                yield Case(f"sweep {key} {name}", f"x{factor}", partial(_experts, grown), grown)


def randn(shape: Shape, *size: int, std: float = 1.0) -> Tensor:
    """Random values in the shape's dtype."""
    return torch.empty(size, dtype=shape.torch_dtype, device=best_device()).normal_(std=std)


def random_routing(shape: Shape) -> tuple[Tensor, Tensor]:
    """`[T, K]` expert ids and float32 weights."""
    logits = torch.randn(shape.tokens, shape.experts, device=best_device())
    top, expert_ids = (logits + shape.skew * torch.randn_like(logits[0])).topk(shape.top_k)
    return expert_ids, top.softmax(-1)


def _dense_bound(shape: Shape) -> Run:
    """The matmuls alone as batches of equal groups: no routing, activation or combine."""
    groups = min(shape.experts, shape.rows)
    rows, hidden, ffn = shape.rows // groups, shape.hidden, shape.ffn
    sizes = (rows, hidden), (rows, 2 * ffn), (rows, ffn), (2 * ffn, hidden), (hidden, ffn)
    x, pre, act, first, second = (randn(shape, groups, *size) for size in sizes)
    pairs = [(x, first.mT), (act, second.mT)]
    if shape.backward:
        pairs += [(x, second), (x.mT, act), (pre, first), (pre.mT, x)]
    return lambda: [a @ b for a, b in pairs]


def _work(
    shape: Shape,
    ours: dict[str, Forward],
    wrap: Callable[[Experts], Forward],
    leaves: list[Tensor],
) -> Work:
    for leaf in leaves:
        leaf.requires_grad_(shape.backward)
    return Work(
        contenders={**ours, **peers(wrap)},
        reference=wrap(float32_loop),
        tolerance=TOLERANCE[shape.torch_dtype],
        flops=shape.flops,
        leaves=leaves if shape.backward else [],
        d_out=randn(shape, shape.tokens, shape.hidden),
        make_bound=partial(_dense_bound, shape),
    )


def _experts(shape: Shape) -> Work:
    def wrap(experts: Experts, **options: Any) -> Forward:
        options |= {"activation": shape.activation, **biases}
        return lambda: experts(x, gate_up, down, expert_ids, weights, **options)

    expert_ids, weights = random_routing(shape)
    x = randn(shape, shape.tokens, shape.hidden)
    gate_up = randn(shape, shape.experts, 2 * shape.ffn, shape.hidden, std=shape.hidden**-0.5)
    down = randn(shape, shape.experts, shape.hidden, shape.ffn, std=shape.ffn**-0.5)
    stacked = {"gate_up_bias": gate_up, "down_bias": down} if shape.bias else {}
    biases = {name: randn(shape, *weight.shape[:2], std=0.1) for name, weight in stacked.items()}
    ours = {OURS: wrap(expert_ffn), LOW_MEMORY: wrap(expert_ffn, low_memory=True)}
    return _work(shape, ours, wrap, [x, gate_up, down, weights, *biases.values()])


def _layer(shape: Shape) -> Work:
    def ours(low_memory: bool) -> Tensor:
        layer.experts.low_memory = low_memory
        return layer(x)

    def wrap(experts: Experts) -> Forward:
        def forward() -> Tensor:
            scores = F.linear(x.float(), router.weight.float()).softmax(-1)
            expert_ids = (scores + router.selection_bias).topk(shape.top_k).indices
            weights = F.normalize(scores.gather(1, expert_ids), p=1)
            return experts(x, gate_up, down, expert_ids, weights, activation=shape.activation, **biases)

        return forward

    sizes = shape.hidden, shape.ffn, shape.experts, shape.top_k
    layer = MoELayer(
        *sizes, activation=shape.activation, bias=shape.bias, device=best_device(), dtype=shape.torch_dtype
    ).train(shape.backward)
    router = cast(TopKRouter, layer.router)
    router.selection_bias.normal_().mul_(shape.skew / shape.experts)
    x = randn(shape, shape.tokens, shape.hidden)
    gate_up, down, gate_up_bias, down_bias = layer.experts.tensors()
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias} if shape.bias else {}
    contenders: dict[str, Forward] = {OURS: partial(ours, False), LOW_MEMORY: partial(ours, True)}
    # A token's only weight is always 1, so the router's gradient is then zero, or the peers' rounding noise.
    trained = layer if shape.top_k > 1 else layer.experts
    return _work(shape, contenders, wrap, [x, *trained.parameters()])

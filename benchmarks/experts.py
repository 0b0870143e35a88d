"""The cases for the experts alone and with adapters, for the whole layer, and for the sweep."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measure import BOUND, FROZEN, OURS, TOLERANCE, Case, Forward, Work
from benchmarks.peers import ExpertsFunction, float32_loop, peers
from benchmarks.shapes import Shape
from benchmarks.timing import Run, best_device
from moe_kernels import expert_ffn
from moe_kernels.experts import Experts, LowRank, Projection
from moe_kernels.experts.activations import resolve_activation
from moe_kernels.modules import MoELayer, TopKRouter

LOW_MEMORY = f"{OURS}-low-memory"
VARIANTS: dict[str, dict[str, Any]] = {OURS: {}, LOW_MEMORY: {"low_memory": True}}
SWEEP_FACTORS = (1, 2, 5, 10)


def expert_cases(shapes: dict[str, Shape]) -> Iterator[Case]:
    """`expert_ffn` with the routing given."""
    return (Case("experts", name, partial(expert_work, shape), shape) for name, shape in shapes.items())


def adapter_cases(shapes: dict[str, Shape]) -> Iterator[Case]:
    """Frozen experts with low-rank adapters, beside the same step without them."""
    return (Case("adapters", name, partial(_adapters, shape), shape) for name, shape in shapes.items())


def layer_cases(shapes: dict[str, Shape]) -> Iterator[Case]:
    """`MoELayer`, beside the peers behind a float32 softmax router in plain torch."""
    return (Case("layer", name, partial(_layer, shape), shape) for name, shape in shapes.items())


def sweep_cases(shapes: dict[str, Shape]) -> Iterator[Case]:
    """`expert_ffn` as the tokens, and then the experts, grow to ten times the shape's."""
    for name, shape in shapes.items():
        for key in ("tokens", "experts"):
            for factor in SWEEP_FACTORS:
                grown = dataclasses.replace(shape, **{key: factor * getattr(shape, key)})
                yield Case(f"sweep {key} {name}", f"x{factor}", partial(expert_work, grown), grown)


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


def _autocast(shape: Shape) -> Callable[[Forward], Forward]:
    return (
        torch.autocast(best_device().type, shape.torch_dtype) if shape.autocast else lambda forward: forward
    )


def _parameters(shape: Shape) -> dict[str, Tensor]:
    """The experts' parameters, by their names in `expert_ffn`."""
    sizes = {"gate_up": (2 * shape.ffn, shape.hidden), "down": (shape.hidden, shape.ffn)}
    found = {name: randn(shape, shape.experts, *size, std=size[1] ** -0.5) for name, size in sizes.items()}
    if shape.bias:
        found |= {
            f"{name}_bias": randn(shape, shape.experts, size[0], std=0.1) for name, size in sizes.items()
        }
    return {name: value.to(shape.parameter_dtype) for name, value in found.items()}


def _work(
    shape: Shape,
    ours: dict[str, Forward],
    wrap: Callable[[ExpertsFunction], Forward],
    leaves: list[Tensor],
) -> Work:
    for leaf in leaves:
        leaf.requires_grad_(shape.backward)
    return Work(
        contenders={**{name: _autocast(shape)(forward) for name, forward in ours.items()}, **peers(wrap)},
        reference=wrap(float32_loop),
        tolerance=TOLERANCE[shape.torch_dtype],
        flops=shape.flops,
        leaves=leaves if shape.backward else [],
        d_out=randn(shape, shape.tokens, shape.hidden),
        bounds={BOUND: partial(_dense_bound, shape)},
    )


def expert_work(shape: Shape, variants: dict[str, dict[str, Any]] = VARIANTS) -> Work:
    """`expert_ffn` under each name with those options, and the peers."""

    def wrap(experts: ExpertsFunction, **options: Any) -> Forward:
        options |= {
            "expert_ids": expert_ids,
            "weights": weights,
            "activation": shape.activation,
            **parameters,
        }
        return lambda: experts(x, **options)

    expert_ids, weights = random_routing(shape)
    x, parameters = randn(shape, shape.tokens, shape.hidden), _parameters(shape)
    ours = {name: wrap(expert_ffn, **options) for name, options in variants.items()}
    return _work(shape, ours, wrap, [x, weights, *parameters.values()])


def _adapters(shape: Shape) -> Work:
    def forward(adapters: dict[str, LowRank]) -> Forward:
        up, down = (Projection(frozen[n], frozen.get(f"{n}_bias"), adapters.get(n)) for n in names)
        experts = Experts(up, down, resolve_activation(shape.activation))
        return _autocast(shape)(lambda: experts.routed(x, expert_ids, weights))

    def merged() -> Tensor:
        sums = {name: frozen[name] + b.float() @ a.float() for name, (a, b) in adapters.items()}
        routing = {"expert_ids": expert_ids, "weights": weights}
        return float32_loop(x, **routing, activation=shape.activation, **frozen | sums)

    def frozen_step() -> Run:
        run = forward({})
        return (lambda: torch.autograd.grad(run(), leaves[:2], d_out)) if shape.backward else run

    expert_ids, weights = random_routing(shape)
    x, d_out = (randn(shape, shape.tokens, shape.hidden) for _ in range(2))
    frozen, names, adapters, leaves = _parameters(shape), ("gate_up", "down"), {}, [x, weights]
    for name in names:
        experts, rows, columns = frozen[name].shape
        a = randn(shape, experts, shape.rank, columns, std=columns**-0.5)
        b = randn(shape, experts, rows, shape.rank, std=0.1)
        adapters[name] = LowRank(a.to(shape.parameter_dtype), b.to(shape.parameter_dtype))
        leaves += adapters[name]
    return Work(
        contenders={OURS: forward(adapters)},
        reference=merged,
        tolerance=TOLERANCE[shape.torch_dtype],
        leaves=[leaf.requires_grad_() for leaf in leaves] if shape.backward else [],
        d_out=d_out,
        bounds={FROZEN: frozen_step},
    )


def _layer(shape: Shape) -> Work:
    def ours(low_memory: bool) -> Tensor:
        layer.experts.low_memory = low_memory
        return layer(x)

    def wrap(experts: ExpertsFunction) -> Forward:
        def forward() -> Tensor:
            scores = F.linear(x.float(), router.weight.float()).softmax(-1)
            expert_ids = (scores + router.selection_bias).topk(shape.top_k).indices
            weights = F.normalize(scores.gather(1, expert_ids), p=1)
            return experts(x, gate_up, down, expert_ids, weights, activation=shape.activation, **biases)

        return forward

    sizes = shape.hidden, shape.ffn, shape.experts, shape.top_k
    layer = MoELayer(
        *sizes,
        activation=shape.activation,
        bias=shape.bias,
        device=best_device(),
        dtype=shape.parameter_dtype,
    ).train(shape.backward)
    router = cast(TopKRouter, layer.router)
    router.straight_through = False  # which the peers' router lacks
    router.selection_bias.normal_().mul_(shape.skew / shape.experts)
    x = randn(shape, shape.tokens, shape.hidden)
    gate_up, down, gate_up_bias, down_bias = layer.experts.tensors()
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias} if shape.bias else {}
    contenders: dict[str, Forward] = {OURS: partial(ours, False), LOW_MEMORY: partial(ours, True)}
    # A token's only weight is always 1, so the router's gradient is then zero, or the peers' rounding noise.
    trained = layer if shape.top_k > 1 else layer.experts
    return _work(shape, contenders, wrap, [x, *trained.parameters()])

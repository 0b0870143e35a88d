"""The code above the back ends suits an NPU: it names no other device, and uses operators that an NPU has."""

import copy
import json
from pathlib import Path

import pytest
import torch

from benchmarks.__main__ import main as benchmark
from moe_kernels import use_backend
from moe_kernels.backends import get_backend
from moe_kernels.backends.protocol import Destination, Product
from moe_kernels.experts.activations import resolve_activation
from moe_kernels.modules import MoELayer, TokenPermuter, TopKRouter, aux_loss, update_balance
from moe_kernels.recipes.train import run
from tests.oracle import assert_close
from tests.parallel.ranks import Ranks
from tests.parallel.test_dispatch import check_against_loop
from tests.recipes.runs import column, train

ROOT = Path(__file__).parents[2]

ROUTERS = [
    {"z_loss": 0.01, "sequence_balance_loss": 0.01, "global_balance_loss": 0.01, "bias": True},
    {"score": "sigmoid", "num_groups": 2, "bias_step": 0.01},
    {"score": "sqrt_softplus", "capacity_factor": 0.8},
    {"capacity_factor": 0.8, "drop": "weight", "normalize": False},
    {"selection": "sinkhorn", "jitter": 0.1},
    {"selection": "expert_choice"},
    {"round_to": 4},
]


def train_step(layer, x, mask):
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    out = layer(x, mask)
    (out.square().sum() + aux_loss(layer)).backward()
    update_balance(layer)
    return out, x.grad, *(parameter.grad for parameter in layer.parameters()), layer.router.selection_bias


@pytest.mark.parametrize("options", ROUTERS, ids=lambda options: "-".join(options))
def test_the_layer_equals_the_reference_and_never_waits(ascend, npu_rules, options):
    router = TopKRouter(16, 8, 2, **options)
    layer = MoELayer(16, 8, 8, 2, router=router, bias=True, shared_ffn_size=8, shared_gate=True)
    x, mask = torch.randn(2, 12, 16), torch.rand(2, 12) < 0.8
    with use_backend("reference"):
        wanted = train_step(copy.deepcopy(layer), x, mask)
    with npu_rules():
        results = train_step(layer, x, mask)
    for got, want in zip(results, wanted, strict=True):
        assert_close(got, want)


def test_the_unfused_parts_equal_the_fused_step_and_never_wait(ascend, npu_rules):
    layer, permuter, x = MoELayer(16, 8, 4, 2, bias=True), TokenPermuter(4), torch.randn(12, 16)
    with npu_rules():
        ids, weights = layer.router(x)[:2]
        rows, plan = permuter(x, ids)
        rows = layer.experts.on_sorted(rows, plan.group_ends)
        outs = permuter.unpermute(rows, plan, weights), layer.experts(x, ids, weights)
        grads = [torch.autograd.grad(out.sum(), [*layer.parameters()], retain_graph=True) for out in outs]
    for got, want in [outs, *zip(*grads, strict=True)]:
        assert_close(got, want)


def check_rank():
    from tests.ascend import plugin, rules

    plugin.install()
    for options in [{"id_range": (-1, 9)}, {"id_range": (0, 1), "tokens": (0, 7)}, {"low_memory": True}]:
        with use_backend("ascend"), rules.NpuRules(may_wait=True):
            check_against_loop(**options)


def test_expert_parallelism_equals_the_loop(npu_rules):
    with Ranks() as ranks:
        ranks(2, check_rank)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 3e-3)])
def test_a_recipe_trains_as_on_the_reference(ascend, npu_rules, tmp_path, monkeypatch, dtype, tolerance):
    monkeypatch.setattr(run, "draw", lambda folder: None)
    with use_backend("reference"):
        want = column(train(tmp_path / "reference", "--train.dtype", dtype))
    with npu_rules(may_wait=True):
        got = column(train(tmp_path / "ascend", "--train.dtype", dtype))
    assert got == pytest.approx(want, rel=tolerance)


def test_the_benchmark_runs_and_finds_our_results_right(npu_rules, tmp_path):
    shape, out = "tokens=32,hidden=16,ffn=8,experts=2,top_k=2", tmp_path / "run.json"
    options = ["--backend=ascend", "--shrink=4096", "--rounds=1", "--seconds=1e-4", f"--out={out}"]
    with npu_rules(may_wait=True):
        benchmark(["--shapes", shape, *options])
    results = json.loads(out.read_text())["results"]
    assert results and all(result["rows"]["ours"]["repeatable"] for result in results)
    assert not [row for result in results for row in result["rows"].values() if "failed" in row]


@pytest.mark.parametrize("experts", [4, 1030])
def test_the_kernels_read_nothing_on_the_host(npu_rules, experts):
    """Meta tensors hold no values, so this also rules out `tolist()`, which no dispatch mode sees."""
    kernels, swiglu = get_backend("ascend", torch.device("meta")), resolve_activation("swiglu")
    with torch.device("meta"):
        x, weight, ids = torch.empty(6, 8), torch.empty(experts, 8, 16), torch.empty(6, 2, dtype=torch.int64)
        add = torch.empty(experts, dtype=torch.bool)
    _, tokens, inverse, ends = kernels.plan(ids, experts)
    groups = kernels.groups(ends, 12, zero_rest=True)
    pre, act = kernels.up(Product(x, weight, tokens, weight[:, 0]), groups, swiglu, True)
    d_pre, *_ = kernels.d_act(Product(x, weight[:, :, :8], tokens), groups, swiglu, pre, act[:, 0])
    kernels.slice_k(x, d_pre, groups, Destination(weight, add), tokens)
    assert d_pre.shape == (12, 16) and kernels.combine(act, inverse, x[:, :2]).shape == x.shape


@pytest.mark.parametrize("activation", ["gelu", "geglu"])
def test_the_shared_experts_gelu_is_exact(ascend, npu_rules, activation):
    layer, x = MoELayer(16, 8, 4, 2, activation=activation, shared_ffn_size=8), 4 * torch.randn(10, 16)
    with use_backend("reference"):
        want = train_step(copy.deepcopy(layer), x, None)
    with npu_rules():
        got = train_step(layer, x, None)
    for a, b in zip(got, want, strict=True):
        assert_close(a, b)

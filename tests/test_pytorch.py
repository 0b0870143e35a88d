"""A layer under PyTorch's own tools gives what it gives without them."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch._inductor.config
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from moe_kernels import permute, unpermute
from moe_kernels.modules import MoELayer, aux_loss, lora
from tests.oracle import assert_close

HIDDEN = 32


def make_layer(device, kind="fused", dtype=torch.float32):
    layer = MoELayer(HIDDEN, 32, 4, 2, bias=True, low_memory=kind == "low_memory", device=device, dtype=dtype)
    if kind == "lora":
        lora.attach(layer, 8, freeze_rest=False)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return layer


def tokens(layer, count=12):
    weight = layer.experts.down_proj
    return torch.randn(count, HIDDEN, device=weight.device, dtype=weight.dtype)


def step(layer, x, forward=None):
    """The result and every gradient, with the router's loss taking part."""
    x = x.detach().requires_grad_()
    layer.zero_grad()
    out = (layer if forward is None else forward)(x)
    ((out * x.detach().cos()).sum() + 100 * aux_loss(layer)).backward()
    trained = {name: p.grad for name, p in layer.named_parameters() if p.requires_grad}
    return {"out": out.detach(), "x": x.grad, **trained}


def assert_same(got, want, tolerance=None):
    assert got.keys() == want.keys()
    for name in want:
        assert_close(got[name], want[name], tolerance, name)


@pytest.fixture
def compiler():
    torch.compiler.reset()
    # On a CPU, probing for vector instructions would take longer than the tests.
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
        yield
    torch.compiler.reset()


@pytest.mark.parametrize("count", [0, 12])
def test_inductor_with_a_static_token_count_never_recompiles_as_the_routing_changes(count, compiler, device):
    layer = make_layer(device)
    experts, x, weights = layer.experts, tokens(layer, count), torch.rand(count, 2, device=device)
    compiled = torch.compile(experts, fullgraph=True, dynamic=False)
    for turn, (low, high) in enumerate([(0, 4), (-1, 5), (2, 3), (4, 5)]):  # down to one expert, and none
        routing = {"expert_ids": torch.randint(low, high, (count, 2), device=device), "weights": weights}
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            got = step(experts, x, partial(compiled, **routing))
        assert_same(got, step(experts, x, partial(experts, **routing)))


def test_inductor_with_dynamic_token_counts_compiles_once_and_again_for_none(compiler, device):
    layer = make_layer(device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    step(layer, tokens(layer, 13), compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        for count in (2, 7, 50, 300):
            x = tokens(layer, count)
            assert_same(step(layer, x, compiled), step(layer, x))
    got = step(layer, tokens(layer, 0), compiled)
    assert got["out"].shape == (0, HIDDEN)
    assert not any(tensor.any() for tensor in got.values())


@pytest.mark.parametrize("kind", ["low_memory", "on_sorted"])
def test_the_other_paths_trace_to_one_graph_under_autocast(kind, compiler, device):
    layer = make_layer(device, kind)
    experts, x = layer.experts, tokens(layer)
    ids, weights = torch.randint(-1, 4, (12, 2), device=device), torch.rand(12, 2, device=device)

    @torch.autocast(device.type, torch.bfloat16)
    def forward(x):
        if kind == "low_memory":
            return experts(x, ids, weights)
        rows, plan = permute(x, ids, 4)
        return unpermute(experts.on_sorted(rows, plan.group_ends), plan, weights)

    compiled = torch.compile(forward, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(step(experts, x, compiled), step(experts, x, forward))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["fused", "low_memory", "lora"])
def test_a_cuda_graph_replays_with_other_routing(kind, device):
    layer = make_layer(device, kind, torch.bfloat16)
    plain, static = copy.deepcopy(layer), tokens(layer, 300)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(layer, static)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(layer, static)
    for x in (tokens(layer, 300), tokens(layer, 1).repeat(300, 1), tokens(layer, 300)):
        static.copy_(x)
        graph.replay()
        for name, want in step(plain, x).items():
            assert torch.equal(captured[name], want), name


@pytest.mark.gpu
def test_inductors_own_cuda_graphs(compiler, device):
    layer = make_layer(device, dtype=torch.bfloat16)
    plain, compiled = copy.deepcopy(layer), torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    counters.clear()
    for _ in range(4):  # it warms up, records, and then replays
        x = tokens(layer, 300)
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(step(layer, x, compiled), step(plain, x), 2e-2)
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
def test_autocast_gives_16_bit_results_and_float32_gradients(dtype, tolerance, device):
    layer = make_layer(device)
    x = tokens(layer)
    got = step(layer, x, torch.autocast(device.type, dtype)(layer.forward))
    assert {name: t.dtype for name, t in got.items()} == dict.fromkeys(got, torch.float32) | {"out": dtype}
    assert_same(got, step(layer, x), tolerance)


def test_grad_scaler_skips_an_overflow_and_then_takes_the_right_step(device):
    layer = make_layer(device)
    start, x = copy.deepcopy(layer), tokens(layer)
    optimizer = torch.optim.SGD(layer.experts.parameters(), lr=1.0)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**22, backoff_factor=2.0**-12)
    for overflows in (True, False):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            loss = layer(x).float().square().mean()
        scaler.scale(loss * (1000 if overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(layer.experts.down_proj, start.experts.down_proj) == overflows
    start(x).square().mean().backward()
    for after, before in zip(layer.experts.parameters(), start.experts.parameters(), strict=True):
        assert_close(before - after, before.grad, 3e-3)


@pytest.mark.parametrize("kind", ["fused", "low_memory", "lora"])
def test_inference_mode_before_and_after_training(kind, device):
    layer = make_layer(device, kind)
    x = tokens(layer)
    want = step(copy.deepcopy(layer), x)
    for _ in range(2):
        with torch.inference_mode():
            assert_close(layer(x), want["out"])
        assert_same(step(layer, x), want)


def keeping(*names):
    ops = [getattr(torch.ops.moe_kernels, name).default for name in names]
    return {"use_reentrant": False, "context_fn": partial(create_selective_checkpoint_contexts, ops)}


@pytest.mark.parametrize("kind", ["fused", "low_memory", "lora"])
@pytest.mark.parametrize(
    "options",
    [{"use_reentrant": True}, {"use_reentrant": False}, keeping(), keeping("expert_ffn")],
    ids=["reentrant", "non-reentrant", "selective-nothing", "selective-matmuls"],
)
def test_checkpointing_changes_no_gradient(options, kind, device):
    layer = make_layer(device, kind)
    x = tokens(layer)
    want = step(layer, x)
    assert_same(step(layer, x, partial(checkpoint, layer, **options)), want)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_layer_in_the_middle_of_training_can_be_copied(clone, device):
    layer = make_layer(device)
    x = tokens(layer)
    want = step(layer, x)
    layer(x)  # leaves a loss that has a graph
    other = clone(layer)
    torch.nn.init.zeros_(layer.experts.down_proj)
    assert_same(step(other, x), want)

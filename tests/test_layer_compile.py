"""The layer with its losses and counts under torch.compile and in CUDA graphs."""

import copy
import weakref

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from moe_kernels.modules import aux_loss, routing_statistics, update_balance
from tests.oracle import assert_close
from tests.routers import EVERY_LOSS, SETTINGS, CosineRouter, H, make_layer, take_gradients

LOSSES = {"balance_loss": 0.5, "z_loss": 0.1}


@pytest.fixture
def compiler(device):
    """Inductor where it is quick; on a CPU, the stages before it, with the same partitioner."""
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager_decomp_partition" if device.type == "cpu" else "inductor")


def step(layer, run, x, *arguments):
    """All that a training step gives. `run` returns the result, and the loss if it takes that itself."""
    x = x.requires_grad_()
    x.grad = None
    out = run(x, *arguments)
    out, loss = out if isinstance(out, tuple) else (out, aux_loss(layer))
    (3 * (out.square().sum() + loss)).backward()
    update_balance(layer)
    statistics = [value for router in routing_statistics(layer).values() for value in router]
    return [out, x.grad, take_gradients(layer), torch.cat(list(layer.buffers())), *statistics, loss]


def assert_all_close(got, want):
    for index, pair in enumerate(zip(got, want, strict=True)):
        assert_close(*pair, 2e-5, f"result {index}")


def test_token_counts_compile_only_a_few_times(device, compiler):
    layer = make_layer(device, shared=4, **SETTINGS["groups"], **EVERY_LOSS)
    twin, compiled = copy.deepcopy(layer), torch.compile(layer, fullgraph=True, backend=compiler)
    frames = []
    for length in [0, *range(20, 70, 7)]:
        x, mask = torch.randn(3, length, H, device=device), torch.rand(3, length, device=device) < 0.8
        assert_all_close(step(layer, compiled, x, mask), step(twin, twin, x, mask))
        frames.append(compiler.frame_count)
    assert frames[-1] == frames[1] > 0


@pytest.mark.parametrize("name", ["quantile", "expert_choice", "rounding", "drop_weight", "sinkhorn"])
def test_each_way_of_choosing_is_one_graph(device, name):
    torch.compiler.reset()
    layer, x = make_layer(device, **SETTINGS[name]), torch.randn(30, H, device=device)
    twin = copy.deepcopy(layer)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    torch._dynamo.mark_dynamic(x, 0)
    assert_all_close(step(layer, compiled, x), step(twin, twin, x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_compiled_layer_inside_a_checkpoint(device, compiler, reentrant):
    layer, x = make_layer(device, **EVERY_LOSS), torch.randn(9, H, device=device)
    twin, compiled = copy.deepcopy(layer), torch.compile(layer, fullgraph=True, backend=compiler)

    def run(x):
        return checkpoint(lambda x: compiled(x).sin(), x, use_reentrant=reentrant)

    for _ in range(2):
        assert_all_close(step(layer, run, x), step(twin, lambda x: twin(x).sin(), x))


class Model(torch.nn.Module):
    """Checkpoints its blocks, of which the first runs twice."""

    def __init__(self, device, reentrant):
        super().__init__()
        self.blocks = torch.nn.ModuleList(make_layer(device, global_balance_loss=0.2) for _ in range(2))
        self.reentrant = reentrant

    def forward(self, x):
        for index in (0, 1, 0):
            x = x + checkpoint(self.blocks[index], x, use_reentrant=self.reentrant)
        return x


@pytest.mark.parametrize(("plain_backend", "reentrant"), [(False, False), (True, False), (True, True)])
def test_a_model_that_checkpoints_its_blocks_is_one_graph(device, compiler, plain_backend, reentrant):
    model, x = Model(device, reentrant), torch.randn(9, H, device=device)
    twin, counter = copy.deepcopy(model), CompileCounterWithBackend("eager") if plain_backend else compiler
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for _ in range(2):
        assert_all_close(step(model, compiled, x), step(twin, twin, x))
    assert counter.frame_count == 1


@pytest.mark.parametrize("loss_inside", [False, True])
def test_both_calls_of_a_layer_that_runs_twice_count(device, compiler, loss_inside):
    layer, x = make_layer(device, **LOSSES), torch.randn(9, H, device=device)
    twin = copy.deepcopy(layer)

    def twice(x):
        out = layer(x + layer(x))
        return (out, (aux_loss(layer), aux_loss(layer))[1]) if loss_inside else out

    run = torch.compile(twice, fullgraph=True, backend=compiler)
    for _ in range(3):
        assert_all_close(step(layer, run, x), step(twin, lambda x: twin(x + twin(x)), x))
    assert compiler.frame_count == 1


def test_micro_batches_and_a_reference_pass_in_one_graph(device):
    torch.compiler.reset()
    router, x = make_layer(device, **LOSSES).router, torch.randn(3, 9, H, device=device)

    def losses(x):
        first = router(x[0]).weights[:, 0].sum() + 3 * aux_loss(router)
        second = router(x[1]).weights[:, 0].sum()
        with torch.no_grad():
            router(x[2])
        return first + second + 5 * aux_loss(router)

    results = []
    for run in (losses, *[torch.compile(losses, fullgraph=True, backend="aot_eager")] * 2):
        (loss := run(x)).backward()
        results.append([loss, take_gradients(router), aux_loss(router)])
        assert_all_close(results[-1], results[0])


def test_a_call_after_aux_loss_in_one_graph_ends_with_its_step(device):
    torch.compiler.reset()
    router, x = make_layer(device, **LOSSES).router, torch.randn(2, 9, H, device=device)

    def losses(x):
        return router(x[0]).weights[:, 0].sum() + 3 * aux_loss(router) + router(x[1]).weights[:, 0].sum()

    gradients = []
    for run in (losses, *[torch.compile(losses, fullgraph=True, backend="aot_eager")] * 2):
        run(x).backward()
        gradients.append(take_gradients(router))
        assert_close(gradients[-1], gradients[0], 1e-5)


def test_compiled_steps_keep_no_graph_and_need_no_aux_loss(device, compiler):
    layer = make_layer(device)
    compiled, leaves = torch.compile(layer, fullgraph=True, backend=compiler), []
    for use_loss in (False, False, False, True):
        x = torch.randn(9, H, device=device, requires_grad=True)
        (compiled(x).sum() + (aux_loss(layer) if use_loss else 0)).backward()
        leaves.append(weakref.ref(x))
    del x
    assert not any(leaf() is not None for leaf in leaves[1:])  # the compiler may keep its example
    assert compiler.frame_count == 1


def test_a_router_of_your_own_compiles_with_a_mask(device):
    torch.compiler.reset()
    layer, x = make_layer(device), torch.randn(9, H, device=device)
    layer.router, mask = CosineRouter().to(device), torch.arange(9, device=device) < 6
    results = []
    for run in (torch.compile(layer, fullgraph=True, backend="eager"), layer):
        (run(x, mask).square().sum() + aux_loss(layer)).backward()
        results.append([take_gradients(layer), routing_statistics(layer)["router"].load])
    assert_all_close(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SETTINGS)
def test_a_whole_step_replays_from_a_cuda_graph(device, name):
    """Capture fails at any wait for the device."""
    layer = make_layer(device, shared=4, **SETTINGS[name])
    x, mask = torch.randn(2, 40, H, device=device), torch.rand(2, 40, device=device) < 0.8
    step(layer, layer, x, mask)
    twin, graph = copy.deepcopy(layer), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(layer, layer, x, mask)
    for _ in range(2):
        x.detach().normal_()
        graph.replay()
        assert_all_close(results, step(twin, twin, x, mask))

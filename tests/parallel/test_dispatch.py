"""Sharded experts against the float64 loop on the global batch. The `check_` functions run on every rank."""

import copy
import gc
import warnings
from contextlib import contextmanager, nullcontext
from functools import cache
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from moe_kernels import use_backend
from moe_kernels.backends.reference import ReferenceBackend
from moe_kernels.modules import GroupedExpertFFN, MoELayer, expert_parallel
from moe_kernels.modules.shards import local
from tests.oracle import assert_close, expert_loop

H, I, E, K = 16, 8, 8, 3  # noqa: E741
WIDE = 256


@cache
def world(device="cpu"):
    return init_device_mesh(device, (dist.get_world_size(),))


@contextmanager
def recorded_transfers():
    """Every all-to-all in the block, as (the tensor sent, the rows for each rank)."""
    sent, real = [], dist.all_to_all_single

    def record(out, rows, received=None, splits=None, *rest, **options):
        sent.append((rows, splits))
        return real(out, rows, received, splits, *rest, **options)

    with mock.patch.object(dist, "all_to_all_single", record):
        yield sent


def check_against_loop(
    tokens=(5, 9, 1, 12),
    id_range=(0, E),
    slots=K,
    constant_ranks=(),
    frozen=False,
    low_memory=False,
    autocast=False,
    backend=None,
    hidden=H,
    device="cpu",
    compiler=None,
    **options,
):
    """Returns this rank's result and gradients. The inputs of `constant_ranks` need no gradient."""
    torch.manual_seed(0)
    rank, size = dist.get_rank(), dist.get_world_size()
    whole = GroupedExpertFFN(hidden, I, E, bias=True, low_memory=low_memory, device=device)
    for bias in whole.tensors()[2:]:
        torch.nn.init.normal_(bias)
    experts = expert_parallel(copy.deepcopy(whole).requires_grad_(not frozen), world(device), **options)
    call = torch.compile(experts, fullgraph=True, backend=compiler) if compiler else experts
    total, mine = sum(tokens[:size]), slice(sum(tokens[:rank]), sum(tokens[: rank + 1]))
    x, weights, d_out = (torch.randn(total, width, device=device) for width in (hidden, slots, hidden))
    ids = torch.randint(*id_range, (total, slots), device=device)

    inputs = [t[mine].clone().requires_grad_(rank not in constant_ranks) for t in (x, weights)]
    with torch.autocast(device, torch.bfloat16, autocast), use_backend(backend) if backend else nullcontext():
        out = call(inputs[0], ids[mine], inputs[1])
    out.backward(d_out[mine].to(out.dtype))
    assert out.dtype == (torch.bfloat16 if autocast else torch.float32)

    gate_up, down, gate_up_bias, down_bias = whole.tensors()
    x.requires_grad_(), weights.requires_grad_()
    want = expert_loop(x, gate_up, down, ids, weights, gate_up_bias=gate_up_bias, down_bias=down_bias)
    want.backward(d_out.double())
    pairs = {"out": (out, want[mine])}
    if rank not in constant_ranks:
        pairs |= {"x": (inputs[0].grad, x.grad[mine]), "weights": (inputs[1].grad, weights.grad[mine])}
    for name, parameter in experts.named_parameters():
        assert (parameter.grad is None) == frozen
        if not frozen:
            pairs[name] = parameter.grad.to_local(), getattr(whole, name).grad.chunk(size)[rank] / size
    for name, (got, wanted) in pairs.items():
        assert_close(got, wanted, 1.5e-2 if autocast else None, name)
    return [got.detach().cpu() for got, _ in pairs.values()]


CASES = {
    "unequal token counts": {},
    "a rank without tokens": {"tokens": (0, 7, 0, 3)},
    "no tokens at all": {"tokens": (0, 0, 0, 0)},
    "every id on rank 0": {"id_range": (0, 2)},
    "some slots without an expert": {"id_range": (-9, E + 9)},
    "no slot with an expert": {"id_range": (2**40, 2**62)},
    "one slot": {"slots": 1},
    "inputs that need no gradient": {"constant_ranks": (0, 1, 2, 3)},
    "an empty rank that needs no gradient": {"tokens": (0, 7, 2, 3), "constant_ranks": (0,)},
    "frozen experts": {"frozen": True, "constant_ranks": (1,)},
    "low memory": {"low_memory": True},
    "autocast": {"autocast": True},
    "rows that end inside a word": {"autocast": True, "hidden": 7},
}


OPTIONS = {
    "default": {},
    "chunks": {"chunks": 3},
    "rows_per_peer": {"rows_per_peer": 12},
    "both": {"chunks": 5, "rows_per_peer": 12},
}


def check_every_case(**options):
    for name, case in CASES.items():
        if name == "frozen experts" and "rows_per_peer" in options:  # refused, as tested below
            case = {"frozen": True}
        try:
            check_against_loop(**case | options)
        except Exception as error:
            error.add_note(f"case: {name}")
            raise


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("options", OPTIONS)
def test_results_and_gradients_equal_the_loop(ranks, size, options):
    ranks(size, check_every_case, **OPTIONS[options])


def test_with_a_bound_the_experts_compile_to_one_graph(ranks):
    ranks(2, check_against_loop, tokens=(0, 9), id_range=(-1, E), compiler="aot_eager", **OPTIONS["both"])


def check_bound(compiler):
    experts = expert_parallel(GroupedExpertFFN(H, I, E), world(), chunks=2, rows_per_peer=5)
    call = torch.compile(experts, fullgraph=True, backend=compiler) if compiler else experts
    x, weights, ids = torch.randn(6, H), torch.rand(6, 1), torch.tensor([[0]] * 5 + [[E - 1]])
    assert call(x, ids, weights).all()  # exactly at the bound, and no token is dropped
    if dist.get_rank() == 1:
        ids[5] = 1
    with pytest.raises(RuntimeError, match="more than rows_per_peer"):  # on the other rank too
        call(x, ids, weights)
    if not compiler:
        with pytest.raises(RuntimeError, match="must need gradients on all ranks"):
            experts.requires_grad_(False)(x.requires_grad_(dist.get_rank() == 0), ids * 0 - 1, weights)


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
def test_passing_the_bound_stops_every_rank(ranks, compiler):
    ranks(2, check_bound, compiler)


def check_retained_graph():
    experts = expert_parallel(GroupedExpertFFN(H, I, E), world(), chunks=2)
    x = torch.randn(6, H, requires_grad=True)
    loss = experts(x, torch.randint(E, (6, K)), torch.rand(6, K)).square().sum()
    (first,) = torch.autograd.grad(loss, experts.down_proj, retain_graph=True)
    torch.autograd.grad(loss, x, retain_graph=True)
    loss.backward()
    assert_close(experts.down_proj.grad.to_local(), first.to_local())


def test_each_backward_pass_through_a_retained_graph_starts_anew(ranks):
    ranks(2, check_retained_graph)


def test_the_triton_kernels_take_the_shortened_plans(ranks, device):
    pytest.importorskip("triton")
    ranks(
        2, check_against_loop, tokens=(3, 6), id_range=(-1, E), backend="triton", device=device.type, chunks=2
    )


@pytest.mark.gpu
def test_every_case_on_the_gpu(ranks, cards):
    for options in OPTIONS.values():
        ranks(cards, check_every_case, transport="nccl", device="cuda", **options)
    ranks(cards, check_fp8, transport="nccl", device="cuda", chunks=2)


@pytest.mark.gpu
def test_every_case_with_two_ranks_on_one_gpu(ranks):
    ranks(2, check_every_case, device="cuda", chunks=3)


def test_two_runs_give_the_same_bits(ranks):
    first, second = (ranks(4, check_against_loop, autocast=True, chunks=2) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def check_traffic():
    experts = expert_parallel(GroupedExpertFFN(H, I, E), world())
    ids = torch.tensor([[0, 1, 3], [4, 0, 7], [-1, E, 5], [-1, -1, -1]])  # experts 0 to 3 are on rank 0
    with recorded_transfers() as sent, torch.autocast("cpu"):
        out = experts(torch.randn(2, 2, H), ids.view(2, 2, K), torch.rand(2, 2, K))
    _, (tokens, splits), (results, _) = sent
    assert splits == [2, 2]
    assert (tokens.nbytes, results.nbytes) == (4 * 128, 4 * 2 * H)  # a token's row is whole cache lines

    # The kept pre-activations have a row for each slot with an expert here, not for all that arrived.
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        out = experts(torch.randn(4, H), ids, torch.rand(4, K))
    assert ([8, 6][dist.get_rank()], 2 * I) in saved
    assert out[3].eq(0).all()


def test_a_token_goes_to_a_rank_once(ranks):
    ranks(2, check_traffic)


def check_fp8(compiler=None, device="cpu", **options):
    torch.manual_seed(0)  # so every rank has the same tokens, and the mean of their gradients is each one's
    whole = GroupedExpertFFN(WIDE, I, E, precision="fp8", device=device)
    experts = expert_parallel(copy.deepcopy(whole), world(device), **options)
    x, weights = (torch.rand(9, width, device=device, requires_grad=True) for width in (WIDE, K))
    ids = torch.randint(E, (9, K), device=device)

    def step(call, module):
        out = call(x, ids, weights)
        return [out, *torch.autograd.grad(out, [x, weights, *module.parameters()], x.detach().cos())]

    want = step(whole, whole)
    with recorded_transfers() as sent:
        got = step(torch.compile(experts, fullgraph=True, backend=compiler) if compiler else experts, experts)
    want[3:] = (grad.chunk(dist.get_world_size())[dist.get_rank()] for grad in want[3:])
    for ours, wanted in zip(got, want, strict=True):
        assert_close(local(ours), wanted, 1e-3)  # FP8 itself is 5% from float32
    return [rows.shape[1] * rows.element_size() for rows, splits in sent if splits]


def test_in_fp8_tokens_travel_in_8_bits_and_give_one_process_s_result(ranks):
    for sent in ranks(2, check_fp8, chunks=2):
        assert (
            sent[:4] == [WIDE + 128] * 2 + [4 * WIDE] * 2
        )  # a byte a value, and a line for scale and routing
    ranks(2, check_fp8, "aot_eager", rows_per_peer=9)


def check_overlap():
    layer = expert_parallel(MoELayer(H, I, E, K, shared_ffn_size=I), world(), chunks=2)
    events, real = [], dist.all_to_all_single

    def start(out, *arguments, **options):
        work = real(out, *arguments, **options)
        if out.shape[1] < H:  # the counts, or the routing weights' gradients
            return work
        events.append("start")
        return mock.Mock(wait=lambda: (events.append("wait"), work.wait()))

    def noted(name):
        kernel = getattr(ReferenceBackend, name)
        return lambda *arguments: events.append(name) or kernel(*arguments)

    layer.shared.register_forward_hook(lambda *_: events.append("shared"))
    layer.shared.gate_up_proj.weight.register_hook(lambda _: events.append("shared"))
    kernels = {name: noted(name) for name in ("up", "d_act", "slice_k")}
    with (
        mock.patch.object(dist, "all_to_all_single", start),
        mock.patch.multiple(ReferenceBackend, **kernels),
    ):
        layer(torch.randn(6, H, requires_grad=True)).sum().backward()
    forward = "start start shared " + "wait up start " * 2 + "wait wait "
    backward = "start start " + "wait d_act start " * 2 + "slice_k " * 4 + "shared wait wait"
    assert " ".join(events) == forward + backward


def test_other_chunks_weight_gradients_and_the_shared_expert_run_while_rows_travel(ranks):
    ranks(2, check_overlap)


def tensors_left_by(steps):
    layer = expert_parallel(MoELayer(H, I, E, K), world())
    gc.disable()
    before = sum(type(thing) is torch.Tensor for thing in gc.get_objects())
    for _ in range(steps):
        layer(torch.randn(6, H))
        layer(torch.randn(6, H)).sum().backward()
    after = sum(type(thing) is torch.Tensor for thing in gc.get_objects())
    gc.enable()
    return after - before


def test_no_buffer_waits_for_the_garbage_collector(ranks):
    assert max(ranks(2, tensors_left_by, steps=20)) < 20  # gloo's threads may still hold the last step's


def cuda_layer(**options):
    layer = MoELayer(H, I, E, K, shared_ffn_size=I, device="cuda")
    return expert_parallel(layer, world("cuda"), **options), torch.randn(
        64, H, device="cuda", requires_grad=True
    )


def count_waits(**options):
    layer, x = cuda_layer(**options)
    layer(x).sum().backward()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        layer(x).sum().backward()
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.gpu
def test_a_step_waits_for_the_device_once_or_with_a_bound_never(ranks):
    assert ranks(1, count_waits, transport="nccl", chunks=2) == [1]
    assert ranks(1, count_waits, transport="nccl", chunks=2, rows_per_peer=64) == [0]


def check_replay(compiled):
    layer, x = cuda_layer(chunks=2, rows_per_peer=64)

    def step(call):
        out = call(x)
        grads = torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])
        return [out.detach(), *map(local, grads)]

    call, graph = torch.compile(layer, fullgraph=True) if compiled else layer, torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step(call)
        with torch.cuda.graph(graph, stream=stream):
            replayed = step(call)
        x.data.normal_()  # other tokens, and so another routing
        graph.replay()
        for got, want in zip(replayed, step(layer), strict=True):
            assert_close(got, want, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_with_a_bound_a_step_replays_in_a_cuda_graph(ranks, cards, compiled):
    ranks(cards, check_replay, compiled, transport="nccl")

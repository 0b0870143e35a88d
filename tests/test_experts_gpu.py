"""What only a GPU can show: real sizes, streams, graphs, compilation counts and memory."""

import subprocess
import sys

import pytest
import torch

from moe_kernels import ClampedSwiGLU, expert_ffn
from moe_kernels.experts import Experts, LowRank, Projection
from moe_kernels.experts.activations import resolve_activation
from tests.cases import check_step, make_case, run_step
from tests.oracle import assert_close, expert_loop

pytestmark = pytest.mark.gpu

BF16 = torch.bfloat16
MIDDLING = {"tokens": 3000, "hidden": 512, "ffn": 256, "experts": 16, "top_k": 4}


@pytest.fixture
def kernels(backend):
    if backend == "reference":
        pytest.skip("about the GPU kernels")


def same_bits(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize(
    "sizes",
    [
        {"tokens": 5000, "hidden": 1024, "ffn": 768, "experts": 9, "top_k": 4},
        {"tokens": 9000, "hidden": 64, "ffn": 32, "experts": 512, "top_k": 10},
        pytest.param(
            {"tokens": 700, "hidden": 1001, "ffn": 333, "experts": 5, "top_k": 3},
            marks=pytest.mark.filterwarnings("ignore:.*sizes that are multiples of 8"),
        ),
        {"tokens": 900, "hidden": 2880, "ffn": 2880, "experts": 4, "top_k": 4, "bias": True},
        {"tokens": 3000, "hidden": 4096, "ffn": 2304, "experts": 4, "top_k": 2},
        MIDDLING | {"low_memory": True, "bias": True},
        {"tokens": 3000, "hidden": 1024, "ffn": 768, "experts": 200, "top_k": 4, "low_memory": True},
        MIDDLING | {"activation": ClampedSwiGLU(limit=7.0, alpha=1.702, up_offset=1.0), "interleaved": True},
    ],
    ids=["wide", "512 experts", "odd", "2880", "late draws", "low memory", "idle tiles", "interleaved"],
)
def test_many_tiles_with_skewed_routing(kernels, device, sizes):
    case = make_case(device, BF16, **sizes)
    skewed = torch.rand(case["expert_ids"].shape, device=device) ** 3
    case["expert_ids"] = (skewed * (sizes["experts"] + 1)).long()
    check_step(case, tolerance=6e-3)


@pytest.mark.big
def test_row_offsets_past_int32(kernels, device):
    case = make_case(device, BF16, tokens=135_000, hidden=2048, ffn=1024, experts=8, top_k=8)
    d_out = torch.zeros_like(case["x"])
    d_out[-64:].normal_()
    got = run_step(case, d_out)
    last = {
        name: case[name].detach()[-64:].requires_grad_(name != "expert_ids")
        for name in ("x", "expert_ids", "weights")
    }
    for name, value in run_step(case | last, d_out[-64:], expert_loop).items():
        assert_close(got[name][-len(value) :], value, 6e-3, name)


@pytest.mark.big
def test_weight_offsets_past_int32(kernels, device):
    case = make_case(device, BF16, tokens=200, hidden=4096, ffn=1024, experts=2)
    d_out = torch.randn_like(case["x"])
    want = check_step(case, d_out=d_out)
    for name in ("gate_up", "down"):
        case[name] = torch.nn.functional.pad(case[name].detach(), (0, 0, 0, 0, 512, 0)).requires_grad_()
    case["expert_ids"] += 512
    for name, value in run_step(case, d_out).items():
        assert torch.equal(value[-len(want[name]) :], want[name]), name


@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize("rank", [0, 16])
def test_a_token_has_the_same_bits_in_any_batch(kernels, device, rank, low_memory):
    case = make_case(device, BF16, **MIDDLING, bias=True)
    projections = []
    for name in ("gate_up", "down"):
        a, b = case[name][:, :rank].contiguous(), case[name][:, :, :rank].contiguous()
        projections.append(Projection(case[name], case[f"{name}_bias"], LowRank(a, b) if rank else None))
    experts = Experts(*projections, resolve_activation("swiglu"), low_memory=low_memory)

    def output(tokens):
        return experts.routed(*(case[name][tokens] for name in ("x", "expert_ids", "weights")))

    whole = output(slice(None))
    for count in (1, 2, 17, 129, 1000, 20_000):
        tokens = torch.randint(len(whole), (count,), device=device)
        assert torch.equal(output(tokens), whole[tokens]), count
        with torch.no_grad():
            assert torch.equal(output(tokens), whole[tokens]), count


@pytest.mark.parametrize(
    "options",
    [{}, {"bias": True}, {"low_memory": True}, pytest.param({"precision": "fp8"}, marks=pytest.mark.fp8)],
    ids=str,
)
def test_a_replayed_step_has_the_bits_of_a_plain_one_on_new_tensors(kernels, device, monkeypatch, options):
    from moe_kernels.backends.triton import replay

    cases = [make_case(device, BF16, **MIDDLING, **options) for _ in range(6)]
    d_outs = [torch.randn_like(case["x"]) for case in cases]
    found = [run_step(*pair) for pair in zip(cases, d_outs, strict=True)]
    assert sum(history.tape is not None for history in replay._histories.values()) >= 2
    monkeypatch.setattr(replay, "launches_directly", lambda _: False)
    assert all(map(same_bits, found, map(run_step, cases, d_outs)))


def test_two_streams_share_nothing(kernels, device):
    cases = [make_case(device, BF16, **MIDDLING) for _ in range(2)]
    d_out = torch.randn_like(cases[0]["x"])
    wanted, streams = [run_step(case, d_out) for case in cases], [torch.cuda.Stream() for _ in cases]
    torch.cuda.synchronize()
    found = []
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)  # both queues fill, and then drain at once
    for _ in range(10):
        for case, stream, want in zip(cases, streams, wanted, strict=True):
            with torch.cuda.stream(stream):
                found.append((run_step(case, d_out), want))
    torch.cuda.synchronize()
    assert all(same_bits(*pair) for pair in found)


RIVAL = """
import time, torch
x = torch.randn(4096, 4096, device="cuda")
print("running", flush=True)
end = time.monotonic() + 120
while time.monotonic() < end:
    (x @ x).sum().item()
"""


def test_another_process_on_the_card_changes_no_bit(kernels, device):
    """The card switches between processes in the middle of a kernel, if that runs long enough."""
    case = make_case(device, BF16, **MIDDLING | {"tokens": 300_000})
    d_out = torch.randn_like(case["x"])
    want = run_step(case, d_out)
    with subprocess.Popen([sys.executable, "-c", RIVAL], stdout=subprocess.PIPE, text=True) as rival:
        try:
            assert rival.stdout.readline() == "running\n"
            assert all(same_bits(run_step(case, d_out), want) for _ in range(40))
        finally:
            rival.kill()


def test_a_thousand_steps_with_changing_routing_repeat(kernels, device):
    case = make_case(device, BF16, **MIDDLING)
    d_out = torch.randn_like(case["x"])
    differences = torch.zeros((), dtype=torch.int64, device=device)
    for step in range(1000):
        case["expert_ids"] = (torch.rand(3000, 4, device=device) ** (1 + step % 7) * (1 + step % 19)).long()
        first, second = run_step(case, d_out), run_step(case, d_out)
        differences += sum((first[name] != second[name]).sum() for name in first)
    assert differences.item() == 0


@pytest.mark.parametrize("low_memory", [False, True])
def test_nothing_waits_for_the_device(kernels, device, low_memory):
    case = make_case(device, BF16, **MIDDLING, bias=True, low_memory=low_memory)
    d_out = torch.randn_like(case["x"])
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        run_step(case, d_out)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = run_step(case, d_out)
    case["expert_ids"].random_(-1, 9)
    graph.replay()
    assert same_bits(replayed, run_step(case, d_out))


@pytest.mark.parametrize("low_memory", [False, True])
def test_new_token_counts_compile_nothing(kernels, device, monkeypatch, low_memory):
    from triton import JITFunction

    def step(tokens):
        case = make_case(device, BF16, **MIDDLING | {"tokens": tokens}, low_memory=low_memory)
        run_step(case, torch.ones_like(case["x"]))

    step(3001)
    monkeypatch.setattr(JITFunction, "_do_compile", lambda fn, *_: pytest.fail(f"{fn} compiles anew"))
    for tokens in (0, 1, 2, 4096, *torch.randint(1, 20_000, (47,)).tolist()):
        step(tokens)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_card_that_is_not_the_current_one(kernels):
    check_step(make_case(torch.device("cuda", 1), BF16, **MIDDLING))
    assert torch.cuda.current_device() == 0


def peak_bytes(run):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def test_pre_activations_are_written_only_for_training(kernels, device):
    case = make_case(device, BF16, **MIDDLING)
    training = peak_bytes(lambda: expert_ffn(**case))
    assert training - peak_bytes(torch.no_grad()(lambda: expert_ffn(**case))) >= 3000 * 4 * 512 * 2


def test_low_memory_takes_less(kernels, device):
    case = make_case(device, BF16, **MIDDLING | {"top_k": 16})
    d_out = torch.randn_like(case["x"])
    usual, low = (
        peak_bytes(lambda low=low: run_step(case | {"low_memory": low}, d_out)) for low in (False, True)
    )
    assert low < 0.4 * usual

"""What only a GPU can show of FP8: many tiles, long runs, graphs and compilation counts."""

from contextlib import nullcontext

import pytest
import torch

from moe_kernels import fp8_weight_cache
from tests.cases import make_case, run_step
from tests.test_experts_gpu import MIDDLING, kernels  # noqa: F401
from tests.test_fp8 import BF16, CLAMPED, assert_same_bits, check_against_reference, fp8
from tests.test_step import by_sorted_rows, full_case, merged_loop, routed

pytestmark = [pytest.mark.gpu, pytest.mark.fp8, pytest.mark.usefixtures("kernels")]


@pytest.mark.parametrize(
    "sizes",
    [
        {"tokens": 5000, "hidden": 1024, "ffn": 768, "experts": 9, "top_k": 4},
        {"tokens": 4000, "hidden": 64, "ffn": 32, "experts": 200, "top_k": 10},
        {"tokens": 900, "hidden": 2880, "ffn": 2880, "experts": 4, "top_k": 4, "bias": True},
        {"tokens": 3000, "hidden": 4096, "ffn": 8448, "experts": 2, "top_k": 1},
        {"tokens": 3000, "hidden": 1024, "ffn": 768, "experts": 60, "top_k": 4, "low_memory": True},
        MIDDLING | {"activation": CLAMPED, "interleaved": True},
    ],
    ids=["wide", "200 experts", "2880", "late draws", "idle tiles", "interleaved"],
)
def test_many_tiles_with_skewed_routing(device, sizes):
    case = make_case(device, BF16, **sizes)
    skewed = torch.rand(case["expert_ids"].shape, device=device) ** 3
    case["expert_ids"] = (skewed * (sizes["experts"] + 1)).long()
    low_memory = case.pop("low_memory", False)
    check_against_reference(case, lambda **case: fp8(**case, low_memory=low_memory))


@pytest.mark.parametrize(("caller", "rank"), [(routed, 1), (by_sorted_rows, 72)])
def test_adapters_over_many_tiles(device, caller, rank):
    case = full_case(device, rank=rank, tokens=1001, hidden=320, ffn=288)
    check_against_reference(case, caller(precision="fp8"), merged_loop)


def test_steps_with_changing_routing_repeat(device):
    case = make_case(device, BF16, **MIDDLING)
    d_out = torch.randn_like(case["x"])
    differences = torch.zeros((), dtype=torch.int64, device=device)
    for step in range(300):
        case["expert_ids"] = (torch.rand(3000, 4, device=device) ** (1 + step % 7) * (1 + step % 19)).long()
        first, second = run_step(case, d_out, fp8), run_step(case, d_out, fp8)
        differences += sum((first[name] != second[name]).sum() for name in first)
    assert differences.item() == 0


@pytest.mark.parametrize(("low_memory", "block"), [(False, fp8_weight_cache), (True, nullcontext)])
def test_a_cuda_graph_reads_the_weights_anew(device, low_memory, block):
    case = make_case(device, BF16, **MIDDLING, bias=True, low_memory=low_memory)
    d_out, stream = torch.randn_like(case["x"]), torch.cuda.Stream()
    torch.cuda.synchronize()
    with block(), torch.cuda.stream(stream):
        run_step(case, d_out, fp8)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            replayed = run_step(case, d_out, fp8)
    torch.cuda.synchronize()
    case["expert_ids"].random_(-1, 9)
    case["down"].data.normal_()
    graph.replay()
    assert_same_bits(replayed, run_step(case, d_out, fp8))


def test_inductors_graphs_read_the_weights_anew(device):
    case = make_case(device, BF16, **MIDDLING)
    case |= {name: torch.nn.Parameter(case[name].detach()) for name in ("gate_up", "down")}
    d_out, compiled = torch.randn_like(case["x"]), torch.compile(fp8, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # it warms up, records, and replays
        case["down"].data.normal_()
        want = run_step(case, d_out, fp8)
        torch.compiler.cudagraph_mark_step_begin()
        with fp8_weight_cache():
            assert_same_bits(run_step(case, d_out, compiled), want)
    torch.compiler.reset()


def test_new_token_counts_compile_nothing(device, monkeypatch):
    from triton import JITFunction

    def step(tokens):
        case = make_case(device, BF16, **MIDDLING | {"tokens": tokens})
        run_step(case, torch.ones_like(case["x"]), fp8)

    step(3001)
    monkeypatch.setattr(JITFunction, "_do_compile", lambda fn, *_: pytest.fail(f"{fn} compiles anew"))
    for tokens in (0, 1, 2, 4096, *torch.randint(1, 20_000, (20,)).tolist()):
        step(tokens)

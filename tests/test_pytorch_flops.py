"""`FlopCounterMode` counts our ops as it counts the same work in dense matmuls."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from moe_kernels import expert_ffn, grouped_matmul_slice_k, grouped_matmul_slice_m
from moe_kernels.modules import MoELayer
from tests.cases import make_case
from tests.oracle import expert_loop
from tests.test_pytorch import keeping

T, H, FFN, E, K = 10, 16, 24, 3, 2
UP, DOWN = 2 * T * K * H * 2 * FFN, 2 * T * K * H * FFN


def flops(forward):
    """Of forward, and of backward."""
    with FlopCounterMode(display=False) as counter:
        out = forward()
        ahead = counter.get_total_flops()
        if out.requires_grad:
            out.sum().backward()
    return ahead, counter.get_total_flops() - ahead


def case_of(device, **options):
    return make_case(device, tokens=T, hidden=H, ffn=FFN, experts=E, top_k=K, **options)


@pytest.mark.parametrize("activation", ["swiglu", "relu2"])
@pytest.mark.parametrize("frozen", [(), ("gate_up", "down"), ("x",), ("x", "gate_up")])
def test_the_step_counts_as_a_loop_over_the_experts_does(frozen, activation, device):
    case = case_of(device, activation=activation, bias=True)
    for name in frozen:
        case[name].requires_grad_(False)
    assert flops(lambda: expert_ffn(**case)) == flops(lambda: expert_loop(**case))


def test_low_memory_counts_its_recomputation(device):
    assert flops(lambda: expert_ffn(**case_of(device, low_memory=True))) == (UP + DOWN, 3 * UP + 2 * DOWN)


def test_max_rows_bounds_the_count(device):
    assert flops(lambda: expert_ffn(**case_of(device, max_rows=T * K // 2))) == ((UP + DOWN) // 2, UP + DOWN)


def test_selective_checkpointing_does_not_run_a_kept_step_again(device):
    case = case_of(device)
    for names, repeats in [(["expert_ffn"], 0), ([], 1)]:
        backward = flops(lambda names=names: checkpoint(lambda: expert_ffn(**case), **keeping(*names)))[1]
        assert backward == (2 + repeats) * (UP + DOWN)


def test_the_grouped_matmuls_count_as_one_dense_matmul(device):
    a, b, grouped = (torch.randn(s, device=device, requires_grad=True) for s in [(5, 7), (7, 3), (2, 7, 3)])
    ends, dense = torch.tensor([2, 5], device=device), flops(lambda: a @ b)
    assert flops(lambda: grouped_matmul_slice_m(a, grouped, ends)) == dense
    assert flops(lambda: grouped_matmul_slice_k(a, b, ends)) == dense
    with torch.no_grad():
        assert flops(lambda: grouped_matmul_slice_k(a, b, ends, add_to=a.new_zeros(2, 5, 3))) == (dense[0], 0)


@pytest.mark.parametrize("meta", [False, True])
def test_a_layer_counts_its_router_too(meta, device):
    device = "meta" if meta else device
    layer = MoELayer(H, FFN, E, K, device=device)
    x, forward = torch.randn(T, H, device=device, requires_grad=True), UP + DOWN + 2 * T * H * E
    assert flops(lambda: layer(x)) == (forward, 2 * forward)


def test_importing_the_formulas_is_quiet_without_triton():
    script = "import sys, torch; sys.modules['triton'] = None; torch.version.cuda = '13'; import moe_kernels"
    done = subprocess.run(
        [sys.executable, "-c", script],
        capture_output=True,
        text=True,
        check=True,
        cwd=Path(__file__).parents[1],
    )
    assert done.stdout + done.stderr == ""

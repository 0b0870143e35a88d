"""The router's two kernels: top-k and the float32 logits."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad

from moe_kernels import use_backend
from moe_kernels.backends import requested_backend
from moe_kernels.modules import TopKRouter
from moe_kernels.ops.routing.logits import router_logits
from moe_kernels.ops.routing.top_k import top_k, top_k_op
from tests.oracle import assert_close

AWKWARD = [0.0, -0.0, 1.0, -1.0, 3e38, -3e38, torch.inf, -torch.inf, torch.nan]


def best_columns(scores, k):
    rows = [[-torch.inf if value != value else value for value in row] for row in scores.tolist()]
    return [sorted(range(len(row)), key=lambda column: -row[column])[:k] for row in rows]


@settings(max_examples=12)
@given(st.integers(0, 40), st.sampled_from([1, 5, 64, 130]), st.booleans(), st.data())
def test_ties_infinities_and_nan_keep_a_fixed_order(backend, device, rows, columns, transposed, data):
    k = data.draw(st.integers(1, min(columns, 6)))
    scores = torch.tensor(AWKWARD)[torch.randint(len(AWKWARD), (rows, columns))].to(device)
    scores = scores.T.contiguous().T if transposed else scores
    assert top_k(scores, k).tolist() == best_columns(scores, k)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("columns", "k"), [(7, 7), (128, 8), (4100, 3)])
def test_top_k_of_ordinary_scores(backend, device, dtype, columns, k):
    scores = torch.randn(2, 5, columns, device=device, dtype=dtype)
    assert top_k(scores, k).flatten(0, 1).tolist() == best_columns(scores.flatten(0, 1), k)


def test_k_beyond_the_columns_is_refused():
    with pytest.raises(ValueError, match="k must be"):
        top_k(torch.zeros(2, 3), 4)


def test_opcheck(device):
    torch.library.opcheck(top_k_op, (torch.randn(5, 6, device=device), 2, requested_backend()))


@pytest.mark.parametrize("x_dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("wide_weight", [False, True])
def test_logits_have_float32_precision_under_autocast(backend, device, x_dtype, wide_weight):
    x = torch.randn(33, 72, device=device, dtype=x_dtype, requires_grad=True)
    weight_dtype = torch.float32 if wide_weight else x_dtype
    weight = torch.randn(6, 72, device=device, dtype=weight_dtype, requires_grad=True)
    grad = torch.randn(33, 6, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        logits = router_logits(x, weight)
    assert logits.dtype == torch.float32
    assert_close(logits, x.double() @ weight.double().T, 2e-5)
    logits.backward(grad)
    assert_close(x.grad, grad.double() @ weight.double())
    assert_close(weight.grad.to(x_dtype), grad.double().T @ x.double())


@pytest.mark.parametrize("way", ["dual", "jvp"])
@pytest.mark.parametrize("moved", ["x", "weight", "bias"])
def test_a_tangent_is_never_dropped(backend, device, way, moved):
    router, x = TopKRouter(8, 5, 2, bias=True, device=device), torch.randn(3, 8, device=device)
    start = x if moved == "x" else getattr(router, moved).detach()

    def weights(value):
        replaced, tokens = ({}, value) if moved == "x" else ({moved: value}, x)
        return torch.func.functional_call(router, replaced, tokens).weights

    with pytest.raises((NotImplementedError, RuntimeError), match=r"forward.mode|functorch"):
        if way == "jvp":
            torch.func.jvp(weights, (start,), (torch.ones_like(start),))
        with forward_ad.dual_level():
            weights(forward_ad.make_dual(start, torch.ones_like(start)))


@pytest.mark.gpu
def test_logits_and_their_gradient_allow_float16_accumulation(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    x, weight = (
        torch.randn(33, 72, device=device).half(),
        torch.randn(6, 72, device=device, requires_grad=True),
    )
    for name in ("reference", "triton"):
        with use_backend(name):
            logits = router_logits(x, weight)
        assert_close(logits, x.double() @ weight.double().T, 2e-5)
        assert_close(torch.autograd.grad(logits.sum(), weight)[0], x.double().sum(0).expand(6, 72))


@pytest.mark.gpu
@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
def test_logits_make_no_float32_copy_of_the_tokens(device, weight_dtype):
    x = torch.randn(16384, 2048, device=device, dtype=torch.bfloat16)
    weight = torch.randn(16, 2048, device=device, dtype=weight_dtype, requires_grad=True)
    router_logits(x, weight).sum().backward()  # allocates the matmuls' workspaces
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    router_logits(x, weight).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < x.nbytes / 2

"""The router's two kernels: top-k and the float32 logits."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_kernels.backends import requested_backend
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
def test_logits_have_float32_precision_under_autocast(device, x_dtype, wide_weight):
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

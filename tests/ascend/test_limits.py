"""Calls at and past the vendor's limits, and the layouts and dtypes that it is strict about."""

from itertools import pairwise, product

import pytest
import torch

from moe_kernels import grouped_matmul_slice_k, grouped_matmul_slice_m, permute, unpermute
from moe_kernels.backends import get_backend
from tests.cases import check_step, make_case
from tests.oracle import assert_close

pytestmark = pytest.mark.usefixtures("ascend")


def check_matmuls(a, b, ends, out_dtype=None):
    """Slice-M with a bias, and slice-K of `a` with that result, equal float64 loops."""
    bias = torch.randn(len(b), b.shape[2], device=a.device).to(a.dtype)
    rows = grouped_matmul_slice_m(a, b, ends, bias=bias, out_dtype=out_dtype)
    assert rows.dtype == (out_dtype or a.dtype)
    rows_in = rows.to(a.dtype)
    products = grouped_matmul_slice_k(a.mT, rows_in, ends, out_dtype=out_dtype)
    a, b, bias, rows_in = (tensor.cpu().double() for tensor in (a, b, bias, rows_in))
    want_rows, want_products = torch.zeros_like(rows_in), torch.zeros_like(b)
    for g, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        want_rows[start:end] = a[start:end] @ b[g] + bias[g]
        want_products[g] = a[start:end].T @ rows_in[start:end]
    assert_close(rows, want_rows, name="slice-M")
    assert_close(products, want_products, name="slice-K")


@pytest.mark.parametrize(("groups", "calls"), [(1024, 1), (1025, 2), (2500, 4)])
def test_any_number_of_groups(device, matmul_calls, groups, calls):
    ends = torch.randint(3, (groups,), device=device).cumsum(0)
    a, b = torch.randn(int(ends[-1]) + 5, 3, device=device), torch.randn(groups, 3, 2, device=device)
    check_matmuls(a, b, ends)
    assert len(matmul_calls) == 2 * calls


@pytest.mark.parametrize("low_memory", [False, True])
def test_a_step_with_more_experts_than_the_limit(device, low_memory):
    check_step(make_case(device, tokens=2, hidden=4, ffn=4, experts=1030, bias=True, low_memory=low_memory))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("depth", "width", "calls"), [(65535, 2, 1), (65536, 2, 2), (2, 65535, 1), (2, 131073, 4)]
)
def test_any_width(device, matmul_calls, dtype, transposed, depth, width, calls):
    a, b = (torch.randn(shape, device=device).to(dtype) for shape in [(6, depth), (3, depth, width)])
    check_matmuls(a, b.mT.contiguous().mT if transposed else b, torch.tensor([2, 2, 5], device=device))
    assert len(matmul_calls) == 2 * calls


@pytest.mark.parametrize("transposed", [False, True])
def test_axes_of_no_or_one_element(device, transposed):
    """The vendor reads a transposition from the strides, which say nothing on such an axis."""
    for rows, groups, depth, width in product([0, 1, 3], [0, 1, 2], [0, 1, 3], [0, 1, 3]):
        a, b = torch.randn(rows, depth, device=device), torch.randn(groups, depth, width, device=device)
        if transposed:
            a, b = (
                torch.randn(depth, rows, device=device).mT,
                torch.randn(groups, width, depth, device=device).mT,
            )
        check_matmuls(a, b, torch.full((groups,), rows, device=device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_float32_result_was_never_rounded_to_16_bits(device, dtype):
    a, b = (torch.randn(shape, device=device).to(dtype) for shape in [(9, 40), (2, 40, 8)])
    check_matmuls(a, b, torch.tensor([4, 8], device=device), torch.float32)


def test_transposed_weights_are_not_copied(device, matmul_calls):
    case = make_case(device, torch.bfloat16)
    check_step(case)
    weights = [weight.data_ptr() for _, weight in matmul_calls if weight.dim() == 3]
    assert weights == [case[name].data_ptr() for name in ("gate_up", "down", "down", "gate_up")]


@pytest.mark.parametrize("top_k", [512, 513])
def test_any_number_of_experts_per_token(device, top_k):
    x, weights = torch.randn(2, 4, device=device), torch.rand(2, top_k, device=device)
    ids = torch.randint(-1, 3, (2, top_k), device=device)
    want = x.cpu().double() * (weights * (ids >= 0)).cpu().double().sum(1, keepdim=True)
    assert_close(unpermute(*permute(x, ids, 3), weights), want)


def test_a_running_sum_of_16_bit_rows_is_float32(device):
    rows = torch.tensor([[256], [1]], dtype=torch.bfloat16, device=device)
    inverse, total = torch.tensor([[0, 1]], dtype=torch.int32, device=device), rows.new_zeros(1, 1).float()
    assert get_backend("ascend", device).combine(rows, inverse, None, total).item() == 257


def test_totals_that_fall_or_overshoot_never_reach_the_operator(device):
    a, b = torch.ones(4, 1, device=device), torch.arange(4.0, device=device).view(4, 1, 1)
    ends = torch.tensor([-3, 2, 1, 9], device=device)
    assert grouped_matmul_slice_m(a, b, ends).flatten().tolist() == [1, 1, 3, 3]


@pytest.mark.parametrize("bits", [24, 25])
def test_keys_that_float32_cannot_tell_apart_are_sorted_as_integers(device, bits):
    keys = 2**bits - 1 - torch.arange(8, device=device)[None]
    values, indices = get_backend("ascend", device).sort(keys, False, bits)
    assert values.tolist() == keys.flip(1).tolist() and indices.tolist() == [[7, 6, 5, 4, 3, 2, 1, 0]]


@pytest.mark.parametrize("activation", ["gelu", "geglu"])
def test_gelu_is_exact_though_torch_approximates_it_on_an_npu(device, activation):
    check_step(make_case(device, activation=activation))

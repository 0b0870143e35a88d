"""A back end's matmuls at the protocol: destinations, result types, the low-rank term and narrow results."""

from itertools import pairwise

import pytest
import torch

from moe_kernels.backends import get_backend
from moe_kernels.backends.multiprocessors import spare_multiprocessors
from moe_kernels.backends.protocol import Destination, Product
from moe_kernels.experts.activations import resolve_activation
from tests.cases import poison_free_memory
from tests.conftest import HAS_GPU
from tests.oracle import activate, assert_close

BF16, HALF, SINGLE = torch.bfloat16, torch.float16, torch.float32
# On a GPU, each program takes several tiles, and no size is a multiple of the tile. One group is empty.
ENDS = [0, 700, 700, 701, 9000, 9333] if HAS_GPU else [0, 9, 9, 30]
ROWS, GROUPS = ENDS[-1] + 7, len(ENDS) - 1
K, N = (1096, 1088) if HAS_GPU else (16, 128)
SPANS = [slice(*pair) for pair in pairwise(ENDS)]


@pytest.fixture
def kernels(backend, device):
    poison_free_memory(device)
    return get_backend(backend, device, HALF)


@pytest.fixture
def groups(kernels, device):
    return kernels.groups(torch.tensor(ENDS[1:], dtype=torch.int32, device=device), ROWS, zero_rest=True)


def random(device, *shape, dtype=HALF, transposed=False):
    x = torch.randn(shape, device=device).to(dtype)
    return x.mT.contiguous().mT if transposed else x


def rows_and_tokens(device, width, gather, dtype=HALF):
    tokens = torch.randint(ROWS // 3, (ROWS,), dtype=torch.int32, device=device) if gather else None
    a = random(device, ROWS // 3 if gather else ROWS, width, dtype=dtype)
    return a, tokens, exact(a[tokens] if gather else a)


def exact(x):
    return (x if HAS_GPU else x.cpu()).double()


def check_slice_k(kernels, groups, out, *, dtype, gather, add=None, factor=1.0):
    (a, tokens, rows), before = rows_and_tokens(out.device, out.shape[1], gather, dtype), exact(out)
    b = random(out.device, ROWS, out.shape[2], dtype=dtype)
    kernels.slice_k(a, b, groups, Destination(out, add, factor), tokens)
    for group, span in enumerate(SPANS):
        kept = before[group] if add is not None and add[group] else 0
        # Float32's tolerance fails a result that has passed through 16 bits.
        tolerance = 3e-5 if out.dtype == SINGLE else None
        assert_close(out[group], kept + factor * rows[span].T @ exact(b[span]), tolerance, f"group {group}")


@pytest.mark.parametrize(
    ("dtype", "out_dtype", "transposed", "gather", "adding"),
    [
        (BF16, SINGLE, False, True, False),
        (BF16, SINGLE, True, True, True),
        (HALF, SINGLE, False, False, True),
        (BF16, BF16, True, True, True),
        (HALF, HALF, False, False, True),
    ],
    ids=str,
)
def test_slice_k_writes_or_adds_to_its_destination(
    kernels, groups, device, dtype, out_dtype, transposed, gather, adding
):
    out = random(device, GROUPS, K, N, dtype=out_dtype, transposed=transposed)
    add = torch.arange(GROUPS, device=device) != 2 if adding else None
    check_slice_k(kernels, groups, out, dtype=dtype, gather=gather, add=add, factor=0.3 if adding else 1.0)


@pytest.mark.parametrize(("shape", "gather"), [((N, 8), True), ((24, N), False)], ids=str)
def test_slice_k_with_a_narrow_result(kernels, groups, device, shape, gather):
    check_slice_k(kernels, groups, random(device, GROUPS, *shape), dtype=HALF, gather=gather)


def test_slice_k_without_rows_writes_zeros_and_adds_nothing(kernels, device):
    out, nothing = random(device, 2, 128, 128), random(device, 0, 128)
    before, add = out.clone(), torch.tensor([True, False], device=device)
    groups = kernels.groups(torch.zeros(2, dtype=torch.int32, device=device), 0)
    kernels.slice_k(nothing, nothing, groups, Destination(out, add))
    assert torch.equal(out[0], before[0]) and not out[1].any()


def make_product(device, *, rank=0, gather=False, transposed=False, low_transposed=False, bias=True, N=N):
    """A product whose terms are of one size, and its value."""
    a, tokens, rows = rows_and_tokens(device, K, gather)
    b = random(device, GROUPS, K, N, transposed=transposed) * K**-0.5
    biases, low_a = random(device, GROUPS, N) * bias, random(device, ROWS, rank)
    low_b = random(device, GROUPS, rank, N, transposed=low_transposed) * max(rank, 1) ** -0.5
    want = rows.new_zeros(ROWS, N)
    for g, span in enumerate(SPANS):
        want[span] = rows[span] @ exact(b[g]) + exact(low_a[span]) @ exact(low_b[g]) + exact(biases[g])
    return Product(a, b, tokens, biases if bias else None, *((low_a, low_b) if rank else ())), want


@pytest.mark.parametrize(
    "choices",
    [
        {"rank": 8, "transposed": True, "low_transposed": True},
        {"rank": 16, "gather": True},
        {"rank": 24, "transposed": True},
        {"rank": 72, "low_transposed": True},
        {"N": 8, "gather": True, "bias": False},
    ],
    ids=str,
)
def test_slice_m_adds_its_terms(kernels, groups, device, choices):
    product, want = make_product(device, **choices)
    assert_close(kernels.slice_m(product, groups), want)


@pytest.mark.parametrize(
    "width", [N, pytest.param(N + 4, marks=pytest.mark.filterwarnings("ignore:.*multiples of 8"))]
)
def test_slice_m_gives_float32_without_rounding_to_16_bits(kernels, groups, device, width):
    product, want = make_product(device, gather=True, transposed=True, N=width)
    assert_close(kernels.slice_m(product, groups, SINGLE), want, 1e-5)


@pytest.mark.parametrize(("transposed", "interleaved"), [(True, False), (False, False), (False, True)])
def test_up_has_the_low_rank_term_inside_its_activation(kernels, groups, device, transposed, interleaved):
    product, want = make_product(device, rank=16, gather=transposed, transposed=transposed)
    pre, act = kernels.up(product, groups, resolve_activation("swiglu", interleaved), True)
    assert_close(pre, want)
    assert_close(act, activate(want, "swiglu", interleaved))


def test_d_act_takes_the_low_rank_term_back(kernels, groups, device):
    product, d = make_product(device, rank=16, gather=True, bias=False)
    pre, weights = random(device, ROWS, 2 * N), random(device, ROWS, dtype=SINGLE)
    d_pre, weighted, d_weights = kernels.d_act(product, groups, resolve_activation("swiglu"), pre, weights)
    pre, weights = exact(pre).requires_grad_(), exact(weights).requires_grad_()
    want = weights[:, None] * activate(pre, "swiglu")
    want.backward(d)
    assert_close(weighted, want)
    assert_close(d_pre, pre.grad)
    assert_close(d_weights, weights.grad, 2e-3)


@pytest.mark.parametrize("spare", [16, 1000])
def test_spare_multiprocessors_change_no_bit(kernels, groups, device, spare):
    product, _ = make_product(device, rank=16, gather=True)
    with spare_multiprocessors(spare):
        fewer = kernels.slice_m(product, groups)
    assert torch.equal(fewer, kernels.slice_m(product, groups))


@pytest.mark.parametrize("count", [-1, 2.5, True])
def test_spare_multiprocessors_takes_a_count(count):
    with pytest.raises(ValueError, match="count must be an integer"), spare_multiprocessors(count):
        pass

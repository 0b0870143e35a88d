"""The FP8 kernels one by one: the casts bit for bit, and the matmuls on operands that are rounded already."""

import pytest
import torch

from moe_kernels.backends import get_backend
from moe_kernels.backends.protocol import Destination, Partners, ScaledProduct
from moe_kernels.backends.reference.fp8 import ReferenceFp8
from moe_kernels.experts.activations import resolve_activation
from moe_kernels.quant import e4m3
from tests.oracle import assert_close

pytestmark = pytest.mark.fp8


@pytest.fixture
def kernels(backend, device):
    return get_backend(backend, device, e4m3.DTYPE)


def assert_same_bits(got, want):
    assert torch.equal(got.scales.cpu(), want.scales) and torch.equal(got.data.cpu(), want.data)


def moved(x, device):
    return e4m3.Scaled(x.data.to(device), x.scales.to(device), x.width)


def wide_range(*shape):
    return torch.randn(shape) * 2 ** (torch.rand(shape) * -20) * 2 ** (torch.rand(*shape[:-1], 1) * 40 - 20)


@pytest.mark.parametrize("shape", [(70, 37), (3, 16400), (2, 48, 528), (2, 48, 1040)])
@pytest.mark.parametrize("by_columns", [False, True])
def test_casts_have_the_formats_bits(kernels, device, shape, by_columns):
    x = wide_range(*shape).bfloat16()
    x = x.mT.contiguous().mT if by_columns else x
    assert_same_bits(kernels.fp8.encode(x.to(device)), e4m3.encode(x))


def test_a_scale_times_its_partner_is_a_power_of_two(kernels, device):
    x, partner, tokens = (
        wide_range(50, 32),
        wide_range(9, 1).abs(),
        torch.randint(9, (50,), dtype=torch.int32),
    )
    got = kernels.fp8.encode(x.to(device), partner=partner.to(device), tokens=tokens.to(device))
    assert_same_bits(got, e4m3.encode(x, partner[tokens]))
    exponents = (got.scales.cpu().double() * partner[tokens]).log2()
    assert (exponents - exponents.round()).abs().max() < 1e-6
    assert_close(kernels.fp8.decode(got, torch.float32), x, 0.05)


@pytest.mark.parametrize("width", [768, 16400])
def test_the_activations_backward_is_cast_by_whole_rows(kernels, device, width):
    d, pre, weights = torch.randn(5, width).bfloat16(), torch.randn(5, 2 * width).bfloat16(), torch.rand(5)
    d[0, -1] = pre[1, -1] = 1000
    scales, swiglu = wide_range(5, 1).abs(), resolve_activation("swiglu")
    want = ReferenceFp8().d_act(d, pre, weights, swiglu, Partners(scales, scales, None))
    d, pre, weights, scales = (x.to(device) for x in (d, pre, weights, scales))
    got = kernels.fp8.d_act(d, pre, weights, swiglu, Partners(scales, scales, None))
    for cast, wanted in zip(got[:2], want[:2], strict=True):
        assert torch.equal(cast.scales.cpu(), wanted.scales)
        assert (cast.data.cpu() != wanted.data).float().mean() < 2e-3  # the sigmoid's last bits flip a few
    assert_close(got[2], want[2], 1e-4)


def test_a_product_has_its_scales_adapter_and_bias(kernels, device):
    tokens, ends = torch.randint(20, (150,), dtype=torch.int32), torch.tensor([7, 7, 150])
    a, b = (e4m3.encode(torch.randn(*rows, 144) * torch.rand(*rows, 1)) for rows in ((20,), (3, 40)))
    bias, low_a, low_b = (torch.randn(shape).half() for shape in ((3, 40), (150, 8), (3, 8, 40)))
    left, right = (e4m3.numbers(x.data, x.width).double() * x.scales for x in (a, b))
    group = torch.bucketize(torch.arange(150), ends, right=True)
    want = (right[group] @ left[tokens, :, None])[..., 0] + bias[group]
    want += (low_a[:, None].double() @ low_b[group].double())[:, 0]

    rest = (x.to(device) for x in (tokens, bias, low_a, low_b))
    product = ScaledProduct(moved(a, device), moved(b, device), *rest)
    got = kernels.fp8.slice_m(product, kernels.groups(ends.to(device), 150), torch.float16)
    assert_close(got, want, 1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_weight_gradient_is_added_to_what_is_there(kernels, device, dtype):
    tokens, ends = torch.randint(20, (200,), dtype=torch.int32), torch.tensor([3, 3, 3, 190])
    a = e4m3.encode(torch.randn(20, 264) * 2 ** torch.arange(20.0)[:, None])
    b = e4m3.encode(torch.randn(200, 520), a.scales[tokens])
    left, right = (e4m3.numbers(x.data, x.width).double() * x.scales for x in (a, b))
    parts = zip(left[tokens].tensor_split(ends)[:4], right.tensor_split(ends), strict=False)
    before, add = (torch.randn(4, 264, 520) * 1e5).to(dtype), torch.tensor([False, True, False, True])
    want = torch.stack([0.5 * x.T @ y for x, y in parts]) + before * add[:, None, None]

    a, b = moved(a, device), moved(b, device)
    to = Destination(before.to(device), add.to(device), 0.5)
    kernels.fp8.slice_k(a, b, kernels.groups(ends.to(device), 200), to, tokens.to(device))
    for got, wanted in zip(to.out, want, strict=True):
        assert_close(got, wanted, 8e-3 if dtype == torch.bfloat16 else 2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [2048, 32768 + 128])
@pytest.mark.parametrize(("outlier", "limit"), [(1, 2.5e-3), (31, 5e-3)])
def test_sums_of_one_sign_are_not_low(kernels, device, depth, outlier, limit):
    """The tensor cores' own sum would be 3% and 35% low. An outlier cuts more off the terms that follow."""
    sizes = torch.where(torch.arange(depth, device=device) % 256 == 0, outlier, 1)

    def draw():
        return torch.randn(256, depth, device=device).abs() * sizes

    def assert_unbiased(got, want):
        assert abs(got.double().sum() / want.sum() - 1) < limit
        assert_close(got, want, limit)

    def values(x):
        return kernels.fp8.decode(x, torch.float32).double()

    def groups(rows):
        return kernels.groups(torch.tensor([rows], device=device), rows)

    a, b = kernels.fp8.encode(draw()), kernels.fp8.encode(draw())
    product = ScaledProduct(a, e4m3.Scaled(b.data[None], b.scales[None], depth))
    assert_unbiased(kernels.fp8.slice_m(product, groups(256), torch.float32), values(a) @ values(b).T)

    a = kernels.fp8.encode(draw().T.contiguous())
    b = kernels.fp8.encode(draw().T.contiguous(), partner=a.scales)
    out = torch.empty(1, 256, 256, device=device)
    kernels.fp8.slice_k(a, b, groups(depth), Destination(out))
    assert_unbiased(out[0], values(a).T @ values(b))

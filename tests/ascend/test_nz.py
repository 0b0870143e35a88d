"""Operands in FRACTAL_NZ, and the helper that casts frozen experts."""

import pytest
import torch

from moe_kernels import grouped_matmul_slice_k, grouped_matmul_slice_m
from moe_kernels.backends.ascend import cast_frozen_experts_to_nz
from moe_kernels.modules import MoELayer
from tests.cases import check_step, make_case
from tests.oracle import assert_close

pytestmark = pytest.mark.usefixtures("ascend")

NZ = 29


@pytest.fixture(autouse=True)
def plain_formats_again(ascend):
    yield
    torch.npu.config.allow_internal_format = False


def to_nz(x):
    torch.npu.config.allow_internal_format = True
    return torch.ops.npu.npu_format_cast(x.detach(), NZ)


def is_nz(x):
    return torch.ops.npu.get_npu_format(x) == NZ


def frozen_layer(device, dtype=torch.bfloat16, ffn_size=16):
    layer = MoELayer(32, ffn_size, 4, 2, bias=True, shared_ffn_size=16, device=device, dtype=dtype)
    layer.experts.requires_grad_(False)
    return layer


def test_frozen_experts_are_cast_and_reach_the_matmul_as_they_are(device, matmul_calls):
    layer = frozen_layer(device)
    x = torch.randn(10, 32, device=device, dtype=torch.bfloat16, requires_grad=True)

    def step():
        out = layer(x)
        return out, *torch.autograd.grad(out.square().sum(), x)

    before, down = step(), layer.experts.down_proj
    for _ in range(2):
        assert cast_frozen_experts_to_nz(layer) == ["experts.gate_up_proj", "experts.down_proj"]
    assert layer.experts.down_proj is down
    matmul_calls.clear()
    for got, want in zip(step(), before, strict=True):
        assert_close(got, want)
    weights = [weight for _, weight in matmul_calls if weight.dtype == torch.bfloat16]
    assert len(weights) == 4 and all(map(is_nz, weights))
    assert {w.data_ptr() for w in weights} == {down.data_ptr(), layer.experts.gate_up_proj.data_ptr()}


def test_a_weight_inside_a_larger_buffer_is_cast(device):
    layer = frozen_layer(device)
    buffer = torch.randn(8, 32, 16, device=device).bfloat16()
    layer.experts.down_proj.data = buffer[4:]
    cast_frozen_experts_to_nz(layer)
    assert is_nz(layer.experts.down_proj) and torch.equal(layer.experts.down_proj.cpu(), buffer[4:].cpu())


def test_trained_experts_stay_plain(device):
    layers = torch.nn.ModuleList([frozen_layer(device).requires_grad_(), frozen_layer(device)])
    assert cast_frozen_experts_to_nz(layers) == ["1.experts.gate_up_proj", "1.experts.down_proj"]
    assert not any(map(is_nz, layers[0].parameters()))
    with pytest.raises(ValueError, match="no frozen expert weights"):
        cast_frozen_experts_to_nz(layers[0])


@pytest.mark.parametrize("options", [{"dtype": torch.float32}, {"ffn_size": 24}])
def test_a_weight_that_does_not_fit_is_named_and_nothing_is_cast(device, options):
    layers = torch.nn.ModuleList([frozen_layer(device), frozen_layer(device, **options)])
    with pytest.raises(ValueError, match=r"1\.experts\.\w+ must be bfloat16 or float16 .* multiples of 16"):
        cast_frozen_experts_to_nz(layers)
    assert not any(map(is_nz, layers.parameters()))


@pytest.mark.parametrize(
    ("shape", "dtype", "view"),
    [
        ((2, 32, 24), torch.bfloat16, lambda b: b),
        ((2, 32, 16), torch.float32, lambda b: b),
        ((4, 32, 16), torch.bfloat16, lambda b: b[2:]),
        ((2, 32, 32), torch.float16, lambda b: b[:, :, 16:]),
        ((2, 16, 32), torch.float16, lambda b: b.view(2, 32, 16)),
    ],
    ids=["odd width", "float32", "some groups", "some columns", "reshaped"],
)
def test_a_weight_that_the_vendor_would_refuse_or_misread_is_converted(
    device, matmul_calls, shape, dtype, view
):
    a, b = (torch.randn(size, device=device).to(dtype) for size in [(8, 32), shape])
    ends = torch.tensor([3, 7], device=device)
    assert_close(grouped_matmul_slice_m(a, view(to_nz(b)), ends), grouped_matmul_slice_m(a, view(b), ends))
    assert not is_nz(matmul_calls[0][1])


def test_the_operands_of_slice_k_are_converted(device):
    a, b = torch.randn(2, 16, 16, device=device).bfloat16()
    a, b, ends = a.clone(), b.clone(), torch.tensor([3, 16], device=device)
    assert_close(grouped_matmul_slice_k(to_nz(a).mT, to_nz(b), ends), grouped_matmul_slice_k(a.mT, b, ends))


def test_a_step_with_every_operand_in_nz(device):
    case = make_case(device, torch.bfloat16, bias=True)
    for name in ("x", "gate_up", "down", "gate_up_bias", "down_bias", "weights"):
        case[name] = to_nz(case[name]).requires_grad_()
    check_step(case)

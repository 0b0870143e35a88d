"""`pack`, `PackedWeight` and `pack_experts`, apart from the matmuls."""

import copy
import io
import operator
import pickle

import pytest
import torch
from safetensors.torch import load, save

from moe_kernels.modules import MoELayer
from moe_kernels.modules.packing import pack_experts
from moe_kernels.quant.formats import FORMATS
from moe_kernels.quant.minifloats import E2M1, E4M3, to_e2m1
from moe_kernels.quant.packed import PackedWeight, operand, pack

ERRORS = {"fp8": 0.03, "mxfp4": 0.125, "nvfp4": 0.1, "int4": 0.1, "nf4": 0.1}  # on normal numbers
BITS = {"fp8": 8, "mxfp4": 4.25, "nvfp4": 4.5, "int4": 4.5, "nf4": 4.5}
every_format = pytest.mark.parametrize("format", FORMATS)


def packed_layer(format, **options):
    layer = MoELayer(32, 24, 4, top_k=2, **options)
    pack_experts(layer, format)
    return layer


def values(layer):
    return layer.experts.gate_up_proj.dequantize(torch.float32)


@every_format
@pytest.mark.parametrize("shape", [(2, 256, 128), (3, 131, 37)])
def test_packing_loses_only_the_formats_rounding(format, shape):
    weight = torch.randn(shape) * torch.logspace(-12, 12, shape[0])[:, None, None]
    packed = pack(weight, format)
    assert (packed.format, packed.shape, packed.dtype) == (format, weight.shape, weight.dtype)
    errors = (packed.dequantize() - weight).double().norm(dim=(1, 2)) / weight.double().norm(dim=(1, 2))
    assert ERRORS[format] / 2 < errors.min() and errors.max() < ERRORS[format]


@every_format
def test_it_takes_the_formats_bits_and_zeros_stay_zeros(format):
    packed = pack(torch.zeros(2, 128, 1024), format)
    assert 8 * packed.nbytes / packed.numel() == pytest.approx(BITS[format], rel=0.015)
    assert not packed.dequantize().any()


def test_the_small_floats_are_the_standards():
    expected = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    torch.testing.assert_close(torch.tensor(E4M3), expected, rtol=0, atol=0, equal_nan=True)
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 9, -0.3])
    assert [E2M1[code] for code in to_e2m1(ties)] == [0, 1, 1, 2, 2, 4, 4, 6, -0.5]


@pytest.mark.parametrize(
    ("weight", "format", "message"),
    [
        (torch.ones(1, 2, 2), "int3", "format must be one of"),
        (torch.ones(2, 2), "nf4", r"\[E, out, in\]"),
        (torch.ones(1, 2, 2, dtype=torch.int8), "nf4", "floats"),
        (torch.full((1, 2, 2), torch.inf), "nf4", "NaN or infinity"),
        (pack(torch.ones(1, 2, 2), "fp8"), "nf4", "already packed as fp8"),
    ],
    ids=range(5),
)
def test_what_cannot_be_packed_is_refused(weight, format, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pack(weight, format)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_it_stays_packed_through_moves_casts_and_cuts(mode):
    packed = pack(torch.randn(4, 6, 40), "int4")
    dense = packed.dequantize()
    changes = [
        lambda w: w.mT,
        lambda w: w.transpose(1, 2)[1:3].contiguous(),
        lambda w: w[2],
        lambda w: w.detach().clone().half().float(),
        lambda w: w.to("cpu", torch.float64),
        lambda w: w.chunk(2)[1],
        lambda w: torch.cat([w[3:], w[:1]]),
        lambda w: torch.cat([w, w], 1),
    ]
    for index, change in enumerate(changes):
        with mode():
            changed = change(packed)
        assert isinstance(changed, PackedWeight), index
        assert torch.equal(changed.dequantize(), dense if index == 3 else change(dense)), index
    assert packed.to("meta").records.is_meta


def test_a_write_raises_and_other_arithmetic_decodes():
    packed = pack(torch.randn(2, 4, 32), "nf4")
    for write in (
        lambda w: operator.iadd(w, 1),
        lambda w: w.copy_(torch.ones(w.shape)),
        lambda w: w[0, 1].zero_(),
    ):
        with pytest.raises(RuntimeError, match="packed weight"):
            write(packed)
    with pytest.raises(RuntimeError, match="packed weight"):
        packed.data = torch.ones(packed.shape)
    assert torch.equal(packed * 2, packed.dequantize() * 2)
    with pytest.raises(ValueError, match="cannot be trained"):
        operand(packed.requires_grad_())


@every_format
def test_a_cast_of_the_model_leaves_the_scales_alone(format):
    layer = packed_layer(format)
    before = values(layer)
    assert layer.half().experts.down_proj.dtype == torch.float16
    assert torch.equal(values(layer.bfloat16()), before)
    assert not layer.experts.down_proj.requires_grad


@pytest.mark.parametrize("format", ["nvfp4", "nf4"])
def test_a_packed_model_saves_and_loads(format):
    layer = packed_layer(format)
    state = load(save(layer.state_dict()))
    copied, assigned = packed_layer(format), packed_layer(format, device="meta")
    emptied = packed_layer(format, device="meta").to_empty(device="cpu")
    copied.load_state_dict(state)
    emptied.load_state_dict(state)
    assigned.load_state_dict(state, assign=True)
    for other in (copied, emptied, assigned, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert isinstance(other.experts.gate_up_proj, torch.nn.Parameter)
        assert torch.equal(values(other), values(layer))
        assert save(other.state_dict()) == save(state)
    torch.save(layer.experts.gate_up_proj.mT, file := io.BytesIO())
    assert torch.equal(
        torch.load(io.BytesIO(file.getvalue()), weights_only=True).dequantize(), values(layer).mT
    )


def test_version_1_of_the_stored_form_opens():
    codes, scale, tag = "2143f7" + "00" * 13, "80" + "00" * 31, "01000000 06000000 6d7866703400 00 01"
    layer = MoELayer(6, 1, 1, top_k=1, activation="relu")
    pack_experts(layer, "mxfp4")
    records = torch.tensor([list(bytes.fromhex(codes + scale + tag))], dtype=torch.uint8)
    layer.load_state_dict({"experts.gate_up_proj": records}, strict=False)
    assert values(layer).tolist() == [[[1, 2, 3, 4, 12, -12]]]


def test_a_state_dict_of_another_kind_is_refused():
    layer = packed_layer("int4")
    newer = {key: tensor.clone() for key, tensor in layer.state_dict().items()}
    newer["experts.down_proj"][:, -1] = 2
    cases = {
        "holds nvfp4": packed_layer("nvfp4").state_dict(),
        "is dense": MoELayer(32, 24, 4, top_k=2).state_dict(),
        "has version 2": newer,
    }
    for message, state in cases.items():
        with pytest.raises(ValueError, match=message):
            layer.load_state_dict(state)


def test_a_refusal_leaves_the_model_as_it_was():
    layer = MoELayer(32, 24, 4, top_k=2)
    layer.experts.down_proj.data[1, 2, 3] = torch.nan
    with pytest.raises(ValueError, match=r"experts\.down_proj holds NaN"):
        pack_experts(layer, "nf4")
    assert not isinstance(layer.experts.gate_up_proj, PackedWeight)
    with pytest.raises(ValueError, match="Linear has no"):
        pack_experts(torch.nn.Linear(2, 2), "nf4")
    with pytest.raises(ValueError, match="round it again"):
        pack_experts(packed_layer("fp8"), "nf4")

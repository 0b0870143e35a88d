"""`precision="fp8"`: its error, its exact properties, and its mixes with the step's other options."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moe_kernels import ClampedSwiGLU, backends, expert_ffn, expert_ffn_sorted, pack, use_backend
from moe_kernels.modules import GroupedExpertFFN, MoELayer
from tests.cases import make_case, poison_free_memory, run_step, trained
from tests.oracle import activate, assert_close, expert_loop
from tests.test_step import by_sorted_rows, experts_of, full_case, merged_loop, routed

pytestmark = pytest.mark.fp8

LIMIT = 7e-2  # against exact arithmetic
SMALL_LIMIT = 0.11  # a few hundred numbers scatter round that
SAME = 2e-2  # against the reference back end: a last bit of difference can flip a later rounding
BF16 = torch.bfloat16
CLAMPED = ClampedSwiGLU(limit=7.0, alpha=1.702, up_offset=1.0)


def fp8(**case):
    return expert_ffn(**case, precision="fp8")


@pytest.fixture
def quickest(device):
    """For what needs thousands of rows, or is the same on every back end: not Triton's interpreter."""
    with use_backend(backends.default_backend(device, torch.float8_e4m3fn)[0]):
        yield


def check(case, tolerance, d_out=None, function=fp8, oracle=expert_loop):
    d_out = torch.randn_like(case["x"]) if d_out is None else d_out
    poison_free_memory(d_out.device)
    got = run_step(case, d_out, function)
    exact = case | {name: value.detach().double().requires_grad_() for name, value in trained(case).items()}
    for name, want in run_step(exact, d_out, oracle).items():
        assert got[name].dtype == case.get(name, d_out).dtype
        assert_close(got[name], want, tolerance, name)
    return got


def check_against_reference(case, function=fp8, oracle=expert_loop):
    d_out = torch.randn_like(case["x"])
    got = check(case, SMALL_LIMIT, d_out, function, oracle)
    with use_backend("reference"):
        for name, want in run_step(case, d_out, function).items():
            assert_close(got[name], want, SAME, name)


def assert_same_bits(got, want):
    assert [name for name in want if not torch.equal(got[name], want[name])] == []


def token_sizes(x, largest):
    return 2 ** torch.linspace(largest - 20, largest, len(x), device=x.device)[:, None]


def outliers_in_x(case, d_out):
    case["x"].data[:, :4] *= 1000
    case["x"].data /= 100  # pre-activations of ordinary size: a saturated gate turns any rounding into a flip


STRESSES = {
    "plain": lambda case, d_out: None,
    "outliers-in-x": outliers_in_x,
    "outliers-in-the-gradient": lambda case, d_out: d_out[:, :4].mul_(1000),
    "tokens-span-2^20": lambda case, d_out: case["x"].data.mul_(token_sizes(d_out, 0)),
    "gradients-span-2^20": lambda case, d_out: d_out.mul_(token_sizes(d_out, 10)),
    "gradients-1e-12": lambda case, d_out: d_out.mul_(1e-12),
    "gradients-1e6": lambda case, d_out: d_out.mul_(1e6),
    "constant-gradient": lambda case, d_out: d_out.fill_(1.06),
}


@pytest.mark.parametrize("stress", STRESSES)
def test_error_is_within_the_limit(quickest, device, stress):
    # Of tokens that span 2^20 the largest fiftieth decides a norm, and the error of few numbers scatters.
    tokens = 32768 if stress == "tokens-span-2^20" else 4096
    case = make_case(device, BF16, tokens=tokens, hidden=256, ffn=128, experts=4)
    d_out = torch.randn_like(case["x"])
    STRESSES[stress](case, d_out)
    check(case, LIMIT, d_out)


def test_small_tokens_are_as_right_as_large_ones(quickest, device):
    case = make_case(device, BF16, tokens=1024, hidden=128, ffn=64)
    case["x"].data *= token_sizes(case["x"], 0)
    assert_close(fp8(**case)[:200], expert_loop(**case)[:200], LIMIT)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (BF16, {"tokens": 150, "hidden": 144, "ffn": 64, "experts": 2}),
        (torch.float16, {"activation": CLAMPED, "interleaved": True, "bias": True}),
        (torch.float32, {"activation": "relu2", "hidden": 37, "ffn": 21, "top_k": 3}),
        (BF16, {"activation": "geglu", "hidden": 40, "ffn": 12, "tokens": 40}),
    ],
    ids=["swiglu", "gpt-oss", "odd", "narrow"],
)
def test_back_ends_agree(backend, device, dtype, options):
    case = make_case(device, dtype, **options)
    if "interleaved" in options:
        case |= {
            name: case[name].detach().mT.contiguous().mT.requires_grad_() for name in ("gate_up", "down")
        }
    check_against_reference(case)


def unfused(pre):
    return activate(pre, "swiglu")


def as_if_sent(**options):
    def run(x, expert_ids, weights, **case):
        experts = experts_of(case, **options)
        return experts.routed(x * 0 + (x - x.detach()), expert_ids, weights, cast=experts.cast_tokens(x))

    return run


@pytest.mark.parametrize("caller", [routed, by_sorted_rows])
def test_adapters_biases_and_idle_experts(backend, device, caller):
    # A GPU's short sums flip some roundings, and among few rows one flip can exceed `SAME`.
    case = full_case(device, tokens=1000 if device.type == "cuda" else 40)
    check_against_reference(case, caller(precision="fp8"), merged_loop)


@pytest.mark.parametrize(
    "options", [{"low_memory": True}, {"activation": unfused}], ids=["slices", "unfused"]
)
@pytest.mark.parametrize("caller", [routed, by_sorted_rows])
def test_slices_and_unfused_gates(quickest, device, caller, options):
    check_against_reference(full_case(device, tokens=100), caller(precision="fp8", **options), merged_loop)


@pytest.mark.parametrize(
    "options", [{}, {"low_memory": True}, {"activation": unfused}, {"post_norm": lambda rows, _: rows.tanh()}]
)
def test_tokens_may_come_cast_already(quickest, device, options):
    case = full_case(device)
    d_out = torch.randn_like(case["x"])
    want = run_step(case, d_out, routed(precision="fp8", **options))
    got = run_step(case, d_out, as_if_sent(precision="fp8", **options))
    assert_same_bits(got, want)


def test_a_token_has_the_same_bits_in_any_batch(backend, device):
    if backend == "reference" and device.type != "cpu":
        pytest.skip("cuBLAS picks its kernel by the number of rows")
    case = make_case(device, BF16, tokens=300 if device.type == "cuda" else 24, hidden=160)
    case["x"].data[:16] *= 1000
    few = case | {name: case[name][16:21] for name in ("x", "expert_ids", "weights")}
    with torch.no_grad():
        assert torch.equal(fp8(**case)[16:21], fp8(**few))


def test_zeros_give_zeros(backend, device):
    case = make_case(device, BF16, experts=4)
    case["expert_ids"][case["expert_ids"] == 3] = -1
    case["x"].data[:3], case["gate_up"].data[0], case["down"].data[1] = 0, 0, 0
    d_out = torch.randn_like(case["x"])
    d_out[2:6] = 0
    got = check(case, 0.15, d_out)
    assert not any(part.any() for part in (got["out"][:3], got["x"][2:6], got["gate_up"][3], got["down"][3]))


@pytest.mark.parametrize("size", ["tokens", "hidden", "ffn", "top_k"])
def test_a_size_of_zero(backend, device, size):
    check(make_case(device, BF16, **{size: 0}), SMALL_LIMIT)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_loss_scaler_sees_what_is_not_finite(backend, device, value):
    case = make_case(device, torch.float16, tokens=6, experts=2)
    d_out = torch.randn_like(case["x"])
    d_out[3, 5] = value
    got = run_step(case, d_out, fp8)
    assert [name for name, result in got.items() if result.isfinite().all()] == ["out"]
    case["x"].data[4, 7] = value
    assert fp8(**case).isfinite().all(1).tolist() == [True] * 4 + [False, True]


def test_rows_past_the_last_group_are_zeros(backend, device):
    case = make_case(device, BF16, bias=True)
    case["x"].data[12:] = torch.nan
    ends = torch.tensor([5, 5, 12], device=device)

    def run(x, gate_up, down, expert_ids, weights, **biases):
        return expert_ffn_sorted(x, gate_up, down, ends, weights[:, 0], **biases, precision="fp8")

    got = run_step(case, torch.ones_like(case["x"]), run)
    assert all(result.isfinite().all() for result in got.values())
    assert not any(got[name][12:].any() for name in ("out", "x", "weights"))


def test_float32_weights_are_cast_straight_to_8_bits(quickest, device):
    case = make_case(device, tokens=64)
    through_bf16 = case | {name: case[name].bfloat16().float() for name in ("gate_up", "down")}
    with torch.autocast(device.type, BF16):
        out = fp8(**case)
        assert not torch.equal(out, fp8(**through_bf16))
    assert_close(out, expert_loop(**case), SMALL_LIMIT)
    assert torch.autograd.grad(out.sum(), case["down"])[0].dtype == torch.float32


def test_packed_weights(quickest, device):
    case = make_case(device, BF16, hidden=64)
    packed = {name: pack(case[name].detach(), "mxfp4") for name in ("gate_up", "down")}
    plain = {name: weight.dequantize(BF16) for name, weight in packed.items()}
    d_out = torch.randn_like(case["x"])
    got, want = run_step(case | packed, d_out, fp8), run_step(case | plain, d_out, fp8)
    assert_same_bits(got, want)


def test_backward_keeps_no_more_than_in_16_bits(quickest, device):
    def kept(function):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), lambda _: None):
            function(**make_case(device, BF16))
        return sizes

    assert kept(fp8) == kept(expert_ffn)


@pytest.mark.parametrize("caller", [routed, as_if_sent])
def test_compiled_and_checkpointed_steps_have_the_same_bits(quickest, device, caller):
    case, function = full_case(device, hidden=24), caller(precision="fp8")
    d_out = torch.randn_like(case["x"])
    want = run_step(case, d_out, function)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for wrapped in (compiled, lambda **case: checkpoint(function, use_reentrant=False, **case)):
        got = run_step(case, d_out, wrapped)
        assert_same_bits(got, want)


def test_a_layer_has_the_option(quickest, device):
    layer = MoELayer(64, 32, 4, 2, precision="fp8", device=device)
    plain, x = copy.deepcopy(layer), torch.randn(50, 64, device=device)
    plain.experts.precision = None
    assert 0.02 < (layer(x) - plain(x)).norm() / plain(x).norm() < SMALL_LIMIT
    assert "precision='fp8'" in repr(layer)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="precision must be None or 'fp8', got 'FP8'"):
        expert_ffn(**make_case("cpu"), precision="FP8")
    with pytest.raises(ValueError, match="precision must be"):
        GroupedExpertFFN(8, 8, 2, precision=8)
    with pytest.raises(TypeError, match="x must not have dtype float64"):
        fp8(**make_case("cpu", torch.float64))


def test_a_device_without_the_kernels_warns_once():
    backends.warn_once.cache_clear()
    with pytest.warns(UserWarning, match="slower reference back end on cpu") as caught:
        check(make_case("cpu"), SMALL_LIMIT)
    assert len(caught) == 1

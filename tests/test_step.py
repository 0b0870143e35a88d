"""The one step in every mix: routed or sorted, fused or not, with adapters, in slices, and into a buffer."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from moe_kernels import expert_ffn, expert_ffn_sorted, permute, unpermute
from moe_kernels.experts import Experts, GradientSink, LowRank, Projection
from moe_kernels.experts.activations import resolve_activation
from tests.cases import make_case, poison_free_memory, run_step
from tests.oracle import TOLERANCE, activate, assert_close, expert_loop

HALF = torch.float16
SWIGLU = resolve_activation("swiglu")


def full_case(device, dtype=HALF, rank=3, **sizes):
    """With biases and adapters. Expert 1 is idle, and the slots without an expert have NaN for a weight."""
    case = make_case(device, dtype, bias=True, **sizes)
    case["expert_ids"][case["expert_ids"] == 1] = -1
    case["weights"].data[case["expert_ids"] < 0] = torch.nan
    for name in ("gate_up", "down"):
        experts, rows, columns = case[name].shape
        for part, shape in {"a": (experts, rank, columns), "b": (experts, rows, rank)}.items():
            factor = torch.randn(shape, device=device) * shape[2] ** -0.5
            case[f"{name}_{part}"] = factor.to(dtype).requires_grad_()
    return case


def merged_loop(x, expert_ids, weights, **case):
    gate_up, down = (
        case[name].double() + case[f"{name}_b"].double() @ case[f"{name}_a"].double()
        for name in ("gate_up", "down")
    )
    biases = {name: case[name] for name in ("gate_up_bias", "down_bias")}
    return expert_loop(x, gate_up, down, expert_ids, weights, **biases)


def experts_of(case, activation=SWIGLU, sinks=(None, None), **options):
    up, down = (
        Projection(case[name], case[f"{name}_bias"], LowRank(case[f"{name}_a"], case[f"{name}_b"]), sink)
        for name, sink in zip(("gate_up", "down"), sinks, strict=True)
    )
    return Experts(up, down, activation, **options)


def routed(**options):
    return lambda x, expert_ids, weights, **case: experts_of(case, **options).routed(x, expert_ids, weights)


def by_sorted_rows(**options):
    def run(x, expert_ids, weights, **case):
        rows, plan = permute(x, expert_ids, len(case["down"]))
        row_weights = weights.flatten().index_select(0, plan.order)
        return unpermute(experts_of(case, **options).sorted(rows, plan.group_ends, row_weights), plan)

    return run


def check(case, function, tolerance=None):
    d_out = torch.randn_like(case["x"])
    poison_free_memory(d_out.device)
    got, want = run_step(case, d_out, function), run_step(case, d_out, merged_loop)
    for name, value in got.items():
        assert_close(value, want[name], tolerance or 2 * TOLERANCE[d_out.dtype], name)


def own_gate(pre):
    return activate(pre, "swiglu")


MIXES = {"fused": {}, "unfused": {"activation": own_gate}, "low memory": {"low_memory": True}}


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("dispatch", [routed, by_sorted_rows])
def test_every_mix_equals_the_loop(backend, device, dispatch, mix):
    check(full_case(device, tokens=9), dispatch(**MIXES[mix]))


@pytest.mark.gpu
@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize(("dispatch", "rank"), [(routed, 1), (by_sorted_rows, 72)])
def test_every_mix_over_many_tiles(backend, device, dispatch, rank, mix):
    check(full_case(device, rank=rank, tokens=1001, hidden=320, ffn=288), dispatch(**MIXES[mix]))


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("dispatch", [routed, by_sorted_rows])
def test_every_mix_without_tokens(device, dispatch, mix):
    check(full_case(device, tokens=0), dispatch(**MIXES[mix]))


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("dispatch", [routed, by_sorted_rows])
def test_the_ops_agree_with_their_fake_twins(dispatch, mix):
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.name().startswith("moe_kernels::expert_ffn"):
                calls.append((op, args))
            return op(*args, **kwargs or {})

    with Record():
        check(full_case("cpu", torch.float32, tokens=5), dispatch(**MIXES[mix]))
    assert len({op for op, _ in calls}) == 2
    with torch.no_grad():
        for op, args in calls:
            torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("mix", ["fused", "unfused"])
def test_one_compiled_graph_serves_every_token_count(mix):
    torch.compiler.reset()
    sinks = [GradientSink(factor=1.0)] * 2
    compiled = torch.compile(
        routed(**MIXES[mix], sinks=sinks), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    check(full_case("cpu", torch.float32, tokens=7), compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(full_case("cpu", torch.float32, tokens=11), compiled)


@pytest.mark.parametrize(
    ("dtype", "add", "low_memory"),
    [(torch.float32, True, False), (torch.float32, False, True), (HALF, True, False), (HALF, False, False)],
)
def test_a_weight_gradient_goes_to_its_buffer(backend, device, dtype, add, low_memory):
    case = full_case(device, tokens=9)
    d_out, names = torch.randn_like(case["x"]), ("gate_up", "down")
    before = [torch.randn(case[name].shape, device=device).to(dtype) for name in names]
    sinks = [
        GradientSink(held.clone() if add else torch.full_like(held, torch.nan), add, 0.5) for held in before
    ]
    routed(sinks=sinks, low_memory=low_memory)(**case).backward(d_out)
    want = run_step(case, d_out, merged_loop)
    for name, sink, held in zip(names, sinks, before, strict=True):
        assert case[name].grad is None
        assert_close(sink.buffer, 0.5 * want[name].float() + add * held, 2 * TOLERANCE[HALF], name)
        for part in ("bias", "a", "b"):
            assert_close(case[f"{name}_{part}"].grad, 0.5 * want[f"{name}_{part}"], 2 * TOLERANCE[HALF], part)


@pytest.mark.parametrize("low_memory", [False, True])
def test_deferred_gradients_wait_for_their_caller(device, low_memory):
    case, jobs = full_case(device), []
    d_out = torch.randn_like(case["x"])
    routed(sinks=[GradientSink(defer=jobs.append)] * 2, low_memory=low_memory)(**case).backward(d_out)
    assert case["x"].grad.any() and case["down"].grad is None and len(jobs) == 2
    want = run_step(case, d_out, merged_loop)
    for name, job in zip(("down", "gate_up"), jobs, strict=True):
        buffer = torch.full_like(case[name], torch.nan, dtype=torch.float32)
        job(buffer, False)
        job(buffer, True)
        assert_close(buffer, 2 * want[name], 2 * TOLERANCE[HALF], name)


@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize(("ends", "max_rows"), [([9, 4, 14], None), ([9, 9, 99], 14)])
def test_sorted_rows_past_the_last_group_give_zeros(backend, device, ends, max_rows, low_memory):
    case = make_case(device, HALF, top_k=1, bias=True)
    case["expert_ids"] = torch.tensor([0] * 9 + [2] * 5 + [-1] * 6, device=device)[:, None]
    case["x"].data[14:] = case["weights"].data[14:] = torch.nan

    def on_rows(x, gate_up, down, expert_ids, weights, **biases):
        options = {"low_memory": low_memory, "max_rows": max_rows, **biases}
        return expert_ffn_sorted(
            x, gate_up, down, torch.tensor(ends, device=device), weights[:, 0], **options
        )

    d_out = torch.randn_like(case["x"])
    poison_free_memory(device)
    got, want = run_step(case, d_out, on_rows), run_step(case, d_out, expert_loop)
    for name, value in got.items():
        assert_close(value, want[name], TOLERANCE[HALF], name)
    assert not any(got[name][14:].any() for name in ("out", "x", "weights"))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("rows", torch.zeros(2, 10, 32), ValueError),
        ("group_ends", torch.tensor([5, 20]), ValueError),
        ("group_ends", torch.ones(3), TypeError),
        ("weights", torch.ones(20, 1), ValueError),
        ("max_rows", 2.5, TypeError),
    ],
)
def test_errors_of_sorted_rows_name_the_argument(name, value, error):
    case = make_case("cpu")
    good = {"rows": case["x"], "gate_up": case["gate_up"], "down": case["down"]}
    with pytest.raises(error, match=f"^{name} "):
        expert_ffn_sorted(**good | {"group_ends": torch.tensor([5, 9, 20]), name: value})


@pytest.mark.parametrize("low_memory", [False, True])
def test_the_result_is_no_view(low_memory):
    case = make_case("cpu", low_memory=low_memory)
    batched = {name: case[name].view(2, 10, -1) for name in ("x", "expert_ids", "weights")}
    out = expert_ffn(**case | batched)
    assert not out._is_view()
    out += batched["x"]
    (got,), (want,) = (torch.autograd.grad(y.sum(), case["x"]) for y in (out, expert_ffn(**case)))
    assert_close(got, want + 1)

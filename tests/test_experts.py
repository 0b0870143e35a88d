"""`expert_ffn` against the float64 loop, on every back end."""

import pytest
import torch

from moe_kernels import ClampedSwiGLU, expert_ffn, use_backend
from tests.cases import check_step, make_case, poison_free_memory, run_step, trained
from tests.oracle import GATED, PLAIN, assert_close, expert_loop

GPT_OSS = ClampedSwiGLU(limit=7.0, alpha=1.702, up_offset=1.0)
HALF = torch.float16  # the type with the tightest tolerance of those that every kernel takes


def transposed(weight):
    return weight.detach().mT.contiguous().mT.requires_grad_()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("bias", [False, True])
def test_result_and_gradients_equal_the_loop(backend, device, dtype, bias):
    check_step(make_case(device, dtype, tokens=150, hidden=80, ffn=96, experts=2, bias=bias))


@pytest.mark.parametrize("activation", [*GATED, *PLAIN])
def test_every_activation(backend, device, activation):
    check_step(make_case(device, HALF, activation=activation, bias=True))


@pytest.mark.parametrize("interleaved", [False, True])
def test_clamped_swiglu_holds_values_and_stops_gradients(backend, device, interleaved):
    # Pre-activations are multiples of 1/8, exact in every type, so none can round across the limit.
    activation = ClampedSwiGLU(limit=0.7, alpha=1.702, up_offset=1.0)
    case = make_case(device, HALF, activation=activation, interleaved=interleaved)
    case["x"].data.round_()
    case["gate_up"].data.mul_(8).round_().div_(8)
    check_step(case)


def test_gpt_oss_layout_gets_gradients_in_its_own_layout(backend, device):
    case = make_case(device, HALF, hidden=48, ffn=144, bias=True, activation=GPT_OSS, interleaved=True)
    case |= {name: transposed(case[name]) for name in ("gate_up", "down")}
    got = check_step(case)
    assert got["gate_up"].mT.is_contiguous() and got["down"].mT.is_contiguous()


@pytest.mark.parametrize("hidden", [32, 64])
def test_layout_is_not_guessed_from_equal_sizes(backend, device, hidden):
    case = make_case(device, HALF, hidden=hidden, ffn=32)
    check_step(case | {name: transposed(case[name]) for name in ("gate_up", "down")})


@pytest.mark.parametrize(("hidden", "ffn"), [(1, 1), (37, 5), (200, 72), (264, 288), (0, 32), (32, 0)])
def test_widths_that_fit_no_tile(backend, device, hidden, ffn):
    check_step(make_case(device, HALF, hidden=hidden, ffn=ffn, experts=2, bias=True), tolerance=2e-3)


@pytest.mark.parametrize("low_memory", [False, True])
def test_no_tokens_give_zero_gradients(backend, device, low_memory):
    got = check_step(make_case(device, HALF, tokens=0, bias=True, low_memory=low_memory))
    assert got["out"].shape == (0, 32) and not got["gate_up"].any()


def test_one_expert(backend, device):
    check_step(make_case(device, HALF, experts=1, top_k=1, bias=True))


def test_no_slots_give_zeros(backend, device):
    assert not check_step(make_case(device, HALF, top_k=0))["out"].any()


def test_idle_experts_get_exact_zeros(backend, device):
    case = make_case(device, HALF, experts=8, bias=True)
    case["expert_ids"] = 3 * torch.randint(2, (20, 2), device=device)
    got = check_step(case)
    for name in ("gate_up", "down", "gate_up_bias", "down_bias"):
        assert got[name].flatten(1).any(1).tolist() == [expert in (0, 3) for expert in range(8)]


@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64])
def test_slots_without_an_expert_add_nothing(backend, device, id_dtype):
    case = make_case(device, HALF, bias=True)
    ids = case["expert_ids"] = case["expert_ids"].to(id_dtype)
    ids[::2, 0], ids[1::3, 1], ids[4] = 3, -1, torch.iinfo(id_dtype).min
    unrouted = (ids < 0) | (ids >= 3)
    case["weights"].data[unrouted] = torch.nan
    case["x"].data[4] = torch.nan
    got = check_step(case)
    assert not got["weights"][unrouted].any() and not got["out"][4].any()


def test_no_slot_has_an_expert(backend, device):
    case = make_case(device, HALF)
    case["expert_ids"].fill_(-1)
    assert not any(value.any() for value in check_step(case).values())


def test_a_nan_token_stays_with_its_token_and_experts(backend, device):
    case = make_case(device, HALF, top_k=1)
    case["expert_ids"][:, 0] = torch.arange(20) % 3
    case["x"].data[1, 3] = torch.nan
    got = run_step(case, torch.ones_like(case["x"]))
    assert got["out"].isnan().any(1).tolist() == [token == 1 for token in range(20)]
    assert got["gate_up"].isnan().flatten(1).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("offset", [8, 3])
def test_views_that_start_inside_their_storage(backend, device, offset):
    def inside(tensor):
        wide = tensor.new_zeros(*tensor.shape[:-1], tensor.shape[-1] + 2 * offset)
        return wide[..., offset:-offset].copy_(tensor.detach()).requires_grad_(tensor.requires_grad)

    check_step({name: inside(value) for name, value in make_case(device, HALF, bias=True).items()})


def test_transposed_and_expanded_views(backend, device):
    case = make_case(device, HALF)
    case["x"] = transposed(case["x"])
    case["down"] = case["down"].detach()[:1].expand(3, -1, -1).requires_grad_()
    case["expert_ids"] = case["expert_ids"][:1].expand(20, -1)
    check_step(case, d_out=torch.ones((), dtype=HALF, device=device).expand(20, 32))


@pytest.mark.parametrize("leading", [(), (2, 5)])
def test_leading_axes(backend, device, leading):
    case = make_case(device, HALF, tokens=torch.Size(leading).numel())
    for name in ("x", "expert_ids", "weights"):
        case[name] = case[name].detach().view(*leading, -1).requires_grad_(name != "expert_ids")
    check_step(case)


def test_routing_weights_keep_their_dtype(backend, device):
    case = make_case(device, torch.bfloat16)
    check_step(case | {"weights": case["weights"].detach().bfloat16().requires_grad_()})


@pytest.mark.parametrize("name", ["x", "gate_up", "down", "weights", "gate_up_bias", "down_bias"])
def test_one_input_alone_needs_a_gradient(backend, device, name):
    case = make_case(device, HALF, experts=2, bias=True)
    check_step(case | {other: value.detach() for other, value in trained(case).items() if other != name})


def test_without_gradients_the_result_is_the_same(backend, device):
    case = make_case(device, HALF)
    with torch.no_grad():
        out = expert_ffn(**case)
    assert torch.equal(out, expert_ffn(**case))


def test_a_gradient_without_memory_of_its_own(backend, device):
    case = make_case(device, HALF)
    (d_x,) = torch.autograd.grad(expert_ffn(**case).sgn().sum(), case["x"])  # sgn's gradient is a lazy zero
    assert not d_x.any()


def test_a_graph_exported_without_gradients_still_gives_them():
    case = make_case("cpu")
    frozen = {name: value.detach() for name, value in case.items()}

    class Experts(torch.nn.Module):
        def forward(self, x):
            return expert_ffn(**frozen | {"x": x})

    exported = torch.export.export(Experts(), (frozen["x"],)).module()
    (d_x,) = torch.autograd.grad(exported(case["x"]).sum(), case["x"])
    assert_close(d_x, run_step(case, torch.ones_like(d_x), expert_loop)["x"])


def test_runs_repeat_bit_for_bit(backend, device):
    case = make_case(device, torch.bfloat16, top_k=8)
    d_out = torch.randn_like(case["x"])
    first = run_step(case, d_out)
    poison_free_memory(device)
    assert all(torch.equal(first[name], value) for name, value in run_step(case, d_out).items())


def test_a_retained_graph_gives_the_same_gradients_again(backend, device):
    case = make_case(device, HALF)
    loss, leaves = expert_ffn(**case).float().square().sum(), list(trained(case).values())
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(loss, leaves)))


@pytest.mark.parametrize("ids", ["spread", "one expert", "few routed"])
def test_low_memory_equals_the_loop(backend, device, ids):
    case = make_case(device, HALF, tokens=27, top_k=1, experts=2, bias=ids == "spread", low_memory=True)
    if ids != "spread":
        case["expert_ids"].fill_(1)
    if ids == "few routed":
        case["expert_ids"][2:] = -1
    check_step(case)


@pytest.mark.parametrize("max_rows", [0, 25, 1000])
def test_slots_past_max_rows_have_no_expert(backend, device, max_rows):
    case = make_case(device, HALF)
    d_out, ids = torch.randn_like(case["x"]), case["expert_ids"].cpu()
    ids = ids.flatten().index_fill(0, ids.flatten().argsort(stable=True)[max_rows:], -1).view(20, 2)
    want = check_step(case | {"expert_ids": ids.to(device)}, d_out=d_out)
    for name, value in run_step(case | {"max_rows": max_rows}, d_out).items():
        assert_close(value, want[name], name=name)


def test_autocast_gives_bfloat16_matmuls_and_float32_gradients(backend, device):
    case = make_case(device, bias=True)
    d_out = torch.randn_like(case["x"])
    with torch.autocast(device.type, torch.bfloat16):
        got = run_step(case, d_out)
    assert got["out"].dtype == torch.bfloat16 and got["gate_up"].dtype == torch.float32
    for name, value in run_step(case, d_out, expert_loop).items():
        assert_close(got[name], value, 1.2e-2, name)


def test_only_the_pre_activations_and_the_plan_are_kept(backend, device):
    case, kept = make_case(device, HALF), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda t: t):
        expert_ffn(**case)
    made = [t for t in kept if t.is_floating_point() and not any(t is given for given in case.values())]
    assert [t.shape for t in made] == [(40, 64)]


@pytest.mark.parametrize("activation", ["swiglu", "geglu", "relu2", ClampedSwiGLU(limit=0.5, alpha=1.7)])
def test_gradcheck(activation):
    case = make_case("cpu", torch.float64, tokens=4, hidden=3, ffn=2, bias=True, activation=activation)
    leaves = trained(case)
    with use_backend("reference"):
        assert torch.autograd.gradcheck(
            lambda *values: expert_ffn(**case | dict(zip(leaves, values, strict=True))),
            tuple(leaves.values()),
        )


@pytest.mark.parametrize("low_memory", [False, True])
def test_a_second_derivative_is_refused_and_never_wrong(low_memory):
    case = make_case("cpu")
    loss = expert_ffn(**case, low_memory=low_memory).square().sum()
    with pytest.raises(RuntimeError, match="expert_ffn"):
        torch.autograd.grad(loss, case["x"], create_graph=True)[0].sum().backward()


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("x", lambda x: x.int(), TypeError),
        ("x", lambda x: x.tolist(), TypeError),
        ("gate_up", lambda x: x[:, 1:], ValueError),
        ("gate_up", lambda x: x.mT, ValueError),
        ("gate_up", lambda x: x.half(), TypeError),
        ("down", lambda x: x[1:], ValueError),
        ("down", lambda x: x.to("meta"), ValueError),
        ("expert_ids", lambda x: x[1:], ValueError),
        ("expert_ids", lambda x: x.float(), TypeError),
        ("weights", lambda x: x[:, 1:], ValueError),
        ("weights", lambda x: x.long(), TypeError),
        ("gate_up_bias", lambda x: x[:, 1:], ValueError),
        ("down_bias", lambda x: x[0], ValueError),
        ("down_bias", lambda x: x.double(), TypeError),
        ("activation", lambda _: "swish", ValueError),
        ("activation", lambda _: torch.relu, TypeError),
        ("max_rows", lambda _: -1, ValueError),
        ("max_rows", lambda _: 2.5, TypeError),
        ("max_rows", lambda _: True, TypeError),
    ],
)
def test_errors_name_the_argument(name, change, error):
    case = make_case("cpu", bias=True)
    with pytest.raises(error, match=f"^{name} "):
        expert_ffn(**case | {name: change(case.get(name))})

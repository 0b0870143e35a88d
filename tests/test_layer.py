"""MoELayer, GroupedExpertFFN and TokenPermuter."""

import pytest
import torch
from torch import nn

from moe_kernels import ClampedSwiGLU
from moe_kernels.modules import (
    GroupedExpertFFN,
    MoELayer,
    TokenPermuter,
    TopKRouter,
    aux_loss,
    routing_statistics,
)
from tests.oracle import TOLERANCE, assert_close, expert_loop
from tests.routers import EVERY_LOSS, SETTINGS, CosineRouter, E, H, I, K, make_layer, take_gradients


def loop(experts, x, ids, weights):
    gate_up, down, gate_up_bias, down_bias = experts.tensors()
    options = {"activation": experts.activation, "gate_up_bias": gate_up_bias, "down_bias": down_bias}
    return expert_loop(x, gate_up, down, ids, weights, **options)


def assert_same_function(got, want, inputs, tolerance=None):
    assert_close(got, want, tolerance)
    grad = torch.randn_like(got)
    gradients = [torch.autograd.grad(out, inputs, grad.to(out.dtype)) for out in (got, want)]
    for pair in zip(*gradients, strict=True):
        assert_close(*pair, tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_layer_equals_a_float64_loop(backend, device, dtype):
    layer = MoELayer(H, I, 3, K, device=device, dtype=dtype)
    x = torch.randn(2, 9, H, device=device, dtype=dtype, requires_grad=True)
    logits, ids = (x.double() @ layer.router.weight.double().T).topk(K)
    want = loop(layer.experts, x, ids, logits.softmax(-1))
    assert_same_function(layer(x), want, [x, *layer.parameters()], 2 * TOLERANCE[dtype])


def test_low_memory_keeps_less_for_the_same_result(device):
    layer, x = MoELayer(H, 64, E, K, low_memory=True, device=device), torch.randn(40, H, device=device)
    results, kept = [], []
    for low_memory in (layer.experts.low_memory, False):
        layer.experts.low_memory, sizes = low_memory, []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, to=sizes: to.append(t.numel() * t.is_floating_point()) or t, lambda t: t
        ):
            results.append(layer(x))
        kept.append(sum(sizes))
    assert kept[1] - kept[0] == 40 * K * 128  # the pre-activations
    assert_same_function(*results, list(layer.parameters()))


@pytest.mark.parametrize("name", ["losses", "groups", "quantile", "expert_choice", "rounding", "drop_weight"])
def test_gradcheck(name):
    layer = make_layer("cpu", dtype=torch.float64, shared=3, **SETTINGS[name] | {"global_balance_loss": 0})
    x = torch.randn(6, H, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: layer(x) + aux_loss(layer), x, fast_mode=True)


def test_autocast_gives_bfloat16_results_and_float32_gradients(device):
    layer, x = make_layer(device, shared=4, **EVERY_LOSS), torch.randn(9, H, device=device)
    want = layer.router(x)
    with torch.autocast(device.type, torch.bfloat16):
        routing, loss, out = layer.router(x), aux_loss(layer), layer(x)
    assert torch.equal(routing.logits, want.logits) and torch.equal(routing.weights, want.weights)
    assert out.dtype == torch.bfloat16 and loss.dtype == torch.float32
    assert_close(out, layer(x), 2e-2)
    out.sum().backward()
    assert all(p.grad.dtype == torch.float32 and p.grad.any() for p in layer.parameters())


def test_the_same_step_twice_gives_equal_bits(device):
    router = TopKRouter(32, 16, 8, z_loss=0.1, sequence_balance_loss=0.1)
    layer = MoELayer(32, 16, 16, 8, router=router).to(device, torch.bfloat16)
    x, runs = torch.randn(4, 300, 32, device=device, dtype=torch.bfloat16, requires_grad=True), []
    for _ in range(2):
        out = layer(x)
        loss = out.square().sum() + aux_loss(layer)
        runs.append([out, *torch.autograd.grad(loss, [x, *layer.parameters()])])
    assert all(map(torch.equal, *runs))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype", "autocast"),
    [("default", torch.bfloat16, False), ("groups", torch.float32, True), ("default", torch.float32, False)],
)
def test_a_tokens_bits_do_not_depend_on_its_batch(backend, device, name, dtype, autocast):
    if backend == "reference":
        pytest.skip("its matmuls are cuBLAS's")
    router = TopKRouter(1024, 16, 4, **SETTINGS[name])
    layer = MoELayer(1024, 128, 16, 4, shared_ffn_size=256, shared_gate=True, router=router).to(device, dtype)
    x = torch.randn(3000, 1024, device=device, dtype=dtype)
    mask = torch.rand(30, 100, device=device) < 0.5
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        whole = layer(x)
        assert torch.equal(layer(x.view(30, 100, -1), mask)[mask], whole[mask.flatten()])
        with torch.no_grad():
            for rows in (slice(5, 6), slice(1, 8), slice(100, 333), torch.randint(3000, (20_000,))):
                assert torch.equal(layer(x[rows]), whole[rows])


def test_the_shared_expert_equals_torchs_linears(backend, device):
    shared = MoELayer(32, 32, E, K, bias=True, shared_ffn_size=32, shared_gate=True, device=device).shared
    x = torch.randn(2, 5, 32, device=device, requires_grad=True)
    gate, up = nn.Linear.forward(shared.gate_up_proj, x).chunk(2, -1)
    want = nn.Linear.forward(shared.down_proj, nn.functional.silu(gate) * up)
    want = want * nn.Linear.forward(shared.gate, x).sigmoid()
    assert_same_function(shared(x), want, [x, *shared.parameters()])


def test_the_task_teaches_a_top_1_router(device):
    """Frozen experts, of which each is right for one cluster of tokens."""
    torch.manual_seed(1)  # and drawn on the CPU: one start in five ends in a local optimum
    layer = MoELayer(H, I, 4, 1, router=TopKRouter(H, 4, 1, balance_loss=0)).to(device)
    optimizer = torch.optim.Adam(layer.router.parameters(), 0.05)
    cluster = torch.arange(64, device=device) % 4
    x = (torch.randn(4, H).repeat(16, 1) + 0.1 * torch.randn(64, H)).to(device)
    target = layer.requires_grad_(False).experts(x, cluster[:, None], x.new_ones(64, 1))
    layer.router.requires_grad_()
    assert (layer.router(x).expert_ids[:, 0] == cluster).float().mean() < 0.6
    for _ in range(60):
        optimizer.zero_grad()
        (layer(x) - target).square().sum().backward()
        optimizer.step()
    assert (layer.router(x).expert_ids[:, 0] == cluster).float().mean() > 0.8


@pytest.mark.parametrize(
    "activation", ["swiglu", "relu2", ClampedSwiGLU(limit=0.5, alpha=1.7, up_offset=1.0)]
)
@pytest.mark.parametrize("path", ["fused", "on_sorted"])
def test_both_expert_paths_equal_the_loop(device, activation, path):
    experts = GroupedExpertFFN(H, I, E, activation=activation, bias=True, device=device)
    permuter = TokenPermuter(E)
    for bias in experts.tensors()[2:]:
        nn.init.normal_(bias)
    x, weights = (torch.randn(2, 7, n, device=device, requires_grad=True) for n in (H, K))
    ids = torch.randint(-1, E + 1, (2, 7, K), device=device)
    if path == "fused":
        out = experts(x, ids, weights)
    else:
        rows, plan = permuter(x, ids)
        out = permuter.unpermute(experts.on_sorted(rows, plan.group_ends), plan, weights)
    assert_same_function(out, loop(experts, x, ids, weights), [x, weights, *experts.parameters()])


@pytest.mark.parametrize("tokens", [0, 9])
def test_experts_can_be_arbitrary_modules(backend, device, tokens):
    experts = nn.ModuleList([nn.Linear(H, H), nn.Identity(), nn.Tanh(), nn.LayerNorm(H)]).to(device)
    x, weights = (torch.randn(tokens, n, device=device, requires_grad=True) for n in (H, K))
    ids = torch.tensor([-1, 0, 1, 3, 4], device=device)[torch.randint(5, (tokens, K))]
    permuter = TokenPermuter(4)
    rows, plan = permuter(x, ids)
    parts = [expert(part) for expert, part in zip(experts, permuter.split(rows, plan), strict=True)]
    want = sum(expert(x) * (weights * (ids == e)).sum(1, keepdim=True) for e, expert in enumerate(experts))
    assert_same_function(permuter.unpermute(parts, plan, weights), want, [x, weights, *experts.parameters()])


def test_a_wrong_list_of_rows_is_refused():
    permuter = TokenPermuter(2)
    rows, plan = permuter(torch.randn(3, H), torch.tensor([[0], [1], [1]]))
    first, second = permuter.split(rows, plan)
    for parts, cause in [
        ([first], "each of 2 experts"),
        ([second, first], r"rows\[0\] must have that expert's 1 rows"),
        ([first, second[:, 1:]], r"rows\[1\] must have shape"),
        ([first, None], r"rows\[1\] must be a tensor"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            permuter.unpermute(parts, plan)


def test_any_module_that_returns_a_routing_can_route(device):
    layer = MoELayer(H, I, E, K, router=CosineRouter()).to(device)
    x, mask = torch.randn(9, H, device=device), torch.arange(9, device=device) < 6
    ids, weights, _, loss = layer.router(x)
    want = loop(layer.experts, x, ids, weights) * mask[:, None] + loss
    got = layer(x.masked_fill(~mask[:, None], torch.nan), mask) + aux_loss(layer)
    assert_same_function(got, want, list(layer.parameters()))
    assert torch.equal(routing_statistics(layer)["router"].load, ids[:6].flatten().bincount(minlength=E))


def test_a_wrapped_router_gets_the_mask_and_is_penalised_once(device):
    class Wrapper(nn.Module):
        def forward(self, x, **options):
            return self.inner(x, **options)

    plain, wrapper = make_layer(device), Wrapper()
    wrapper.inner = plain.router
    wrapped = MoELayer(H, I, E, K, router=wrapper, device=device)
    x, mask = torch.randn(9, H, device=device), torch.arange(9, device=device) < 6
    plain(x, mask)
    want = aux_loss(plain)
    wrapped(x, mask)
    assert aux_loss(wrapped) == want


def test_a_subclass_of_the_router_can_add_a_loss(device):
    class Shy(TopKRouter):
        def forward(self, x):
            routing = super().forward(x)
            return routing._replace(loss=routing.logits.square().mean())

    layer, x = MoELayer(H, I, E, K, router=Shy(H, E, K)).to(device), torch.randn(9, H, device=device)
    want = layer.router(x).loss + aux_loss(layer)
    routing_statistics(layer)
    layer(x)
    assert_same_function(aux_loss(layer), want, [layer.router.weight])
    assert routing_statistics(layer)["router"].load.sum() == 9 * K


def test_assigning_a_router_for_other_experts_is_refused():
    layer = MoELayer(H, I, E, K)
    before = layer.router
    with pytest.raises(ValueError, match=f"num_experts must be the layer's, {E}, got {2 * E}"):
        layer.router = TopKRouter(H, 2 * E, K)
    assert layer.router is before


def test_a_router_can_be_assigned_later(device):
    layer, x = MoELayer(H, I, E, K, device=device), torch.randn(9, H, device=device)
    for router in (CosineRouter(), TopKRouter(H, E, K)):
        layer.router = router.to(device)
        layer(x)
        assert aux_loss(layer) > 0
        assert [(name, s.load.sum()) for name, s in routing_statistics(layer).items()] == [("router", 9 * K)]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"ffn_size": 0}, "ffn_size"),
        ({"top_k": E + 1}, "top_k"),
        ({"activation": "tanh"}, "activation"),
        ({"shared_ffn_size": -1}, "shared_ffn_size"),
        ({"shared_gate": True}, "shared_gate"),
        ({"router": TopKRouter}, "router must be an nn.Module"),
        ({"router": TopKRouter(H, E + 1, K)}, "router.num_experts"),
        ({"router": nn.Identity()}, "router must return a Routing"),
    ],
)
def test_bad_settings_are_refused(settings, cause):
    sizes = {"hidden_size": H, "ffn_size": I, "num_experts": E, "top_k": K}
    with pytest.raises((ValueError, TypeError), match=cause):
        MoELayer(**sizes | settings)(torch.ones(1, H))


def full_layer():
    router = TopKRouter(H, E, K, bias=True, bias_step=0.1)
    return MoELayer(H, I, E, K, bias=True, shared_ffn_size=4, shared_gate=True, router=router)


@pytest.mark.parametrize("way", ["reset", "assign"])
def test_a_layer_built_on_the_meta_device_comes_alive(device, way):
    with torch.device("meta"):
        layer = full_layer()
    assert layer(torch.empty(5, H, device="meta")).shape == (5, H)
    if way == "reset":
        for tensor in layer.to_empty(device=device).state_dict().values():
            tensor.fill_(torch.nan)
        layer.reset_parameters()
    else:
        layer.load_state_dict(full_layer().to(device).state_dict(), assign=True)
    assert not layer.router.selection_bias.any()
    assert layer.experts.down_proj.std().item() == pytest.approx((3 * I) ** -0.5, rel=0.1)
    x = torch.randn(5, H, device=device)
    with torch.inference_mode():
        layer.eval()(x)
    (layer.train()(x).sum() + aux_loss(layer)).backward()
    assert take_gradients(layer).isfinite().all()
    assert routing_statistics(layer)["router"].load.sum() == 5 * K


def test_the_state_dict_has_fixed_names_and_a_float32_bias():
    layer = full_layer()
    state = {name: tensor.bfloat16() for name, tensor in layer.state_dict().items()}
    assert set(state) == {
        *(f"router.{name}" for name in ("weight", "bias", "selection_bias")),
        *(f"experts.{name}_proj{end}" for name in ("gate_up", "down") for end in ("", "_bias")),
        *(f"shared.{name}_proj.{end}" for name in ("gate_up", "down") for end in ("weight", "bias")),
        "shared.gate.weight",
    }
    layer.load_state_dict(state, assign=True)
    assert layer.router.selection_bias.dtype == torch.float32


class GatedMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.down_proj = nn.Linear(I, H)
        self.up_proj = nn.Linear(H, I, bias=False)
        self.gate_proj = nn.Linear(H, I)

    def forward(self, x):
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


def plain_mlp():
    return nn.Sequential(nn.Linear(H, I, False), nn.GELU(), nn.Dropout(0.5), nn.Linear(I, H, False))


@pytest.mark.parametrize(("make", "activation"), [(GatedMLP, "swiglu"), (plain_mlp, "gelu")])
def test_an_upcycled_layer_starts_as_its_mlp(device, make, activation):
    mlp, router = make().to(device), TopKRouter(H, E, K, score="sigmoid", scale=2.5, device=device)
    layer = MoELayer.from_dense(mlp, E, K, activation=activation, shared_ffn_size=4, router=router)
    x = torch.randn(20, H, device=device, requires_grad=True)
    assert mlp.training
    assert_same_function(layer(x), mlp.eval()(x), [x])


@pytest.mark.parametrize(
    ("mlp", "options", "cause"),
    [
        (GatedMLP, {"activation": "geglu"}, "does not compute"),
        (plain_mlp, {}, "which is gated"),
        (GatedMLP, {"router": TopKRouter(H, E, K, normalize=False)}, "normalize=True"),
        (GatedMLP, {"bias": False}, "bias must be True"),
        (nn.ReLU, {}, "mlp must hold"),
    ],
)
def test_upcycling_that_would_change_the_function_is_refused(mlp, options, cause):
    with pytest.raises(ValueError, match=cause):
        MoELayer.from_dense(mlp(), E, K, **options)

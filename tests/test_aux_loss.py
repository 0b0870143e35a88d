"""The router losses: their values, and their gradients however the model is run."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from moe_kernels.modules import TopKRouter, aux_loss, routing_statistics, update_balance
from tests.oracle import assert_close
from tests.routers import E, H, K, make_layer, router_on_logits, switch_loss, take_gradients

LOSSES = {"balance_loss": 0.5, "z_loss": 0.1}


def expected_loss(routing):
    """`LOSSES`, the z-loss as in ST-MoE."""
    logits = routing.logits.double().flatten(0, -2)
    z_loss = logits.exp().sum(1).log().square().mean()
    return 0.5 * switch_loss(logits.softmax(1), routing.expert_ids) + 0.1 * z_loss


def assert_loss(router, expected):
    loss = aux_loss(router)
    assert_close(loss, expected)
    assert_close(
        *(torch.autograd.grad(value, router.weight, retain_graph=True)[0] for value in (loss, expected))
    )


def test_balance_and_z_loss_follow_their_papers(device):
    router = TopKRouter(H, E, K, device=device, **LOSSES)
    assert_loss(router, expected_loss(router(torch.randn(3, 11, H, device=device))))


def test_the_sequence_loss_follows_deepseek_v3(device):
    router = TopKRouter(H, E, K, score="sigmoid", balance_loss=0, sequence_balance_loss=0.3, device=device)
    lengths = [11, 4, 0]
    mask = torch.arange(11, device=device) < torch.tensor(lengths, device=device)[:, None]
    ids, _, logits, _ = router(torch.randn(3, 11, H, device=device), mask)
    total = 0
    for sequence, length in enumerate(lengths[:2]):
        scores = logits[sequence, :length].double().sigmoid()
        for i in range(E):
            f = E / (K * length) * (ids[sequence] == i).sum().double()
            total += f * (scores[:, i] / scores.sum(1)).mean()
    assert_loss(router, 0.3 * total / 2)


def test_the_global_loss_pools_the_micro_batches_of_a_step(device):
    router = TopKRouter(H, E, K, balance_loss=0, global_balance_loss=1, device=device)
    for _ in range(2):
        seen = []
        for _ in range(3):
            ids, _, logits, _ = router(torch.randn(9, H, device=device))
            seen.append(ids)
            assert_loss(router, switch_loss(logits.double().softmax(1), ids, torch.cat(seen)))
        update_balance(router)


def test_each_collapsed_layer_is_penalised_as_collapsed(device):
    routers = nn.ModuleList(router_on_logits(device, top_k=1, balance_loss=1) for _ in range(2))
    for expert, router in enumerate(routers):
        router(50 * torch.eye(E, device=device)[expert].expand(10, E))
    assert aux_loss(routers).item() == pytest.approx(2 * E)


def test_a_model_without_losses_gives_zero(device):
    layer = make_layer(device, balance_loss=0)
    layer(torch.randn(3, H, device=device))
    assert aux_loss(layer) == aux_loss(make_layer(device)) == aux_loss(nn.Linear(1, 1)) == 0
    with pytest.raises(TypeError, match="model must be"):
        aux_loss([layer])


@pytest.mark.parametrize("keep", [False, True])
def test_a_pass_counts_whether_or_not_its_result_is_kept(device, keep):
    router, (first, second) = (
        TopKRouter(H, E, K, device=device, **LOSSES),
        torch.randn(2, 9, H, device=device),
    )
    twin = copy.deepcopy(router)
    results = [router(x) if keep else router(x).expert_ids for x in (first, second)]
    expected = expected_loss(twin(first)) + expected_loss(twin(second))
    for loss in (aux_loss(router), aux_loss(router)):  # a second look, as for logging, takes nothing away
        assert_close(loss, expected)
    torch.autograd.backward([loss, expected])
    assert_close(router.weight.grad, twin.weight.grad)
    del results


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_it_gives_the_latest_losses(device, mode):
    routers = nn.ModuleList(TopKRouter(H, E, K, device=device, **LOSSES) for _ in range(2))
    first, second = torch.randn(2, 9, H, device=device)
    with mode():
        routers[0](first)
        expected = [expected_loss(router(second)) for router in routers]
        assert_close(aux_loss(routers), sum(expected))
        routers[1](second)
    assert_close(aux_loss(routers), expected[1])
    assert not aux_loss(routers).requires_grad


def test_looking_at_one_layer_takes_nothing_from_the_model(device):
    model, x = Stack(device), torch.randn(9, H, device=device)
    expected = by_hand(model, x)[1]
    first = aux_loss(model.layers[0])
    loss = aux_loss(model)
    assert_close(loss, expected)
    assert_close(first + aux_loss(model.layers[1]), expected)
    weights = [layer.router.weight for layer in model.layers]
    for pair in zip(
        *(torch.autograd.grad(t, weights, retain_graph=True) for t in (loss, expected)), strict=True
    ):
        assert_close(*pair, 1e-5)


def test_a_frozen_router_counts_once_a_step(device):
    model, x = Stack(device), torch.randn(9, H, device=device)
    model.layers[0].requires_grad_(False)
    for _ in range(2):
        model(x).sum().backward()
    expected = by_hand(model, x)[1]
    assert_close(aux_loss(model), expected)


def test_a_reference_pass_does_not_displace_the_training_pass(device):
    layer, (x, other) = make_layer(device, **LOSSES), torch.randn(2, 9, H, device=device)
    (layer(x).sum() + aux_loss(layer)).backward()
    want = take_gradients(layer)
    out = layer(x)
    with torch.no_grad():
        layer(other)
    (out.sum() + aux_loss(layer)).backward()
    assert_close(take_gradients(layer), want)


class Stack(nn.Module):
    """Two layers, of which the first runs twice."""

    def __init__(self, device, **settings):
        super().__init__()
        self.layers = nn.ModuleList(make_layer(device, **LOSSES, **settings) for _ in range(2))

    def forward(self, x, wrap=lambda layer, x: layer(x)):
        for index in (0, 1, 0):
            x = x + wrap(self.layers[index], x)
        return x


WRAPS = {
    "plain": lambda layer, x: layer(x),
    "reentrant": lambda layer, x: checkpoint(layer, x, use_reentrant=True),
    "non_reentrant": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    "nested": lambda layer, x: checkpoint(
        lambda x: checkpoint(layer, x, use_reentrant=False), x, use_reentrant=True
    ),
}


def by_hand(model, x):
    """The model's result, and its loss from the routings themselves."""
    routings = []
    hooks = [
        layer.router.register_forward_hook(lambda *call: routings.append(call[2])) for layer in model.layers
    ]
    out = model(x)
    for hook in hooks:
        hook.remove()
    return out, sum(expected_loss(routing) for routing in routings)


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("schedule", ["in_turn", "forwards_first", "one_backward"])
def test_accumulated_scaled_gradients_and_counts_are_right(device, wrap, schedule):
    model = Stack(device, jitter=0.2, bias_step=0.1)
    batches = [
        (torch.randn(n, H, device=device, requires_grad=True), scale) for n, scale in [(9, 1024), (5, 300)]
    ]

    def run(forward):
        torch.manual_seed(1)
        values, pending = [], []
        for x, scale in batches:
            out, loss = forward(x)
            values.append(loss.detach())
            pending.append(scale * (out.square().mean() + loss))
            if schedule == "in_turn":
                pending.pop().backward()
        for loss in [sum(pending)] if schedule == "one_backward" else pending:
            loss.backward()
        loads = torch.stack([statistics.load for statistics in routing_statistics(model).values()])
        return torch.stack(values), take_gradients(model), loads

    want = run(lambda x: by_hand(model, x))
    got = run(lambda x: (model(x, WRAPS[wrap]), aux_loss(model)))
    for result, expected in zip(got, want, strict=True):
        assert_close(result, expected, 1e-5)
    assert got[2].sum(1).tolist() == [2 * 14 * K, 14 * K]


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_step_that_leaves_the_loss_out_gets_none_of_its_gradient(device, wrap):
    model, x = Stack(device), torch.randn(9, H, device=device, requires_grad=True)
    model(x).sum().backward()
    want = take_gradients(model)
    (model(x, WRAPS[wrap]).sum() + aux_loss(model)).backward()
    with_loss = take_gradients(model)
    out = model(x, WRAPS[wrap])
    aux_loss(model).item()
    out.sum().backward()
    assert_close(take_gradients(model), want)
    assert (with_loss - want).norm() > 1e-3 * want.norm()


@pytest.mark.parametrize("wrap", ["plain", "non_reentrant"])
def test_the_loss_can_have_a_backward_pass_of_its_own(device, wrap):
    model, x = Stack(device), torch.randn(9, H, device=device, requires_grad=True)
    sum(part.sum() for part in by_hand(model, x)).backward()
    want = take_gradients(model)
    model(x, WRAPS[wrap]).sum().backward(retain_graph=True)
    aux_loss(model).backward()
    assert_close(take_gradients(model), want)


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_checkpointed_block_can_return_its_own_loss(device, wrap):
    layer, x = make_layer(device, **LOSSES), torch.randn(9, H, device=device, requires_grad=True)

    def gradients(wrap):
        out, loss = WRAPS[wrap](lambda x: (layer(x), aux_loss(layer)), x)
        (out.square().mean() + 3 * loss).backward()
        return take_gradients(layer)

    assert_close(gradients(wrap), gradients("plain"))


@pytest.mark.parametrize(("wrap", "thrown_away"), [("reentrant", 1), ("plain", 4)])
def test_a_call_that_backward_cannot_reach_is_an_error(device, wrap, thrown_away):
    layer, x = make_layer(device), torch.randn(9, H, device=device, requires_grad=True)
    for _ in range(thrown_away):
        WRAPS[wrap](layer, x)
    with pytest.raises(RuntimeError, match="did not reach"):
        (WRAPS[wrap](layer, x).sum() + aux_loss(layer)).backward()
    (WRAPS[wrap](layer, x).sum() + aux_loss(layer)).backward()  # the next step is clean


def test_reentrant_checkpointing_needs_one_backward_for_both_losses(device):
    model = Stack(device)
    model(torch.randn(9, H, device=device, requires_grad=True), WRAPS["reentrant"]).sum().backward(
        retain_graph=True
    )
    with pytest.raises(RuntimeError, match="call backward once"):
        aux_loss(model).backward()


@pytest.mark.parametrize("wrap", WRAPS)
def test_the_global_loss_is_recomputed_with_its_own_counts_even_on_equal_tokens(device, wrap):
    layer = make_layer(device, global_balance_loss=1)
    first, second = (torch.randn(9, H, device=device, requires_grad=True) for _ in range(2))

    def gradients(wrap):
        losses = [
            WRAPS[wrap](layer, x).mean() + n * aux_loss(layer)
            for n, x in enumerate([first, second, first], 1)
        ]
        for loss in losses:
            loss.backward()
        update_balance(layer)
        return take_gradients(layer.router)

    assert_close(gradients(wrap), gradients("plain"), 1e-5)


@pytest.mark.parametrize("wrap", ["reentrant", "non_reentrant"])
def test_a_recomputation_whose_global_counts_are_gone_is_an_error(device, wrap, monkeypatch):
    monkeypatch.setattr("moe_kernels.modules.routing.state.CALLS_IN_FLIGHT", 2)
    layer, x = make_layer(device, global_balance_loss=1), torch.randn(3, 9, H, device=device)
    first, *others = (WRAPS[wrap](layer, batch.requires_grad_()).sum() + aux_loss(layer) for batch in x)
    sum(others).backward()
    with pytest.raises(RuntimeError, match="at most 2 calls"):
        first.backward()


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("use_loss", [False, True])
def test_no_graph_outlives_the_step(device, wrap, use_loss):
    model, x = Stack(device), torch.randn(9, H, device=device, requires_grad=True)
    with torch.no_grad():
        expected = by_hand(model, x)[1]
    (model(x, WRAPS[wrap]).sum() + (aux_loss(model) if use_loss else 0)).backward()
    leaf = weakref.ref(x)  # any graph of the step would hold it
    del x
    gc.collect(1)
    assert leaf() is None
    assert_close(aux_loss(model), expected)


def test_forward_passes_without_backward_do_not_pile_up(device):
    layer, leaves = make_layer(device), []
    for _ in range(7):
        x = torch.randn(9, H, device=device, requires_grad=True)
        leaves.append(weakref.ref(x))
        layer(x)
    assert [leaf() is None for leaf in leaves] == [True] * 3 + [False] * 4


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_in_the_middle_of_a_step_is_independent(device, clone):
    model, x = Stack(device), torch.randn(9, H, device=device, requires_grad=True)
    out = model(x)
    twin = clone(model)
    assert aux_loss(twin) == 0
    (out.sum() + aux_loss(model)).backward()
    (twin(x, WRAPS["reentrant"]).sum() + aux_loss(twin)).backward()
    assert_close(take_gradients(twin), take_gradients(model))


@pytest.mark.parametrize("wrap", ["reentrant", "nested"])
@pytest.mark.parametrize("stop", [torch.no_grad(), lambda f: lambda x: f(x).detach()])
def test_backward_must_reach_each_call_of_a_reentrant_checkpoint(device, wrap, stop):
    layer, x = make_layer(device), torch.randn(9, H, device=device, requires_grad=True)
    out = WRAPS[wrap](lambda x: layer(x) + stop(layer.forward)(2 * x), x)
    with pytest.raises(RuntimeError, match="did not reach"):
        (out.sum() + aux_loss(layer)).backward()


def test_a_look_at_a_layer_between_its_calls_cannot_lose_one_in_silence(device):
    model, x = Stack(device), torch.randn(9, H, device=device)
    sum(part.sum() for part in by_hand(model, x)).backward()
    want, losses = take_gradients(model), []
    for layer in model.layers:
        layer.register_forward_hook(lambda layer, *_: losses.append(aux_loss(layer)))
    out = model(x)
    aux_loss(model).item()
    (out.sum() + sum(losses)).backward()
    assert_close(take_gradients(model), want, 1e-5)
    with pytest.raises(RuntimeError, match="lacks a router's earlier calls"):
        (model(x).sum() + aux_loss(model)).backward()

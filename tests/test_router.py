"""How TopKRouter chooses and weighs."""

import math

import pytest
import torch
import torch.nn.functional as F

from moe_kernels.modules import TopKRouter, aux_loss, routing_statistics
from tests.oracle import assert_close
from tests.routers import SETTINGS, E, H, K, make_layer, router_on_logits, take_gradients

SCORES = {
    "softmax": lambda x: x.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda x: F.softplus(x).sqrt(),
}


def load(ids):
    return [int((ids == expert).sum()) for expert in range(E)]


def tokens_of(ids, expert):
    return set((ids == expert).any(1).nonzero().flatten().tolist())


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("score", SCORES)
def test_the_bias_steers_the_choice_but_not_the_weights(device, score, normalize):
    router = TopKRouter(H, E, K, score=score, normalize=normalize, scale=1.5, bias=True, device=device)
    torch.nn.init.normal_(router.bias)
    router.selection_bias.normal_(std=0.2)
    x = torch.randn(3, 7, H, device=device)
    routing = router(x)
    logits = x.double() @ router.weight.double().T + router.bias
    scores = SCORES[score](logits)
    ids = (scores + router.selection_bias).topk(K).indices
    weights = scores.gather(-1, ids)
    assert torch.equal(routing.expert_ids, ids)
    assert not torch.equal(ids, scores.topk(K).indices)
    assert_close(routing.logits, logits)
    assert_close(routing.weights, 1.5 * weights / (weights.sum(-1, keepdim=True) if normalize else 1))


@pytest.mark.parametrize("score", SCORES)
def test_weights_stay_normalised_where_the_scores_underflow(device, score):
    logits = torch.full((1, E), -300.0, device=device, requires_grad=True)
    weights = router_on_logits(device, score=score)(logits).weights
    assert weights.tolist() == [[0.5, 0.5]]
    assert torch.autograd.grad(weights[0, 0], logits)[0].isfinite().all()


@pytest.mark.parametrize(("group_top_k", "expected"), [(1, [0, 1]), (2, [4, 5])])
def test_groups_count_as_the_sum_of_their_best_scores(device, group_top_k, expected):
    router = router_on_logits(device, score="sigmoid", num_groups=2, group_top_k=group_top_k)
    router.selection_bias.fill_(-5)  # ruled-out experts must lose even to negative scores
    logits = torch.tensor([[3.0, -3, -4, -4, 2, 1, -4, -4]], device=device)
    assert router(logits).expert_ids.tolist() == [expected]


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("value", [0.0, 3e38, -3e38, torch.inf, -torch.inf, torch.nan])
def test_tied_huge_or_nan_logits_name_distinct_valid_experts(device, name, value):
    router = TopKRouter(H, E, K, device=device, **SETTINGS[name] | {"bias": True})
    with torch.no_grad():
        router.bias[1:] = value
    ids = router(torch.zeros(16, H, device=device)).expert_ids
    for row in ids.tolist():
        named = [expert for expert in row if expert != -1]
        assert len(set(named)) == len(named) and all(0 <= expert < E for expert in named)
        if name in ("default", "losses", "groups", "quantile", "sinkhorn"):
            assert len(named) == K


def test_jitter_is_bounded_and_only_in_training(device):
    router, x = router_on_logits(device, jitter=0.1), torch.ones(200, E, device=device)
    noise = router(x).logits - 1
    assert 0.09 < noise.max() <= 0.1001 and -0.1001 <= noise.min() < -0.09
    assert torch.equal(router.eval()(x).logits, x) and (x == 1).all()


def test_sinkhorn_evens_a_skewed_load_in_training(device):
    router = router_on_logits(device, top_k=1, selection="sinkhorn", normalize=False)
    logits = torch.randn(800, E, device=device) + torch.arange(E, device=device)
    routing = router(logits)
    plan = logits.double().exp()
    for _ in range(200):
        plan /= plan.sum(0)
        plan /= plan.sum(1, keepdim=True)
    assert torch.equal(routing.expert_ids[:, 0], plan.argmax(1))
    assert_close(routing.weights, logits.softmax(1).gather(1, routing.expert_ids))
    assert max(load(routing.expert_ids)) < 125 and max(load(router.eval()(logits).expert_ids)) > 400


@pytest.mark.parametrize("drop", ["position", "weight"])
def test_capacity_keeps_the_earliest_or_the_heaviest(backend, device, drop):
    logits = torch.randn(40, E, device=device) + torch.arange(E, device=device) / 4
    free = router_on_logits(device)(logits)
    router = router_on_logits(device, capacity_factor=1.1, drop=drop)
    routing, kept = router(logits), torch.zeros(40, K, dtype=torch.bool, device=device)
    for expert in range(E):
        slots = (free.expert_ids == expert).nonzero().tolist()
        slots.sort(key=lambda slot: -free.weights[*slot] if drop == "weight" else 0)
        for slot in slots[:11]:  # 1.1 * 40 * K / E, which floating point puts just above 11
            kept[*slot] = True
    assert torch.equal(routing.expert_ids, free.expert_ids.where(kept, -1))
    assert_close(routing.weights, free.weights * kept)
    dropped = routing_statistics(router)[""].dropped.item()
    assert dropped > 0 and dropped == pytest.approx(1 - kept.float().mean().item(), abs=1e-6)


def test_a_huge_capacity_drops_nothing(device):
    logits = torch.zeros(1000, E, device=device)  # every token chooses the same experts
    for power in [*range(1, 13), 308]:
        assert (router_on_logits(device, capacity_factor=10.0**power)(logits).expert_ids >= 0).all(), power


def test_in_expert_choice_each_expert_takes_its_best_tokens(backend, device):
    logits = torch.randn(21, E, device=device)
    ids, weights, *_ = router_on_logits(device, selection="expert_choice", normalize=False)(logits)
    for expert, scores in enumerate(logits.softmax(1).T):
        assert tokens_of(ids, expert) == set(scores.topk(math.ceil(21 * K / E)).indices.tolist())
    assert_close(weights, logits.softmax(1).gather(1, ids.clamp(min=0)) * (ids >= 0))
    assert (ids[:, 3:] >= 0).any()
    bounded = router_on_logits(device, selection="expert_choice", max_slots=3)
    assert torch.equal(bounded(logits).expert_ids, ids[:, :3])


def test_rounding_moves_each_expert_to_the_nearest_tile(device):
    logits = torch.randn(100, E, device=device)
    router = router_on_logits(device, round_to=8, max_slots=E)
    plain, rounded = router.eval()(logits).expert_ids, router.train()(logits)
    assert torch.equal(plain, logits.topk(K).indices)
    for expert, scores in enumerate(logits.softmax(1).T.tolist()):
        before = tokens_of(plain, expert)
        queue = sorted(range(100), key=lambda token: (token not in before, -scores[token]))
        assert tokens_of(rounded.expert_ids, expert) == set(queue[: 8 * math.floor(len(before) / 8 + 0.5)])
    assert_close(rounded.weights.sum(1), (rounded.expert_ids >= 0).any(1).float())
    changes = [after - before for after, before in zip(load(rounded.expert_ids), load(plain), strict=True)]
    assert min(changes) < 0 < max(changes)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
def test_replay_keeps_the_ids_and_renews_weights_and_gradients(device, dtype):
    router, x = TopKRouter(H, E, K, device=device), torch.randn(2, 9, H, device=device)
    recorded = router(x).expert_ids
    router.reset_parameters()
    assert not torch.equal(router(x).expert_ids, recorded)
    routing = router(x, expert_ids=recorded.to(dtype))
    expected = (x @ router.weight.T).gather(-1, recorded).softmax(-1)
    assert torch.equal(routing.expert_ids, recorded)
    assert_close(routing.weights, expected)
    assert_close(
        *(torch.autograd.grad(w[..., 0].sum(), router.weight)[0] for w in (routing.weights, expected))
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"capacity_factor": 1},
        {"capacity_factor": 0.5, "drop": "weight", **SETTINGS["groups"]},
        {"capacity_factor": 1, "selection": "sinkhorn"},
        {"capacity_factor": 1, "round_to": 4},
        SETTINGS["rounding"],
        {"selection": "expert_choice", "max_slots": 3},
    ],
)
def test_replay_gives_the_recorded_pass_whatever_it_dropped(device, settings):
    router, x = TopKRouter(H, E, K, device=device, **settings), torch.randn(30, H, device=device)

    def run(expert_ids=None):
        ids, weights, *_ = router(x, expert_ids=expert_ids)
        (weights.square().sum() + (loss := aux_loss(router))).backward()
        return ids, weights, loss, take_gradients(router), *routing_statistics(router)[""]

    recorded = run()
    assert (recorded[0] == -1).any()
    for pair in zip(run(recorded[0]), recorded, strict=True):
        assert_close(*pair, 1e-6)
    if "selection" not in settings and not (router.round_to and router.capacity_factor):  # token by token
        assert_close(router(x[20:], expert_ids=recorded[0][20:]).weights, recorded[1][20:])


@pytest.mark.parametrize(
    ("dtype", "experts"), [(torch.uint8, 256), (torch.uint8, 300), (torch.int16, 40_000)]
)
def test_replayed_ids_need_room_for_a_dropped_slot(dtype, experts):
    with pytest.raises(TypeError, match="wider type"):
        TopKRouter(2, experts, K)(torch.ones(1, 2), expert_ids=torch.tensor([[0, -1]]).to(dtype))


@pytest.mark.parametrize("score", SCORES)
def test_a_single_weight_is_one_and_has_the_gradient_of_its_log_score(device, score):
    logits = torch.randn(9, E, device=device, requires_grad=True)
    ids, weights, *_ = router_on_logits(device, top_k=1, score=score, scale=2)(logits)
    assert (weights == 2).all()
    expected = 2 * SCORES[score](logits.double()).gather(1, ids).log()
    assert_close(*(torch.autograd.grad(w.sum(), logits)[0] for w in (weights, expected)), 1e-5)
    constant = router_on_logits(device, top_k=1, score=score, straight_through=False)(logits).weights
    assert torch.autograd.grad(constant.sum(), logits)[0].abs().max() < 1e-6


def test_one_replayed_slot_trains_the_router_as_top_1_does(device):
    logits = torch.randn(9, E, device=device, requires_grad=True)
    ids, weights, *_ = router_on_logits(device, top_k=1)(logits)
    replayed = router_on_logits(device)(logits, expert_ids=ids).weights
    assert_close(*(torch.autograd.grad(w.sum(), logits)[0] for w in (replayed, weights)))


def test_replayed_slots_without_an_expert_get_no_weight(device):
    ids = torch.tensor([[3, -1], [E, 99], [1, 1]], device=device)
    router = router_on_logits(device)
    routing = router(torch.randn(3, E, device=device), expert_ids=ids)
    assert routing.weights.tolist() == [[1, 0], [0, 0], [0.5, 0.5]]
    assert routing_statistics(router)[""].load.tolist() == load(ids)


@pytest.mark.parametrize("name", SETTINGS)
def test_masked_tokens_change_nothing_even_when_nan(device, name):
    layer = make_layer(device, shared=4, **SETTINGS[name])
    x, mask = torch.randn(30, H, device=device), torch.rand(30, device=device) < 0.7

    def run(x, mask=None):
        layer.router.router_state.reset_parameters()
        out, loss = layer(x.requires_grad_(), mask), aux_loss(layer)
        (out.square().sum() + loss).backward()
        return (
            out,
            x.grad,
            loss,
            take_gradients(layer),
            layer.router.router_state.targets.clone(),
            *routing_statistics(layer)["router"],
        )

    out, d_x, *rest = run(x.masked_fill(~mask[:, None], torch.nan), mask.long())
    for got, want in zip([out[mask], d_x[mask], *rest], run(x[mask]), strict=True):
        assert_close(got, want, 1e-5)
    assert not out[~mask].any() and not d_x[~mask].any()
    assert (layer.router(x, mask).expert_ids[~mask] == -1).all()


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("shape", [(0,), (0, 5), (3, 0), (2, 3)])
def test_no_real_tokens_give_zeros(device, name, shape):
    layer, x = make_layer(device, **SETTINGS[name]), torch.randn(*shape, H, device=device)
    out = layer(x, torch.zeros(shape, dtype=torch.bool, device=device) if x.numel() else None)
    (out.sum() + aux_loss(layer)).backward()
    assert out.shape == x.shape and aux_loss(layer) == 0
    for values in (out, take_gradients(layer), *routing_statistics(layer)["router"]):
        assert not values.any()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"top_k": 9}, "top_k must be at most num_experts"),
        ({"top_k": 0}, "top_k"),
        ({"top_k": 2.0}, "top_k must be an int"),
        ({"num_groups": 3}, "num_groups must divide"),
        ({"num_groups": 2, "top_groups": 3}, "top_groups"),
        ({"num_groups": 4, "top_k": 3}, "the 2 experts that top_groups"),
        ({"score": "tanh"}, "score must be one of"),
        ({"selection": "best"}, "selection"),
        ({"drop": "random"}, "drop"),
        ({"scale": math.nan}, "scale"),
        ({"z_loss": -1}, "z_loss"),
        ({"balance_loss": "0.01"}, "balance_loss must be a number"),
        ({"jitter": 1}, "jitter"),
        ({"capacity_factor": 0}, "capacity_factor"),
        ({"round_to": 0}, "round_to"),
        ({"round_to": 8, "max_slots": 1}, "max_slots"),
        ({"max_slots": 4}, "max_slots needs"),
        ({"round_to": 8, "num_groups": 2}, "num_groups cannot limit"),
        ({"selection": "expert_choice", "capacity_factor": 1}, "expert choice"),
        ({"bias_rule": "quantile"}, "bias_step"),
        ({"process_group": [0, 1]}, "process_group"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        TopKRouter(**{"hidden_size": H, "num_experts": E, "top_k": K} | settings)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"x": torch.zeros(3, H + 1)}, "x must have shape"),
        ({"x": torch.zeros(3, H, dtype=torch.int64)}, "x must have dtype"),
        ({"x": torch.zeros(3, H, device="meta")}, "x is on meta"),
        ({"x": [1.0]}, "x must be a tensor"),
        ({"mask": torch.ones(4, dtype=torch.bool)}, "mask must have shape"),
        ({"mask": torch.zeros(3)}, "mask must have dtype"),
        ({"expert_ids": torch.zeros(4, K, dtype=torch.int64)}, "expert_ids must have shape"),
        ({"expert_ids": torch.zeros(3, K)}, "expert_ids must have dtype"),
    ],
)
def test_bad_arguments_are_named_and_count_nothing(arguments, cause):
    layer = make_layer("cpu")
    with pytest.raises((ValueError, TypeError), match=cause):
        layer(**{"x": torch.zeros(3, H)} | arguments)
    assert not routing_statistics(layer)["router"].load.any()

"""The selection bias and the statistics, in one process and over two."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, fully_shard
from torch.utils.checkpoint import checkpoint

from moe_kernels.modules import aux_loss, routing_statistics, update_balance
from tests.oracle import assert_close
from tests.parallel.ranks import Ranks
from tests.routers import E, H, K, make_layer, router_on_logits, take_gradients


def send(router, counts):
    """Route `counts[e]` tokens to each expert e."""
    logits = 10 * torch.eye(E).repeat_interleave(torch.tensor(counts), 0)
    router(logits.to(router.weight))


def test_statistics_cover_the_training_calls_since_they_were_read(device):
    model = nn.ModuleDict({"gate": router_on_logits(device, top_k=1, capacity_factor=2)})
    send(model.gate, [8, 4, 4, 0, 0, 0, 0, 0])
    send(model.gate.eval(), [1] * E)
    send(model.gate.train(), [0, 0, 0, 2, 2, 0, 0, 4])
    update_balance(model)
    kept = routing_statistics(model, reset=False)["gate"]
    load, imbalance, dropped, entropy = routing_statistics(model)["gate"]
    assert load.tolist() == kept.load.tolist() == [4, 4, 4, 2, 2, 0, 0, 2]
    assert imbalance.item() == pytest.approx(4 / (18 / E))
    assert dropped.item() == pytest.approx(6 / 24)
    assert entropy.item() == pytest.approx(-3 * sum(p * math.log(p) for p in (4 / 18, 2 / 18)))
    assert not routing_statistics(model)["gate"].load.any()


def test_counts_are_exact_in_a_bfloat16_model(device):
    router = router_on_logits(device, top_k=1).bfloat16()
    send(router, [0, 100_001, 0, 0, 0, 0, 0, 0])
    assert routing_statistics(router)[""].load[1] == 100_001


@pytest.mark.parametrize("cast", [nn.Module.bfloat16, nn.Module.half, lambda m: m.to(torch.bfloat16)])
def test_the_bias_stays_float32_and_moves_by_the_sign_of_the_error(device, cast):
    router = router_on_logits(device, top_k=1, bias_step=0.001)
    router.selection_bias.fill_(0.5001)
    send(cast(router), [5, 0, 0, 0, 0, 1, 1, 1])
    routing_statistics(router)
    send(router, [0, 1, 3, 0, 0, 1, 1, 2])
    for _ in range(2):  # the second has no new counts
        update_balance(router)
        assert router.selection_bias.dtype == torch.float32
        assert_close(router.selection_bias, 0.5001 + 0.001 * torch.tensor([-1, 1, -1, 1, 1, 0, 0, -1]), 1e-6)


def test_the_quantile_rule_evens_the_load_in_a_few_steps(device):
    router = router_on_logits(device, score="sigmoid", bias_rule="quantile", bias_step=1)
    logits, imbalances = torch.randn(400, E, device=device) + torch.linspace(-1, 1, E, device=device), []
    for _ in range(6):
        router(logits)
        update_balance(router)
        imbalances.append(routing_statistics(router)[""].imbalance)
    assert imbalances[0] > 2 and imbalances[-1] < 1.05
    before = router.selection_bias.clone()
    router(logits * torch.nan)
    router(logits[:0])
    for _ in range(2):
        update_balance(router)
        assert torch.allclose(router.selection_bias, before, atol=1e-6)


def test_a_replayed_pass_moves_the_quantile_bias_as_the_recorded_one(device):
    recorded, replayed = (router_on_logits(device, bias_rule="quantile", bias_step=0.5) for _ in range(2))
    logits = torch.randn(40, E, device=device)
    replayed(logits, expert_ids=recorded(logits).expert_ids)
    update_balance(nn.ModuleList([recorded, replayed]))
    assert recorded.selection_bias.any() and torch.equal(replayed.selection_bias, recorded.selection_bias)


def test_an_assigned_bias_outlasts_a_wrappers_cast(device):
    router = router_on_logits(device)
    router.selection_bias = torch.full((E,), 0.751, device=device)
    router.selection_bias.data = router.selection_bias.bfloat16()  # as FullyShardedDataParallel casts
    assert torch.equal(router.state_dict()["selection_bias"], torch.full((E,), 0.751, device=device))


def test_an_overflowed_logit_does_not_spoil_the_quantile_bias(device):
    router = router_on_logits(device, score="sqrt_softplus", bias=True, bias_rule="quantile", bias_step=1)
    router.bias.data[0] = torch.inf
    router(torch.randn(40, E, device=device))
    update_balance(router)
    assert router.selection_bias.abs().max() < 10


@pytest.mark.parametrize(
    ("settings", "lowest", "highest"),
    [
        ({"balance_loss": 0}, 3, 4),
        ({"balance_loss": 0.1}, 1, 1.5),
        ({"balance_loss": 0, "bias_step": 0.01}, 1, 1.5),
    ],
    ids=["neither", "loss", "bias"],
)
def test_training_from_a_skewed_start(device, settings, lowest, highest):
    layer, teacher = make_layer(device, **settings), torch.randn(H, H, device=device) / H
    with torch.no_grad():
        layer.router.weight[:2, 0] += 1
    optimizer, imbalances = torch.optim.Adam(layer.parameters(), 0.01), []
    for step in range(1, 121):
        x = torch.randn(128, H, device=device)
        x[:, 0] = 2
        ((layer(x) - x @ teacher).square().mean() + aux_loss(layer)).backward()
        optimizer.step()
        optimizer.zero_grad()
        update_balance(layer)
        if step == 1 or step % 20 == 0:
            imbalances.append(routing_statistics(layer)["router"].imbalance.item())
    assert imbalances[0] > 3 and lowest <= imbalances[-1] <= highest, imbalances


def check_two_ranks():
    rank = dist.get_rank()
    settings = {"balance_loss": 0, "global_balance_loss": 1, "bias_step": 0.01}
    alone = make_layer("cpu", process_group=dist.new_subgroups(1)[0], **settings)
    joint = make_layer("cpu", **settings)
    alone.router.selection_bias[-1] = -9  # an idle expert
    joint.load_state_dict(alone.state_dict())
    batches = [torch.randn(20, H, requires_grad=True) for _ in range(2)]

    def step(model, rows, factor, run):
        for x in batches:
            (run(model, x[rows]).square().sum() * factor / 20 + aux_loss(model)).backward()
        update_balance(model)

    alone = copy.deepcopy(alone)
    step(alone, slice(None), 1, nn.Module.__call__)
    want, load = take_gradients(alone), routing_statistics(alone)["router"].load
    sharded = fully_shard(
        copy.deepcopy(joint), mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=True
    )
    for model, layer, run in [
        (nn.parallel.DistributedDataParallel(joint), joint, nn.Module.__call__),
        (sharded, sharded, lambda model, x: checkpoint(model, x, use_reentrant=True)),
    ]:
        step(model, slice(0, 13) if rank else slice(13, 20), 2, run)
        grads = [p.grad.full_tensor() if layer is sharded else p.grad for p in layer.parameters()]
        assert_close(torch.cat([grad.flatten() for grad in grads]), want)
        assert torch.equal(layer.router.selection_bias, alone.router.selection_bias)
        assert routing_statistics(layer, reset=False)["router"].load.sum() == (52 if rank else 28)
        assert torch.equal(routing_statistics(layer, dist.group.WORLD)["router"].load, load)


def check_bfloat16_buffers():
    layer = make_layer("cpu", bias_step=0.001)
    layer.router.selection_bias.copy_(torch.tensor([5.7501] * K + [0.7501] * (E - K)))
    policy, start = MixedPrecision(*[torch.bfloat16] * 3), layer.router.selection_bias.clone()
    wrapped = FullyShardedDataParallel(layer, mixed_precision=policy, device_id=torch.device("cpu"))
    for step in range(1, 11):
        wrapped(torch.randn(9, H)).sum().backward()
        update_balance(wrapped)
        if step % 5 == 0:
            want = start + 0.001 * step * torch.tensor([-1] * K + [1] * (E - K))
            assert torch.allclose(layer.router.selection_bias, want, rtol=0, atol=1e-5)
            with FullyShardedDataParallel.summon_full_params(wrapped):
                assert torch.allclose(layer.state_dict()["router.selection_bias"], want, rtol=0, atol=1e-5)


def check_the_result_can_be_changed_in_place():
    for shared in (0, 4):
        layer, x = make_layer("cpu", shared=shared), torch.randn(2, 5, H, requires_grad=True)
        dist.broadcast(x.detach(), 0)
        plain, sharded = copy.deepcopy(layer), fully_shard(layer, mesh=init_device_mesh("cpu", (2,)))
        for model in (plain, sharded):
            y = model(x)
            y += x
            y.square().sum().backward()
        for got, want in zip(sharded.parameters(), plain.parameters(), strict=True):
            assert_close(got.grad.full_tensor(), want.grad)


def test_ddp_and_fsdp_match_one_process():
    with Ranks() as ranks:
        for check in (check_two_ranks, check_bfloat16_buffers, check_the_result_can_be_changed_in_place):
            ranks(2, check)

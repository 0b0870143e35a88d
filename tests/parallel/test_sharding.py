"""What `expert_parallel` does to a model, and what it refuses. The `check_` functions run on every rank."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from moe_kernels.modules import GroupedExpertFFN, MoELayer, clip_grad_norm_, expert_parallel
from moe_kernels.modules.shards import from_local
from tests.oracle import assert_close
from tests.parallel.test_dispatch import world


def check_parameters():
    model = nn.Sequential(MoELayer(8, 4, 4, 2, bias=True, shared_ffn_size=4), MoELayer(8, 4, 4, 2))
    model[1].experts.down_proj = model[0].experts.down_proj
    model[0].experts.gate_up_proj.requires_grad_(False)
    before = copy.deepcopy(model)
    assert expert_parallel(model, world()) is model
    assert model[1].experts.down_proj is model[0].experts.down_proj
    assert list(model.state_dict()) == list(before.state_dict())
    for (name, new), old in zip(model.named_parameters(), before.parameters(), strict=True):
        assert new.requires_grad == old.requires_grad
        assert isinstance(new, DTensor) == (".experts." in name)
        if isinstance(new, DTensor):
            assert new.placements == (Shard(0),)
            assert torch.equal(new.to_local(), old.chunk(2)[dist.get_rank()])
            assert new.to_local().untyped_storage().nbytes() == old.nbytes // 2

    x, mask = torch.randn(2, 3, 8), torch.tensor([[1, 1, 0], [1, 0, 0]])
    with torch.inference_mode():
        assert_close(model[0](x, mask), before[0](x, mask))
    assert_close(torch.compile(model, backend="eager")(x), before(x))


def test_only_the_experts_are_sharded_and_the_call_stays(ranks):
    ranks(2, check_parameters)


def check_copies():
    layer, x = (
        expert_parallel(MoELayer(8, 4, 4, 2, shared_ffn_size=4), world(), chunks=2),
        torch.randn(2, 3, 8),
    )
    for other in (pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
        assert other.experts.dispatcher == layer.experts.dispatcher
        assert torch.equal(other(x), layer(x))


def test_a_sharded_layer_can_be_pickled_and_copied(ranks):
    ranks(2, check_copies)


def check_refusals():
    model = nn.Sequential(MoELayer(8, 4, 4, 2), MoELayer(8, 4, 5, 2))
    with pytest.raises(ValueError, match=r"1\.experts has 5 experts, which do not divide over 2 ranks"):
        expert_parallel(model, world())
    assert not any(isinstance(parameter, DTensor) for parameter in model.parameters())
    with pytest.raises(ValueError, match="mesh must have one axis"):
        expert_parallel(model[0], init_device_mesh("cpu", (1, 2)))
    with pytest.raises(TypeError, match="mesh must be a DeviceMesh"):
        expert_parallel(model[0], dist.group.WORLD)
    with pytest.raises(TypeError, match=r"model must be an nn\.Module"):
        expert_parallel([model], world())
    with pytest.raises(ValueError, match="Linear has none"):
        expert_parallel(nn.Linear(2, 2), world())
    with pytest.raises(TypeError, match="Custom has its own"):
        expert_parallel(type("Custom", (GroupedExpertFFN,), {"forward": print})(8, 4, 4), world())
    for name, value in [("chunks", 0), ("chunks", 1.5), ("rows_per_peer", 0), ("rows_per_peer", True)]:
        with pytest.raises((TypeError, ValueError), match=name):
            expert_parallel(model[0], world(), **{name: value})
    for name, values in [("chunks", (1, 2)), ("rows_per_peer", (None, 9))]:
        with pytest.raises(ValueError, match=f"{name} must be the same .* got {values[0]} and {values[1]}"):
            expert_parallel(model[0], world(), **{name: values[dist.get_rank()]})
    with pytest.raises(TypeError, match="use fully_shard in its place"):
        expert_parallel(nn.parallel.DistributedDataParallel(MoELayer(8, 4, 4, 2)), world())

    experts = expert_parallel(model[0], world()).experts
    with pytest.raises(ValueError, match="already sharded"):
        expert_parallel(model[0], world())
    x, ids, weights = torch.randn(3, 8), torch.zeros(3, 2, dtype=torch.int64), torch.rand(3, 2)
    with pytest.raises(TypeError, match="on_sorted"):
        experts.on_sorted(x, torch.tensor([1, 3]))
    if dist.get_rank() == 0:  # alone, so a collective before the check would hang
        with pytest.raises(ValueError, match="H = 7 as in x"):
            experts(x[:, :7], ids, weights)
        with pytest.raises(TypeError, match="expert_ids must have dtype"):
            experts(x, weights, weights)
        with pytest.raises(TypeError, match="dtype of x"):
            experts(x.double(), ids, weights)


def test_what_cannot_work_is_refused_by_name(ranks):
    ranks(2, check_refusals)


def check_clip(max_norm):
    plain = MoELayer(8, 4, 4, 2)
    sharded = expert_parallel(copy.deepcopy(plain), world())
    x = torch.randn(5, 8)  # the same on both ranks, so that the router's gradients need no averaging
    for layer in (plain, sharded):
        layer(x).sum().backward()
    norm = clip_grad_norm_(sharded.parameters(), max_norm)
    assert_close(norm, nn.utils.clip_grad_norm_(plain.parameters(), max_norm))
    assert_close(sharded.router.weight.grad, plain.router.weight.grad)
    assert_close(sharded.experts.down_proj.grad.full_tensor(), plain.experts.down_proj.grad)


@pytest.mark.parametrize("max_norm", [0.01, 1e6])
def test_the_clip_spans_plain_and_sharded_parameters(ranks, max_norm):
    ranks(2, check_clip, max_norm)


def check_float16_clip(size, max_norm):
    parameter = nn.Parameter(from_local(torch.zeros(4, dtype=torch.float16), world()))
    parameter.grad = from_local(torch.full_like(parameter.to_local(), size / 2), world())
    norm = clip_grad_norm_(parameter, max_norm)
    assert norm.item() == pytest.approx(size * 2**0.5, rel=1e-6)
    assert parameter.grad.full_tensor().float().norm().item() == pytest.approx(max_norm, rel=1e-3)


@pytest.mark.parametrize(("size", "max_norm"), [(182, 1.0), (120_000, 0.001)])
def test_the_clip_sums_and_scales_float16_gradients_in_float32(ranks, size, max_norm):
    ranks(2, check_float16_clip, size, max_norm)


def test_the_clip_needs_no_process_group():
    parameter = nn.Parameter(torch.zeros(2))
    assert clip_grad_norm_(parameter, 1.0) == 0
    parameter.grad = torch.tensor([3.0, 4.0])
    assert clip_grad_norm_(parameter, 1.0) == 5
    assert_close(parameter.grad, torch.tensor([0.6, 0.8]))
    with pytest.raises(ValueError, match="max_norm"):
        clip_grad_norm_(parameter, -1.0)

"""Training under expert parallelism and FSDP2 against one process on the same global batches."""

import re
from functools import cache, partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from moe_kernels.modules import (
    MoELayer,
    TopKRouter,
    aux_loss,
    clip_grad_norm_,
    expert_parallel,
    update_balance,
)
from tests.oracle import assert_close

H, TOKENS, MAX_NORM = 8, 24, 0.05


class Model(nn.Module):
    def __init__(self, experts=8, reentrant=None):
        super().__init__()
        self.reentrant, self.embed = reentrant, nn.Linear(H, H)
        k = min(2, experts - 1)
        router = partial(TopKRouter, H, experts, k, balance_loss=0, global_balance_loss=0.1, bias_step=0.01)
        self.layers = nn.ModuleList(
            MoELayer(H, 4, experts, k, bias=shared > 0, shared_ffn_size=shared, router=router())
            for shared in (0, 4)
        )

    def forward(self, x):
        x = self.embed(x)
        for layer in self.layers:
            x = x + (
                layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant)
            )
        return x


@cache
def meshes(degree, device):
    size = dist.get_world_size()
    grid = init_device_mesh(device, (size // degree, degree), mesh_dim_names=("dp", "ep"))
    return grid, init_device_mesh(device, (size,))


def shard(model, degree, device="cpu", wrap_experts=True, **options):
    grid, world = meshes(degree, device)
    expert_parallel(model, grid["ep"], **options)
    for layer in model.layers:
        if wrap_experts:
            fully_shard(layer.experts, mesh=grid["dp"])
        fully_shard(layer, mesh=world)
    return fully_shard(model, mesh=world)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu().clone()


def train(
    degree=None, steps=range(5), shares=None, save=None, load=None, device="cpu", options=None, **settings
):
    """Runs as one plain process without `degree`. `shares` are the ranks' token counts."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if degree else (0, 1)
    torch.manual_seed(1 if load else 0)
    model = Model(**settings).to(device, torch.float64 if device == "cpu" else torch.float32)
    if degree:
        shard(model, degree, device, **options or {})
    optimizer = torch.optim.AdamW(model.parameters(), 0.02, eps=1e-4, foreach=True)
    if load:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=load)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    record = {"losses": [], "norms": []}
    for step in steps:
        batch = torch.randn(TOKENS, H, generator=torch.Generator().manual_seed(step))
        x = batch.split(shares or TOKENS // size)[rank].to(device, model.embed.weight.dtype)
        out = model(x)
        loss = (out - x.roll(1, 1)).square().sum() * size / batch.numel() + aux_loss(model)
        loss.backward()
        if "out" not in record:
            record["out"] = whole(out)
            record |= {f"gradient of {name}": whole(p.grad) for name, p in model.named_parameters()}
        clip = clip_grad_norm_ if degree else nn.utils.clip_grad_norm_
        record["norms"].append(clip(model.parameters(), MAX_NORM).item())
        record["losses"].append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
        update_balance(model)
    if save:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.save(state, checkpoint_id=save)
    record |= {name: torch.tensor(record[name], dtype=torch.float64) for name in ("losses", "norms")}
    return record | {name: whole(value) for name, value in model.state_dict().items()}


def assert_same_run(records, want, tolerance=1e-6):
    assert want["norms"].min() > MAX_NORM, "the clip must bite"
    joint = {
        "out": torch.cat([record["out"] for record in records]),
        "losses": torch.stack([record["losses"] for record in records]).mean(0),
    }
    for record in records:
        for name, wanted in want.items():
            assert_close((record | joint)[name], wanted, tolerance, name)


@pytest.mark.parametrize(
    ("size", "degree", "options"),
    [(2, 2, {"wrap_experts": False}), (4, 4, {"chunks": 2}), (4, 2, {"rows_per_peer": TOKENS // 4})],
)
def test_outputs_gradients_and_five_steps_equal_one_process(ranks, size, degree, options):
    want = train()
    assert want["losses"][-1] < 0.95 * want["losses"][0]
    assert want["layers.0.router.selection_bias"].any()
    assert_same_run(ranks(size, train, degree, options=options), want)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_unequal_and_empty_ranks_with_either_activation_checkpointing(ranks, reentrant):
    records = ranks(4, train, 2, range(2), shares=[0, 15, 2, 7], reentrant=reentrant, options={"chunks": 2})
    assert_same_run(records, train(steps=range(2)))


@pytest.mark.gpu
def test_five_steps_on_the_gpu(ranks, cards):
    """Not over gloo, whose all-gather behind `full_tensor` does not take CUDA tensors."""
    records = ranks(cards, train, min(cards, 2), device="cuda", transport="nccl", options={"chunks": 2})
    assert_same_run(records, train(device="cuda"), 1e-4)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("degree", "experts"), [(4, 8), (2, 2), (2, 6)])
def test_a_checkpoint_from_four_ranks_resumes_on_two_and_on_one(ranks, tmp_path, degree, experts):
    """With 2 or 6 experts, FSDP cannot split a rank's experts evenly."""
    run = partial(train, experts=experts)
    ranks(4, run, degree, range(2), save=tmp_path / "four")
    run(steps=range(2), save=tmp_path / "one")
    later = partial(run, steps=range(2, 4))
    want = later(load=tmp_path / "one")
    assert_close(want["losses"], run(steps=range(4))["losses"][2:])
    assert_same_run([later(load=tmp_path / "four")], want)
    assert_same_run(ranks(2, later, 2, load=tmp_path / "four"), want)
    assert_same_run(ranks(4, later, degree, load=tmp_path / "one"), want)


def check_half_sharded_models():
    with pytest.raises(RuntimeError, match=r"call fully_shard\(layer.experts"):
        shard(Model(), 2, wrap_experts=False)(torch.randn(3, H))

    (grid, world), layer, model = meshes(2, "cpu"), MoELayer(H, 4, 4, 2), Model()
    expert_parallel(layer.experts, grid["ep"])
    with pytest.raises(RuntimeError, match="nothing averages their gradients"):
        fully_shard(layer, mesh=world)(torch.randn(3, H))

    for layer in expert_parallel(model, grid["ep"]).layers:
        fully_shard(layer.experts, mesh=grid["dp"])
    fully_shard(model, mesh=grid["dp"])(torch.randn(3, H)).sum().backward()
    with pytest.raises(ValueError, match=r"same ranks, got meshes of sizes \[2, 4\]"):
        clip_grad_norm_(model.parameters(), 1.0)


def test_gradients_that_would_miss_some_ranks_are_refused(ranks):
    ranks(4, check_half_sharded_models)


def check_mixed_precision():
    grid, world = meshes(2, "cpu")
    layer, seen = expert_parallel(MoELayer(H, 4, 4, 2), grid["ep"]), []
    fully_shard(layer.experts, mesh=grid["dp"], mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    fully_shard(layer, mesh=world)
    layer.router.register_forward_hook(lambda _, __, routing: seen.append(routing.weights))
    layer.experts.register_forward_hook(lambda _, arguments, __: seen.append(arguments[2]))
    out = layer(torch.randn(2, 5, H))
    assert out.dtype == torch.bfloat16
    assert seen[1].dtype == torch.float32
    assert torch.equal(*seen)
    out += 1  # it is no view, which FSDP's hook would not survive
    out.sum().backward()
    assert whole(layer.router.weight.grad).any()

    layer = expert_parallel(MoELayer(H, 4, 4, 2), world)
    fully_shard(layer, mesh=world, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    with pytest.raises(RuntimeError, match=r"no MixedPrecisionPolicy casts the experts: call fully_shard"):
        layer(torch.randn(5, H))


def test_a_mixed_precision_policy_leaves_the_routing_weights_in_float32(ranks):
    ranks(2, check_mixed_precision)


def initialise_from_meta(degree):
    with torch.device("meta"):
        model = shard(Model(), degree)
    assert all(parameter.is_meta for parameter in model.parameters())
    model.to_empty(device="cpu")
    for layer in model.layers:
        layer.reset_parameters()
    assert model.layers[0].experts.down_proj.to_local().shape == (2, H, 4)
    for name, parameter in model.layers.named_parameters():
        if parameter.dim() == 2 and not name.endswith("bias"):  # the routers and the shared expert
            assert len(whole(parameter).unique(dim=0)) == len(parameter), name
    return torch.cat([whole(layer.experts.down_proj) for layer in model.layers]), torch.rand(())


@pytest.mark.parametrize("degree", [4, 2])
def test_shards_made_on_the_meta_device_all_differ(ranks, degree):
    weights, next_draws = zip(*ranks(4, initialise_from_meta, degree), strict=True)
    assert len(weights[0].unique(dim=0)) == 16
    assert weights[0].std().item() == pytest.approx(0.5 / 3**0.5, rel=0.1)
    assert len(torch.stack(next_draws).unique()) == 1, "the ranks' generators must stay in step"


def run_the_manual(folder):
    page = (Path(__file__).parents[2] / "docs/parallelism.md").read_text(encoding="utf-8")
    code = "".join(re.findall(r"## (?:Train|Checkpoints)\n.*?```py\n(.*?)```", page, re.DOTALL))
    exec(code.replace('"checkpoint"', repr(str(folder))), names := {})
    return names["norm"].item()


@pytest.mark.skipif(torch.accelerator.is_available(), reason="the example would want a card for each rank")
def test_the_manual_s_example_trains(ranks, tmp_path):
    (norm,) = set(ranks(4, run_the_manual, tmp_path))
    assert 0 < norm < 100

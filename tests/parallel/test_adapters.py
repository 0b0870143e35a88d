"""Adapters on a model that FSDP2 or transformers has sharded. The `check_` functions run on every rank."""

import os
from importlib import import_module

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from moe_kernels.modules import MoELayer, lora
from moe_kernels.modules.lora.sharding import whole
from tests.oracle import assert_close
from tests.test_lora import attach_trained


def assert_same_gradients(model, reference):
    pairs = zip(*([p for p in m.parameters() if p.requires_grad] for m in (model, reference)), strict=True)
    for got, want in pairs:
        assert_close(whole(got.grad), want.grad, 1e-4)


def check_after_fsdp(folder):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(MoELayer(8, 6, 3, 2), MoELayer(8, 6, 3, 2))

    reference, model, x = attach_trained(make(), alpha=5), make(), torch.randn(2, 5, 8)
    lora.save(reference, path := folder / f"{dist.get_rank()}.pt")
    for module in (*model, model):
        fully_shard(module)
    lora.load(model, path)
    model(x[dist.get_rank()]).square().mean().backward()
    reference(x).square().mean().backward()
    assert_same_gradients(model, reference)
    lora.save(model, folder / "saved.pt")
    dist.barrier()
    torch.testing.assert_close(*(torch.load(p)["adapters"] for p in (folder / "saved.pt", path)))


def test_adapters_after_fully_shard_get_the_mean_gradient_and_are_saved_whole(ranks, tmp_path):
    ranks(2, check_after_fsdp, tmp_path)


def check_distributed_config(folder, sizes, with_peft):
    from transformers.distributed import DistributedConfig

    from tests.adapted import IDS, base, load_model, logits, on_experts, peft, trained

    rank, size = dist.get_rank(), dist.get_world_size()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    model, reference = load_model(folder / "base", distributed_config=DistributedConfig(**sizes)), base()
    if with_peft:
        model, reference = (
            trained(peft.get_peft_model(m, on_experts(target_modules=[]))) for m in (model, reference)
        )
        lora.accelerate(model)
    else:
        lora.save(attach_trained(reference, alpha=5), folder / f"{rank}.pt")
        lora.load(model, folder / f"{rank}.pt")
    ids = IDS.chunk(sizes.get("fsdp_size", 1))[rank // sizes.get("tp_size", 1)]
    model(ids, labels=ids).loss.backward()
    reference(IDS, labels=IDS).loss.backward()
    assert_same_gradients(model, reference)
    model.save_pretrained(folder / "saved", is_main_process=rank == 0)
    if rank == 0:
        saved = peft.PeftModel.from_pretrained(base(), folder / "saved")
        assert_close(logits(saved), logits(reference), 1e-4)


@pytest.mark.parametrize(
    ("sizes", "with_peft"),
    [
        ({"ep_size": 2, "fsdp_size": 2}, False),
        ({"ep_size": 2, "fsdp_size": 2}, True),
        ({"ep_size": 2, "tp_size": 2}, False),
    ],
    ids=str,
)
def test_adapters_under_transformers_distributed_config(sizes, with_peft, ranks, tmp_path):
    from tests.adapted import base

    if not hasattr(import_module("transformers.distributed").DistributedConfig, "ep_size"):
        pytest.skip("needs a transformers with ep_size")
    base().save_pretrained(tmp_path / "base")
    ranks(2, check_distributed_config, tmp_path, sizes, with_peft)

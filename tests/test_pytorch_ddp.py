"""DDP and FSDP over two CPU processes, against one process with the whole batch."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from moe_kernels.modules import MoELayer, lora
from tests.oracle import assert_close
from tests.parallel.ranks import Ranks


def check_ddp(layer, rank):
    """Each rank leaves other experts idle, expert 3 is idle on both, and in one step rank 1 has no tokens."""
    whole, wrapped = copy.deepcopy(layer), DistributedDataParallel(layer)
    for counts in ([5, 3], [4, 0], [2, 6]):
        xs = [torch.randn(count, 16) for count in counts]
        ids = [torch.tensor([0, 1 + r]).repeat(count, 1) for r, count in enumerate(counts)]
        layer.zero_grad()
        whole.zero_grad()
        wrapped(xs[rank], expert_ids=ids[rank]).square().sum().backward()
        (whole(torch.cat(xs), expert_ids=torch.cat(ids)).square().sum() / 2).backward()
        for (name, got), want in zip(layer.named_parameters(), whole.parameters(), strict=True):
            if got.requires_grad:
                assert_close(got.grad, want.grad, name=name)
                assert got.grad[:3].flatten(1).any(1).sum() >= 2
                assert not got.grad[3].any()


def check_adapters_under_fsdp(layer, path):
    layer.zero_grad()
    whole, x = copy.deepcopy(layer), torch.randn(5, 16)
    fully_shard(layer, mesh=init_device_mesh("cpu", (2,)))
    for model in (layer, whole):
        model(x).square().sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    lora.save(layer, path)
    dist.barrier()
    want = whole(x)
    torch.nn.init.zeros_(whole.experts.lora_up.b)
    lora.load(whole, path)
    assert_close(whole(x), want)


def check_adapters_under_flattening_fsdp(layer, path):
    """`FullyShardedDataParallel` keeps flat pieces of the parameters, which must not replace a good file."""
    plain = copy.deepcopy(layer)
    wrapped = FullyShardedDataParallel(layer, use_orig_params=True, device_id=torch.device("cpu"))
    with FullyShardedDataParallel.summon_full_params(wrapped):
        lora.save(wrapped, path)
    with pytest.raises(ValueError, match="summon_full_params"):
        lora.save(wrapped, path)
    want = plain.experts.lora_up.b.clone()
    torch.nn.init.zeros_(plain.experts.lora_up.b)
    lora.load(plain, path)
    assert torch.equal(plain.experts.lora_up.b, want)


def work(folder):
    rank = dist.get_rank()
    layer = MoELayer(16, 8, 4, 2)
    check_ddp(copy.deepcopy(layer), rank)
    lora.attach(layer, 2)
    for adapter in (layer.experts.lora_up, layer.experts.lora_down):
        torch.nn.init.normal_(adapter.b)
    check_ddp(copy.deepcopy(layer), rank)
    check_adapters_under_flattening_fsdp(copy.deepcopy(layer), folder / "flat.pt")
    check_adapters_under_fsdp(layer, folder / "adapters.pt")


def test_data_parallel_with_idle_experts_and_with_adapters(tmp_path):
    with Ranks() as ranks:
        ranks.context.set_forkserver_preload([__name__, "torch._dynamo"])
        ranks(2, work, tmp_path)

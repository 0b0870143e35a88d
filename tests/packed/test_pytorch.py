"""Packed experts under torch.compile, FSDP2 and distributed checkpoints."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from moe_kernels import PackedWeight
from moe_kernels.modules import MoELayer, lora, pack_experts
from tests.oracle import assert_close
from tests.parallel.ranks import Ranks


def adapted_layer(format, experts=4, device="cpu"):
    layer = MoELayer(32, 32, experts, top_k=2, device=device)
    pack_experts(layer, format)
    lora.attach(layer, 4)
    for parameter in layer.experts.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.2)
    return layer


def results(layer, forward, x):
    layer.zero_grad()
    x = x.clone().requires_grad_()
    (out := forward(x)).square().sum().backward()
    return [out, x.grad, *(p.grad for p in layer.parameters() if p.grad is not None)]


def test_a_checkpointed_layer_compiles_to_one_graph(device):
    layer = adapted_layer("nvfp4", device=device)

    def forward(x):
        ids = x[:, :4].topk(2).indices
        return checkpoint(layer.experts, x, ids, x[:, :2].sigmoid(), use_reentrant=False)

    compiled = torch.compile(
        forward, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    for tokens in (5, 9):
        x = torch.randn(tokens, 32, device=device)
        for got, want in zip(results(layer, compiled, x), results(layer, forward, x), strict=True):
            assert_close(got, want, 1e-5)


def _fully_sharded(folder):
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    layer, x = adapted_layer("int4"), torch.randn(6, 32).bfloat16()
    whole, other = copy.deepcopy(layer).bfloat16(), adapted_layer("int4")
    for model in (layer, other):
        fully_shard(
            model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16), reshard_after_forward=True
        )
    shard = layer.experts.down_proj.to_local()
    assert isinstance(shard, PackedWeight) and 2 * shard.nbytes == whole.experts.down_proj.nbytes
    dcp.save(layer.state_dict(), checkpoint_id=folder)
    dcp.load(state := other.state_dict(), checkpoint_id=folder)
    other.load_state_dict(state)
    for model in (layer, layer, other):
        for got, want in zip(results(model, model, x), results(whole, whole, x), strict=True):
            assert_close(got.full_tensor().bfloat16() if hasattr(got, "full_tensor") else got, want, 2e-2)
    with pytest.raises(ValueError, match="before it"):
        pack_experts(layer, "int4")
    with pytest.raises(ValueError, match="3 packed experts evenly among 2"):
        fully_shard(adapted_layer("nf4", 3), mesh=mesh)(x.float())


def test_fsdp2_shards_the_records_and_checkpoints_them(tmp_path):
    with Ranks() as ranks:
        ranks(2, _fully_sharded, tmp_path)

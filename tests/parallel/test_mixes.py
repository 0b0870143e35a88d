"""transformers models, adapters, packed experts and FP8 under expert parallelism, against one process."""

import copy
from dataclasses import dataclass, field, replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard

from moe_kernels.modules import MoELayer, expert_parallel, hf, lora, pack_experts
from moe_kernels.modules.lora.sharding import fill_
from moe_kernels.modules.shards import local
from tests.hf_models import VOCABULARY, causal_lm, experts_of, tiny_config, transformers
from tests.oracle import assert_close
from tests.parallel.test_training import meshes, whole

peft = pytest.importorskip("peft")

SEQUENCES = {
    2: [3, 1],
    4: [1, 2, 0, 1],
}  # for each rank; one with none runs a sequence that counts for nothing
LENGTH = 6


@dataclass(frozen=True)
class Mix:
    family: str = "qwen3_moe"
    sharded_load: bool = False
    packed: str | None = None
    adapters: str | None = None  # ours "before" or "after" sharding, "peft before" or "peft after"
    fp8: bool = False
    options: dict = field(default_factory=dict)


MIXES = {
    "a sharded load": Mix(sharded_load=True, options={"chunks": 2}),
    "transposed weights with biases, adapters first": Mix("gpt_oss", adapters="before"),
    "a packed load, then adapters, in FP8": Mix(
        sharded_load=True, packed="nf4", adapters="after", fp8=True, options={"chunks": 2}
    ),
    "PEFT over packed experts": Mix(
        packed="int4", adapters="peft before", options={"rows_per_peer": 3 * LENGTH}
    ),
    "PEFT after a sharded load, in FP8": Mix(sharded_load=True, adapters="peft after", fp8=True),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A pretrained checkpoint of each family."""
    root = tmp_path_factory.mktemp("pretrained")
    for family in {mix.family for mix in MIXES.values()}:
        torch.manual_seed(0)
        causal_lm(family).save_pretrained(root / family)
    return root


def with_peft(model):
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], target_parameters=["gate_up_proj", "down_proj"])
    lora.accelerate(model := peft.get_peft_model(model, config))
    return model


def build(mix, folders, degree=None):
    """Without `degree`, the same model in one process."""
    hf.register()
    grid, world = meshes(degree, "cpu") if degree else (None, None)
    path, settings = folders / mix.family, {"dtype": torch.float32}
    settings["experts_implementation"] = "moe_kernels_fp8" if mix.fp8 else "moe_kernels"
    if degree and mix.sharded_load:
        if mix.packed:
            model = hf.load_packed(path, mix.packed, mesh=grid["ep"], **settings)
        else:
            model = hf.load_sharded(path, grid["ep"], **settings)
        assert all(len(local(experts.down_proj)) == 4 // degree for experts in experts_of(model))
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(path, **settings)
        if mix.packed:
            pack_experts(model, mix.packed)

    layers = model.model.layers
    if mix.adapters == "before":
        lora.attach(model, 4)
    if mix.adapters == "peft before":
        model = with_peft(model)
    if degree:
        expert_parallel(model, grid["ep"], **mix.options)
    if mix.adapters == "after":
        lora.attach(model, 4)
    if mix.adapters == "peft after":
        model = with_peft(model)
    if degree:
        for layer, experts in zip(layers, experts_of(model), strict=True):
            if grid["dp"].size() > 1:
                fully_shard(experts, mesh=grid["dp"])
            fully_shard(layer, mesh=world)
        fully_shard(model, mesh=world)
    return model


def draw_adapters(model):
    for name, parameter in model.named_parameters():
        if "lora_" in name:  # half of them start as zeros, which would hide the other half's gradients
            torch.nn.init.normal_(parameter, std=0.1)


def run(mix, folders, degree=None, load=None, save=None):
    """The gradients and the logits of one pass."""
    model = build(mix, folders, degree)
    if load:
        dcp.load(state := get_model_state_dict(model), checkpoint_id=load)
        set_model_state_dict(model, state)
    else:
        draw_adapters(model)

    batch = torch.randint(1, VOCABULARY, (4, LENGTH), generator=torch.Generator().manual_seed(0))
    size = dist.get_world_size() if degree else 1
    mine = batch.split(SEQUENCES[size])[dist.get_rank()] if degree else batch
    logits = model(mine if len(mine) else batch[:1]).logits[: len(mine)]
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), mine.flatten(), reduction="sum") * size
    loss.backward()
    gradients = {name: whole(p.grad) for name, p in model.named_parameters() if p.requires_grad}
    if save:
        dcp.save(get_model_state_dict(model), checkpoint_id=save / "end")
    if mix.adapters in ("before", "after") and save:
        lora.save(model, save / "adapters.pt")
    return gradients | {"logits": logits.detach()}


def assert_same(records, want):
    logits = torch.cat([record["logits"] for record in records])
    assert any("experts" in name for name in want)
    for record in records:
        assert record.keys() == want.keys()
        for name, wanted in want.items():
            assert wanted.any(), name
            assert_close((record | {"logits": logits})[name], wanted, 1e-4, name)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", MIXES)
def test_a_mix_equals_one_process_and_reshards(ranks, folders, tmp_path, name):
    """The checkpoint goes from one process to 2 x 2 ranks, to 4, to 2 and back to one."""
    mix, start = MIXES[name], tmp_path / "1"
    want = run(mix, folders, save=start)
    checkpoint = start / "end"
    for size, degree in [(4, 2), (4, 4), (2, 2)]:
        folder = tmp_path / f"{size}-{degree}"
        assert_same(ranks(size, run, mix, folders, degree, checkpoint, folder), want)
        checkpoint = folder / "end"
        if mix.adapters in ("before", "after"):
            files = (torch.load(each / "adapters.pt")["adapters"] for each in (folder, start))
            torch.testing.assert_close(*files, rtol=0, atol=0)
    assert_same([run(mix, folders, load=checkpoint)], want)


def check_layer_with_empty_ranks(order, degree, **options):
    """Our own layer, since transformers' attention needs a token."""
    (grid, world), reference = meshes(degree, "cpu"), MoELayer(64, 64, 4, 2, precision="fp8")
    layer, x = copy.deepcopy(reference), torch.randn(7, 64)
    changes = {"pack": partial(pack_experts, format="mxfp4"), "adapt": partial(lora.attach, rank=4)}
    for change in changes.values():
        change(reference)
    changes["shard"] = partial(expert_parallel, mesh=grid["ep"], **options)
    for name in order:
        changes[name](layer)
    fully_shard(layer.experts, mesh=grid["dp"])
    fully_shard(layer, mesh=world)
    pairs = [
        pair for pair in zip(layer.parameters(), reference.parameters(), strict=True) if pair[1].requires_grad
    ]
    assert len(pairs) == 4
    for ours, theirs in pairs:
        fill_(ours, theirs.detach().normal_(std=0.1))

    mine = torch.arange(7).split({2: [0, 7], 4: [2, 0, 5, 0]}[world.size()])[world.get_rank()]
    out, want = layer(x[mine]), reference(x)
    (out.sum() * world.size() + want.sum()).backward()
    assert_close(out, want[mine], 1e-4)
    for ours, theirs in pairs:
        assert_close(whole(ours.grad), theirs.grad, 1e-4)


def test_adapters_over_packed_experts_in_fp8_take_any_order_and_empty_ranks(ranks):
    ranks(2, check_layer_with_empty_ranks, ["pack", "adapt", "shard"], 2)
    ranks(4, check_layer_with_empty_ranks, ["shard", "pack", "adapt"], 4, rows_per_peer=5)
    ranks(4, check_layer_with_empty_ranks, ["adapt", "shard", "pack"], 2, chunks=2)


def check_saved_adapters(mix, folders, folder):
    model, tokens = build(mix, folders, degree=2), torch.arange(LENGTH)[None]
    draw_adapters(model)
    with torch.no_grad():
        want = model(tokens).logits
    model.save_pretrained(folder, is_main_process=dist.get_rank() == 0)
    if dist.get_rank() == 0:
        lora.accelerate(
            saved := peft.PeftModel.from_pretrained(build(replace(mix, adapters=None), folders), folder)
        )
        assert_close(saved(tokens).logits, want, 1e-4)


@pytest.mark.parametrize("adapters", ["after", "peft before"])
def test_save_pretrained_writes_whole_adapters(ranks, folders, tmp_path, adapters):
    ranks(2, check_saved_adapters, Mix(sharded_load=True, packed="nf4", adapters=adapters), folders, tmp_path)


def check_save_pretrained(folders, folder):
    build(MIXES["a sharded load"], folders, degree=2).save_pretrained(folder / "qwen3_moe")


def test_save_pretrained_writes_the_whole_model(ranks, folders, tmp_path):
    ranks(4, check_save_pretrained, folders, tmp_path)
    torch.testing.assert_close(
        *(build(Mix(), each).state_dict() for each in (tmp_path, folders)), rtol=0, atol=0
    )


def check_meta_model(folders, checkpoint):
    config = tiny_config(transformers.CONFIG_MAPPING["qwen3_moe"])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    expert_parallel(model, meshes(2, "cpu")[1]).to_empty(device="cpu")
    model.init_weights()  # for the buffers that no checkpoint holds
    dcp.load(model.state_dict(), checkpoint_id=checkpoint)
    tokens = torch.arange(LENGTH)[None]
    assert_close(model(tokens).logits, build(Mix(), folders)(tokens).logits)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_transformers_model_starts_on_the_meta_device(ranks, folders, tmp_path):
    dcp.save(build(Mix(), folders).state_dict(), checkpoint_id=tmp_path)
    ranks(2, check_meta_model, folders, tmp_path)

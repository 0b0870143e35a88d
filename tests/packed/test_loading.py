"""`hf.load_packed` against the libraries that write each format."""

import json
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_kernels.modules.packing import pack_experts
from moe_kernels.quant.packed import PackedWeight, pack
from tests.hf_models import transformers
from tests.oracle import assert_close
from tests.packed import writers

hf = pytest.importorskip("moe_kernels.modules.hf")


def bits(tensor):
    return (tensor.dequantize() if isinstance(tensor, PackedWeight) else tensor).view(torch.int16)


def assert_same_bits(model, twin, format):
    got, want = dict(model.named_parameters()), dict(twin.named_parameters())
    assert got.keys() == want.keys()
    for name, weight in got.items():
        is_stack = name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        assert getattr(weight, "format", None) == (format if is_stack else None), name
        assert torch.equal(bits(weight), bits(want[name])), name


def load_dense(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("write", "family", "hidden", "width"),
    [
        (writers.fp8, "qwen3_moe", 256, 128),
        (writers.fp8, "deepseek_v3", 136, 200),  # the up matrix starts inside a block
        (writers.fp8_compressed, "mixtral", 128, 128),
        (writers.int4, "qwen3_moe", 64, 96),
        (writers.int4_by_128, "mixtral", 128, 128),
        (writers.nvfp4, "qwen3_moe", 48, 16),
        (writers.nvfp4_modelopt, "qwen3_moe", 48, 16),
        (writers.mxfp4, "qwen3_moe", 64, 32),
        (writers.mxfp4_gpt_oss, "gpt_oss", 96, 96),
        (writers.nf4, "qwen3_moe", 40, 24),  # blocks straddle the rows
        (writers.nf4_nested, "mixtral", 200, 96),
    ],
)
def test_a_checkpoint_gives_the_bits_that_its_library_reads(tmp_path, write, family, hidden, width):
    also = () if family == "gpt_oss" else ("o_proj",)
    folder = writers.save_packed(tmp_path, write, family, also, hidden=hidden, width=width)
    model = hf.load_packed(folder)
    assert_same_bits(model, load_dense(tmp_path / "dense"), write.__name__.split("_")[0])
    assert model.name_or_path == str(folder)


@pytest.mark.parametrize(("write", "columns"), [(writers.fp8, 200), (writers.nf4, 100)])
def test_pack_rounds_as_the_library_does(write, columns):
    weight = torch.randn(130, columns).bfloat16()
    assert torch.equal(pack(weight[None], write.__name__).dequantize()[0], write(weight)[1])


@pytest.mark.parametrize(
    ("family", "format"), [("mixtral", "nvfp4"), ("gpt_oss", "nf4"), ("granitemoe", "fp8")]
)
def test_packing_while_loading_equals_packing_afterwards_and_both_save(tmp_path, family, format):
    writers.save_dense(tmp_path, family).save_pretrained(tmp_path / "shards", max_shard_size="40KB")
    model, twin = hf.load_packed(tmp_path / "shards", format), load_dense(tmp_path)
    pack_experts(twin, format)
    assert_same_bits(model, twin, format)
    for index, saved in enumerate([model, twin]):
        assert saved.config._experts_implementation == "moe_kernels"
        saved.save_pretrained(tmp_path / str(index))
        assert_same_bits(hf.load_packed(tmp_path / str(index)), twin, format)


def test_dense_experts_are_held_one_at_a_time(tmp_path, monkeypatch):
    from moe_kernels.modules.integrations.transformers.checkpoint import Checkpoint

    writers.save_dense(tmp_path)
    held, counts, read = [], [], Checkpoint._read

    def watch(self, files, key):
        tensor = read(self, files, key)
        if "experts" in key:
            held.append(weakref.ref(tensor))
            counts.append(sum(ref() is not None for ref in held))
        return tensor

    monkeypatch.setattr(Checkpoint, "_read", watch)
    hf.load_packed(tmp_path, "nf4")
    assert (len(counts), max(counts)) == (24, 2)  # a gate and its up


def test_the_device_map_counts_the_experts_as_packed(tmp_path):
    dense = writers.save_dense(tmp_path, width=2048).get_memory_footprint()
    options = {"device_map": "auto", "max_memory": {"cpu": dense * 3 // 4}}
    assert hf.load_packed(tmp_path, "nf4", **options).device.type == "cpu"
    with pytest.raises(ValueError, match="offloads"):
        hf.load_packed(tmp_path, "nf4", **options | {"max_memory": {"cpu": dense // 5}})


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("write", "family", "format"),
    [(writers.fp8, "qwen3_moe", None), (writers.mxfp4_gpt_oss, "gpt_oss", None), (None, "mixtral", "nf4")],
)
def test_a_model_loaded_onto_a_card_equals_one_on_the_cpu(tmp_path, write, family, format):
    if write is None:
        writers.save_dense(tmp_path, family, hidden=128, width=128)
    folder = writers.save_packed(tmp_path, write, family, hidden=128, width=128) if write else tmp_path
    there, here = (hf.load_packed(folder, format, device_map=device) for device in ("cuda", "cpu"))
    for got, want in zip(there.parameters(), here.parameters(), strict=True):
        assert got.is_cuda and type(got) is type(want)
        assert torch.equal(bits(got).cpu(), bits(want))
    inputs = torch.randn(80, 128, dtype=torch.bfloat16), torch.randint(2, (80, 2)), torch.rand(80, 2)
    got, want = (
        model.model.layers[-1].mlp.experts(*(t.to(model.device) for t in inputs)) for model in (there, here)
    )
    assert_close(got.cpu(), want, 1e-2)


def test_bitsandbytes_takes_the_dense_layers(tmp_path):
    bnb = pytest.importorskip("bitsandbytes")
    folder = writers.save_packed(tmp_path, writers.fp8, also=("q_proj",))
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = hf.load_packed(folder, quantization_config=config, device_map="cpu")
    layer, twin = model.model.layers[1], load_dense(tmp_path / "dense").model.layers[1]
    assert model.is_loaded_in_4bit and isinstance(layer.self_attn.q_proj, bnb.nn.Linear4bit)
    assert torch.equal(
        layer.self_attn.q_proj.weight.data, writers.nf4(twin.self_attn.q_proj.weight.data)[0][""]
    )
    assert torch.equal(layer.mlp.experts.down_proj.dequantize(), twin.mlp.experts.down_proj)
    model.save_pretrained(tmp_path / "again")
    assert hf.load_packed(tmp_path / "again").model.layers[1].mlp.experts.down_proj.format == "fp8"


UP = "model.layers.1.mlp.experts.2.up_proj.weight"


def weights_of(config):
    return config["config_groups"]["group_0"]["weights"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda config, tensors: config.update(quant_method="gptq"), "quant_method 'gptq'"),
        (lambda config, tensors: config.update(quant_method="fp8", weight_block_size=[1, 32]), r"\[1, 32\]"),
        (lambda config, tensors: config.update(format="marlin-24"), "marlin-24"),
        (lambda config, tensors: config.update(transform_config={"u": "hadamard"}), "transform_config"),
        (lambda config, tensors: weights_of(config).update(symmetric=False), "symmetric=False"),
        (lambda config, tensors: weights_of(config).update(num_bits=8), "num_bits=8"),
        (lambda config, tensors: weights_of(config).update(group_size=64), "group_size"),
        (lambda config, tensors: config.clear(), "gate_up_proj is"),
        (lambda config, tensors: tensors.update({UP + "_g_idx": torch.ones(1)}), "weight_g_idx"),
        (lambda config, tensors: tensors.pop(UP + "_scale"), r"layers\.1\.mlp\.experts\.gate_up_proj"),
        (lambda config, tensors: tensors.update({UP + "_scale": torch.ones(3, 2)}), "cannot read " + UP),
        (lambda config, tensors: tensors.pop("model.norm.weight"), r"lacks 1 .* model\.norm\.weight"),
    ],
)
def test_what_is_unknown_or_missing_is_refused_by_name(tmp_path, int4_checkpoint, damage, message):
    config = json.loads((int4_checkpoint / "config.json").read_text())
    tensors = load_file(int4_checkpoint / "model.safetensors")
    damage(config["quantization_config"], tensors)
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        hf.load_packed(tmp_path)


def test_a_format_is_needed_for_dense_experts_and_must_match_packed_ones(int4_checkpoint):
    with pytest.raises(ValueError, match="name a format"):
        hf.load_packed(int4_checkpoint.parent / "dense")
    with pytest.raises(ValueError, match="stored as int4"):
        hf.load_packed(int4_checkpoint, "nf4")
    assert (
        hf.load_packed(int4_checkpoint, "int4", dtype=torch.float32, use_cache=False).dtype == torch.float32
    )


@pytest.fixture(scope="module")
def int4_checkpoint(tmp_path_factory):
    return writers.save_packed(tmp_path_factory.mktemp("int4"), writers.int4)

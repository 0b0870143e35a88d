"""The decoder, and the published models' recipes."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from moe_kernels.recipes.decoder import Decoder
from moe_kernels.recipes.sizes import measure
from tests.oracle import assert_close
from tests.recipes.runs import command, recipe, records

# name -> (routed experts' parameters, the released weights' total, what the recipe's notes say we lack of it)
PUBLISHED = {
    "mixtral-8x7b": (45_097_156_608, 46_702_792_704, 0),
    "olmoe-1b-7b": (6_442_450_944, 6_919_161_856, 16 * 2 * 2048),  # the query and key norms
    "qwen3-30b-a3b": (28_991_029_248, 30_532_122_624, 48 * 2 * 128),  # likewise
    "gpt-oss-20b": (19_116_933_120, 20_914_757_184, 24 * (64 + 80 * 64 + 2880)),  # sinks and attention biases
    "deepseek-v3": (653_908_770_816, 671_026_404_352, 61 * (187_107_328 - 249_561_088)),  # latent attention
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_parameter_counts_are_the_published_ones(name):
    experts, total, lacking = PUBLISHED[name]
    sizes = measure(recipe(name))
    assert (sizes.experts, sizes.total + lacking) == (experts, total)


def test_active_parameters_are_the_published_ones():
    assert measure(recipe("mixtral-8x7b")).active == 12_879_925_248


def test_switch_has_the_experts_of_switch_base_128():
    sizes = measure(recipe("switch"))
    assert sizes.experts == 12 * 128 * 2 * 768 * 3072
    assert round(sizes.total / 1e9, 1) == 7.4


@pytest.mark.parametrize("name", [*PUBLISHED, "switch"])
def test_a_scaled_recipe_keeps_its_routing_and_learns(name, tmp_path, no_picture):
    full = recipe(name)
    for scale, most in (("gpu", 1.25e9), ("cpu", 1e7)):
        small = recipe(name, scale)
        assert small.router == full.router
        assert (small.moe.num_experts, small.moe.top_k) == (full.moe.num_experts, full.moe.top_k)
        assert measure(small).total < most
    brief = "--steps 4 --train.warmup_steps 0 --train.batch_size 2 --log.eval_batches 1 --log.sample_length 0"
    assert command(name, "--scale", "cpu", "--out", tmp_path, *brief.split()) == 0
    found = records(tmp_path)
    assert found[-1]["held_out_loss"] < found[0]["loss"] - 0.2


def test_the_flop_count_is_pytorchs():
    chosen = recipe(model__dense_layers=1)
    tokens = torch.randint(256, (3, chosen.train.seq_len))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        Decoder(chosen)(tokens).sum().backward()
    assert measure(chosen).flops == pytest.approx(counter.get_total_flops() / tokens.numel(), rel=0.02)


def test_the_decoder_is_transformers_mixtral():
    transformers = pytest.importorskip("transformers")
    ours = Decoder(recipe(moe__shared_ffn_size=0, model__rope_base=1e6)).eval()
    sizes = {"vocab_size": 256, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 4}
    config = transformers.MixtralConfig(**sizes, **heads, experts_implementation="eager")
    theirs = transformers.MixtralForCausalLM(config).eval()
    weights = [ours.embedding.weight]
    for block in ours.blocks:
        weights += [*block.attention.qkv.weight.split([16, 8, 8]), block.attention.out.weight]
        weights += [*block.ffn.parameters(), block.attention_norm.weight, block.ffn_norm.weight]
    for parameter, weight in zip(
        theirs.parameters(), [*weights, ours.norm.weight, ours.head.weight], strict=True
    ):
        parameter.data = weight.detach()
    tokens = torch.randint(256, (2, 12))
    assert_close(ours(tokens), theirs(tokens).logits, 1e-5)

"""The decoder, and the published models' recipes."""

from importlib import import_module

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from moe_kernels.modules import aux_loss
from moe_kernels.recipes.decoder import Decoder
from moe_kernels.recipes.sizes import measure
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


@pytest.mark.parametrize(
    ("name", "model_type", "coefficient"),
    [
        ("mixtral-8x7b", "mixtral", 0.02),
        ("qwen3-30b-a3b", "qwen3_moe", 0.001),
        ("gpt-oss-20b", "gpt_oss", 0.001),
        ("olmoe-1b-7b", "olmoe", 0.01),
    ],
)
def test_the_balance_loss_has_its_published_strength(name, model_type, coefficient):
    """With the same logits in every layer, transformers' pooling of the layers makes no difference."""
    theirs = import_module(f"transformers.models.{model_type}.modeling_{model_type}").load_balancing_loss_func
    chosen = recipe(name, "cpu", router__z_loss=0.0, model__layers=3, model__hidden_size=8)
    model, x = Decoder(chosen), torch.randn(40, 8)
    for block in model.blocks:
        block.ffn.router.load_state_dict(model.blocks[0].ffn.router.state_dict())
    logits = tuple(block.ffn.router(x).logits for block in model.blocks)
    wanted = coefficient * theirs(logits, chosen.moe.num_experts, chosen.moe.top_k)
    assert aux_loss(model).item() == pytest.approx(wanted.item(), rel=1e-4)


@pytest.mark.parametrize("name", ["tiny", "deepseek-v3", "switch"])
def test_the_dense_baseline_has_the_active_parameters_without_the_routers(name):
    chosen = recipe(name)
    routers = len(chosen.model.moe_blocks) * chosen.moe.num_experts * chosen.model.hidden_size
    dense = measure(recipe(name, model__dense=True))
    assert (dense.total, dense.experts) == (measure(chosen).active - routers, 0)


def test_the_initial_scale_reaches_every_matrix():
    for name, parameter in Decoder(recipe("tiny", model__init_std=0.006, moe__bias=True)).named_parameters():
        if name.endswith(("bias", "norm.weight")):
            assert parameter.unique().tolist() == [name.endswith("weight")]
        else:
            assert parameter.std().item() == pytest.approx(0.006, rel=0.1), name

"""The override against torchtitan's own experts. The `check_` functions run on every rank."""

import copy
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from tests.oracle import assert_close

pytest.importorskip("torchtitan")

import torch_remat as remat
from torchtitan.config import derive
from torchtitan.config.configurable import Configurable
from torchtitan.config.override import OverrideConfig, apply_overrides, parse_cli_imports
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import parallelism_context
from torchtitan.models.common import activation
from torchtitan.models.common.config_utils import make_routed_experts_config
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.nn_modules import RMSNorm

from benchmarks import titan

H, I, E, K = 64, 32, 8, 2  # noqa: E741
OVERRIDE = "moe_kernels.modules.integrations.torchtitan.fused_experts"
TOLERANCE = 1.5e-2  # torchtitan computes in bfloat16, and rounds more often than the fused step


@dataclass(kw_only=True, slots=True)
class Root(Configurable.Config):
    module: Configurable.Config


def experts_config(parallel=False, **changes):
    sizes = {"dim": H, "hidden_dim": I, "num_experts": E, "top_k": K}
    return replace(make_routed_experts_config(**sizes, param_init={}, enable_ep=parallel), **changes)


def overridden(config, argument=OVERRIDE):
    """What `--override argument` does to the config."""
    root = Root(module=copy.deepcopy(config))
    apply_overrides(OverrideConfig(imports=parse_cli_imports([argument])), root)
    return root.module


def build_both(config, device, argument=OVERRIDE):
    theirs, ours = config.build().to(device), overridden(config, argument).build().to(device)
    assert type(ours).__name__ == "FusedRoutedExperts"
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


def step(experts, device, seed=0, tokens=24, experts_used=E - 1, call=None):
    """The result and all gradients. The last expert stays idle."""
    torch.manual_seed(seed)
    x, d_out = torch.randn(2, tokens, H, device=device)
    scores, ids = torch.rand(tokens, experts_used, device=device).topk(K)
    counts = ids.flatten().bincount(minlength=E)
    out = (experts if call is None else call)(x.requires_grad_(), scores.requires_grad_(), ids, counts)
    out.backward(d_out)
    return {"out": out, "x": x.grad, "scores": scores.grad} | {
        n: p.grad for n, p in experts.named_parameters()
    }


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name in want:
        assert_close(got[name], want[name], TOLERANCE, name)


VARIANTS = {
    "swiglu": {},
    "clamped": {"activation_fn": activation.ClampedSwiGLU.Config(swiglu_limit=30.0)},
    "a gate that runs unfused": {"activation_fn": activation.SiTUGLU.Config(beta=2.0)},
    "a norm after the experts": {"output_postprocess": RMSNorm.Config(normalized_shape=H)},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_results_and_gradients_equal_torchtitan_s(variant, device):
    theirs, ours = build_both(experts_config(**VARIANTS[variant]), device)
    assert_same(step(ours, device), step(theirs, device))


def models(family):
    nightly = dict.fromkeys(["analyze_pipeline_activation_liveness", "PipelineStageInfo"], object)
    with mock.patch.multiple(
        "torch.distributed.pipelining", create=True, **nightly
    ):  # imported, and not used
        return import_module(f"torchtitan.models.{family}")


def test_gpt_oss_s_biases_are_added(device):
    config, biased = experts_config(**VARIANTS["clamped"]), models("gpt_oss").moe.GptOssGroupedLinear.Config
    config = replace(config, w13=derive(config.w13, biased), w2=derive(config.w2, biased))
    theirs, ours = build_both(config, device)
    assert_same(got := step(ours, device), step(theirs, device))
    assert {"w13.bias", "w2.bias"} < got.keys()


def test_options_come_from_the_command_line(device):
    theirs, ours = build_both(experts_config(), device, OVERRIDE + '={"low_memory": true}')
    assert ours.low_memory
    assert_same(step(ours, device), step(theirs, device))


@pytest.mark.parametrize("recompute", [["*w13.*"], []])
def test_the_step_follows_the_policy_for_recomputation(recompute, device):
    theirs, ours = build_both(experts_config(), device)
    ours.configure_remat_regions(["*"], recompute)
    with mock.patch.object(ours, "on_sorted", wraps=ours.on_sorted) as on_sorted:
        got = step(ours, device, call=remat.checkpoint(region_name="block")(ours.forward))
    assert on_sorted.call_count == 1 + len(recompute)
    assert_same(got, step(theirs, device))


@pytest.mark.filterwarnings("ignore:.*slower reference back end")
def test_fp8_is_near_torchtitan_s_bfloat16(device):
    theirs, ours = build_both(experts_config(), device, OVERRIDE + '={"precision": "fp8"}')
    got, want = step(ours, device), step(theirs, device)
    for name in want:
        assert 0.02 < (got[name] - want[name]).norm() / want[name].norm() < 0.12, name


def test_it_compiles_to_one_graph(device):
    theirs, ours = build_both(experts_config(), device)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_same(step(ours, device, call=compiled), step(theirs, device))


def test_a_linear_with_a_forward_of_its_own_is_refused():
    class Adapted(GroupedLinear):
        @dataclass(kw_only=True, slots=True)
        class Config(GroupedLinear.Config):
            pass

    config = experts_config(w2=Adapted.Config(group_size=E, in_features=I, out_features=H))
    with pytest.raises(TypeError, match=r"plain grouped linears, got .*Adapted"):
        overridden(config).build()


@cache
def two_expert_ranks():
    degrees = {"dp_replicate": 1, "dp_shard": 2, "cp": 1, "tp": 1, "pp": 1, "ep": 2}
    context = parallelism_context.ParallelismContext(**degrees, world_size=2, enable_sequence_parallel=False)
    with mock.patch.object(parallelism_context, "device_type", "cpu"):
        context.build_mesh()
    return context


def uneven_all_to_all(outputs, inputs, group=None, async_op=False):
    """Gloo takes uneven sizes only in one tensor, and torchtitan sends a list."""
    received, sent = ([len(tensor) for tensor in tensors] for tensors in (outputs, inputs))
    dist.all_to_all_single(out := torch.cat(outputs), torch.cat(inputs), received, sent, group)
    for output, part in zip(outputs, out.split(received), strict=True):
        output.copy_(part)


@mock.patch.object(dist, "all_to_all", uneven_all_to_all)
def check_expert_parallelism(experts_used):
    context, results = two_expert_ranks(), []
    for experts in build_both(experts_config(parallel=True), "cpu"):
        experts._parallelize(context)
        assert len(experts.w2.weight) == E // 2
        with context.activate_spmd():
            results.append(step(experts, "cpu", dist.get_rank(), 24 + dist.get_rank(), experts_used))
    assert_same(*reversed(results))


@pytest.mark.parametrize("experts_used", [E, E // 2], ids=["both ranks work", "one rank gets no rows"])
def test_its_expert_parallelism_gives_the_same(ranks, experts_used):
    ranks(2, check_expert_parallelism, experts_used)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_checkpoints_go_both_ways(tmp_path):
    builders = experts_config().build, overridden(experts_config()).build
    for number, (save, load) in enumerate([builders, reversed(builders)]):
        saved, loaded = save(), load()
        for parameter in saved.parameters():
            torch.nn.init.normal_(parameter)
        dcp.save(saved.state_dict(), checkpoint_id=tmp_path / str(number))
        dcp.load(loaded.state_dict(), checkpoint_id=tmp_path / str(number))
        torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "flavor"), [("qwen3", "30B-A3B"), ("deepseek_v3", "16B"), ("gpt_oss", "20b")]
)
def test_the_override_takes_a_whole_model_and_keeps_its_state_dict(family, flavor):
    config = models(family).build_model_config(flavor, parallelism=ParallelismConfig())
    with torch.device("meta"):
        theirs, ours = config.build(), overridden(config).build()
    kinds = {type(module).__name__ for module in ours.modules() if isinstance(module, RoutedExperts)}
    assert kinds == {"FusedRoutedExperts"}
    shapes = [{name: value.shape for name, value in model.state_dict().items()} for model in (ours, theirs)]
    assert shapes[0] == shapes[1]


def test_the_benchmark_compares_like_with_like(capsys):
    with torch.compiler.set_stance("force_eager"):
        titan.main(["--shrink", "64", "--seconds", "0.001", "--rounds", "1"])
    assert [line.split(",")[0].split(":")[0] for line in capsys.readouterr().out.splitlines()] == [
        "torchtitan",
        "torchtitan",
        "moe_kernels",
    ]

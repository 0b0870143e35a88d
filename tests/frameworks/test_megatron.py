"""`FusedExperts` against `SequentialMLP` in Megatron's layer. The `check_` functions run on every rank."""

# ruff: noqa: E402

import re
import typing
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import typing_extensions

from tests.oracle import assert_close

vars(typing).setdefault("override", typing_extensions.override)  # all that Megatron needs here of Python 3.12
pytest.importorskip("megatron.core")

from megatron.core import dist_checkpointing, parallel_state
from megatron.core.activations import squared_relu
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    model_parallel_cuda_manual_seed,
)
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules

from moe_kernels.modules.integrations.megatron import FusedExperts

H, I, E = 32, 16, 4  # noqa: E741
THEIRS = partial(SequentialMLP, submodules=MLPSubmodules(ColumnParallelLinear, RowParallelLinear))


def on_gpu():
    return dist.get_backend() == "nccl"


@contextmanager
def megatron(expert=1, tensor=1):
    """Its process groups. On a CPU, also stand-ins for the few CUDA calls that it makes regardless."""
    stubs = {
        "current_device": lambda: "cpu",
        "synchronize": lambda: None,
        "Stream": mock.Mock,
        "current_stream": mock.Mock,
        "stream": nullcontext,
        "is_current_stream_capturing": bool,
    }
    with (
        nullcontext() if on_gpu() else mock.patch.multiple(torch.cuda, **stubs),
        torch.compiler.set_stance("force_eager"),
    ):
        parallel_state.initialize_model_parallel(
            expert_model_parallel_size=expert, expert_tensor_parallel_size=tensor
        )
        if on_gpu():
            model_parallel_cuda_manual_seed(0)
        try:
            yield
        finally:
            parallel_state.destroy_model_parallel()


def configure(seed=0, **settings):
    """A config for the present process groups. It seeds the generators too."""
    sizes = {"hidden_size": H, "moe_ffn_hidden_size": I, "num_moe_experts": E, "num_attention_heads": 2}
    defaults = {
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "add_bias_linear": False,
        "init_method_std": 0.2,
    }
    torch.manual_seed(seed)
    if on_gpu():
        model_parallel_cuda_manual_seed(seed)
    return TransformerConfig(
        **sizes | defaults | settings,
        num_layers=1,
        use_cpu_initialization=not on_gpu(),
        moe_token_dispatcher_type="alltoall" if on_gpu() else "allgather",
        expert_model_parallel_size=parallel_state.get_expert_model_parallel_world_size(),
        expert_tensor_parallel_size=parallel_state.get_expert_tensor_parallel_world_size(),
    )


def build(experts, seed=0, late=None, **settings):
    """`late` holds settings that Megatron's own checks allow only with Apex or TransformerEngine."""
    vars(config := configure(seed, **settings)).update(late or {})
    groups = ProcessGroupCollection.use_mpu_process_groups()
    layer = MoELayer(config, MoESubmodules(experts=experts), layer_number=1, pg_collection=groups)
    for name, parameter in layer.experts.named_parameters():
        if name.endswith("bias"):
            parameter.data[:] = torch.linspace(-1, 1, parameter.shape[-1])
    return layer.cuda() if on_gpu() else layer


def stacked(layer, read=lambda parameter: parameter):
    """What `read` gives for each parameter, under `FusedExperts`' names."""
    found = {}
    for name, parameter in layer.named_parameters():
        if ".local_experts." in name:
            found.setdefault(re.sub(r"local_experts\.\d+\.", "", name), []).append(read(parameter))
        else:
            found[name] = read(parameter)
    return {name: torch.stack(value) if isinstance(value, list) else value for name, value in found.items()}


def step(layer, seed=0):
    weight = next(layer.parameters())
    torch.manual_seed(100 * seed + dist.get_rank())
    x, d_out = torch.randn(2, 12, 2, H).to(weight)
    out, _ = layer(x.requires_grad_())
    out.backward(d_out)
    return {"out": out, "x": x.grad}


def assert_same(got, want, tolerance=1e-5):
    assert got.keys() == want.keys()
    for name in want:
        assert_close(got[name], want[name], tolerance, name)


VARIANTS = {
    "swiglu": {},
    "a clamped gate": {
        "activation_func": quick_gelu,
        "activation_func_clamp_value": 1.0,
        "glu_linear_offset": 1.0,
    },
    "an offset without a clamp": {"glu_linear_offset": 0.5},
    "squared relu": {"gated_linear_unit": False, "activation_func": squared_relu},
    "a gate that runs unfused": {"activation_func": torch.tanh},
    "weights on the input": {
        "moe_apply_probs_on_input": True,
        "moe_router_topk": 1,
        "moe_router_pre_softmax": True,
    },
}


def check_layer(variants, **degrees):
    with megatron(**degrees):
        for settings in variants:
            theirs, ours = build(THEIRS, **settings), build(FusedExperts, **settings)
            torch.testing.assert_close(
                stacked(ours), stacked(theirs), rtol=0, atol=0
            )  # one seed gives the same weights
            assert_same(step(ours), step(theirs))
            assert_same(*(stacked(layer, lambda p: p.grad) for layer in (ours, theirs)))
            marks = [
                {
                    (p.allreduce, p.tensor_model_parallel)
                    for n, p in m.experts.named_parameters()
                    if "weight" in n
                }
                for m in (ours, theirs)
            ]
            assert marks[0] == marks[1]


def test_results_and_gradients_equal_megatron_s(ranks):
    ranks(1, check_layer, list(VARIANTS.values()))


def test_its_expert_parallelism_gives_the_same(ranks):
    """With biases too, on which `SequentialMLP`'s own backward fails without expert parallelism."""
    ranks(2, check_layer, [{}, {"add_bias_linear": True}], expert=2)


def test_its_tensor_parallelism_gives_the_same(ranks):
    ranks(2, check_layer, [{}, VARIANTS["squared relu"]], tensor=2)


def main_grads(experts, delay=False, **late):
    """Of two micro-batches in bfloat16 under Megatron's DDP, with the reduction started from its hooks."""
    layer = build(experts, bf16=True, params_dtype=torch.bfloat16, late=late | {"delay_wgrad_compute": delay})
    settings = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, overlap_grad_reduce=True, delay_wgrad_compute=delay
    )
    model = DistributedDataParallel(layer.config, settings, layer)
    for seed in range(4):  # two steps, since DDP starts no reduction early in the first
        if seed == 2:
            model.finish_grad_sync()
            model.zero_grad_buffer()
        with nullcontext() if seed % 2 else model.no_sync():
            before = [p.main_grad.clone() for p in layer.experts.parameters()]
            step(model, seed)
            if delay:
                assert all(map(torch.equal, before, (p.main_grad for p in layer.experts.parameters())))
                layer.backward_dw()
        assert all(parameter.grad is None for parameter in layer.parameters())
    model.finish_grad_sync()
    return stacked(layer, lambda p: p.main_grad)


def check_main_grad():
    with megatron():
        want = main_grads(THEIRS)
        for options in ({}, {"gradient_accumulation_fusion": True}, {"delay": True}):
            got = main_grads(FusedExperts, **options)
            assert_same(got, want, 2e-2)
        low = main_grads(partial(FusedExperts, low_memory=True), gradient_accumulation_fusion=True)
        assert_same(low, want, 2e-2)


def test_gradients_reach_main_grad_at_once_or_in_backward_dw(ranks):
    ranks(2, check_main_grad)


def check_float32_accumulation():
    with megatron():
        layer = build(
            FusedExperts, bf16=True, params_dtype=torch.bfloat16, late={"gradient_accumulation_fusion": True}
        )
        for parameter in layer.experts.parameters():
            parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)
        step(layer)
        for parameter in layer.experts.parameters():
            assert parameter.grad is None
            assert (parameter.main_grad != parameter.main_grad.bfloat16()).float().mean() > 0.9


def test_main_grad_is_never_rounded_to_bfloat16(ranks):
    ranks(1, check_float32_accumulation)


def check_checkpoint(folder, first, second, by_expert, gated):
    """Megatron's experts save under one layout, ours load and save under another, and Megatron's load."""
    settings = {"gated_linear_unit": gated, "add_bias_linear": "tensor" not in first | second}

    def entries(layer):
        return layer.experts.sharded_state_dict("mlp.", ((0, 0, 1),), {"singleton_local_shards": by_expert})

    def save(layer, name):
        (folder / name).mkdir(exist_ok=True)
        dist_checkpointing.save(entries(layer), folder / name)

    def load(experts, name):
        layer = build(experts, seed=9, **settings)
        state = dist_checkpointing.load(entries(layer), folder / name, strict="raise_all")
        layer.experts.load_state_dict({key.removeprefix("mlp."): state[key] for key in entries(layer)})
        return layer

    with megatron(**first):
        original = build(THEIRS, seed=dist.get_rank() if first else 0, **settings)
        save(original, "theirs")
    with megatron(**second):
        ours = load(FusedExperts, "theirs")
        torch.testing.assert_close(stacked(ours), stacked(load(THEIRS, "theirs")), rtol=0, atol=0)
        save(ours, "ours")
    with megatron(**first):
        returned = load(THEIRS, "ours")
    torch.testing.assert_close(*(list(m.experts.parameters()) for m in (returned, original)), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("first", "second", "by_expert", "gated"),
    [
        ({"expert": 2}, {"tensor": 2}, False, True),
        ({"tensor": 2}, {"expert": 2}, True, True),
        ({}, {"expert": 2}, False, False),
    ],
)
def test_checkpoints_go_both_ways_and_reshard(ranks, tmp_path, first, second, by_expert, gated):
    ranks(2, check_checkpoint, tmp_path, first, second, by_expert, gated)


def check_gpt_model(folder):
    page = (Path(__file__).parents[2] / "docs/frameworks.md").read_text(encoding="utf-8")
    specs = [get_gpt_layer_local_spec(num_experts=E) for _ in range(2)]
    exec(re.findall(r"```py\n(.*?)```", page, re.DOTALL)[0], {"layer_spec": specs[1]})
    device, results = "cuda" if on_gpu() else "cpu", []
    tokens = torch.arange(12, device=device).view(2, 6).roll(dist.get_rank())
    mask = torch.ones(1, 1, 6, 6, dtype=torch.bool, device=device).triu(1)
    no_cuda_generator = mock.patch("megatron.core.tensor_parallel.get_cuda_rng_tracker")  # for dropout
    with megatron(expert=dist.get_world_size()), no_cuda_generator:
        theirs, ours = (
            GPTModel(configure(seed, hidden_dropout=0, attention_dropout=0), spec, 16, 12).to(device)
            for seed, spec in enumerate(specs)
        )
        assert isinstance(ours.decoder.layers[0].mlp.experts, FusedExperts)
        dist_checkpointing.save(theirs.sharded_state_dict(), folder)
        ours.load_state_dict(dist_checkpointing.load(ours.sharded_state_dict(), folder, strict="raise_all"))
        for model in (ours, theirs):
            (logits := model(tokens, tokens, mask)).square().mean().backward()
            results.append({"logits": logits} | stacked(model, lambda p: p.grad))
    assert_same(*results, 1e-4)


def test_the_manual_s_spec_gives_a_gpt_model_that_opens_megatron_s_checkpoint(ranks, tmp_path):
    ranks(2, check_gpt_model, tmp_path)


def check_fp8():
    with megatron():
        with pytest.raises(ValueError, match="give FusedExperts precision='fp8'"):
            build(FusedExperts, late={"fp8": "e4m3"})
        got, want = step(build(partial(FusedExperts, precision="fp8"))), step(build(THEIRS))
    for name in want:
        assert 0.02 < (got[name] - want[name]).norm() / want[name].norm() < 0.12, name


def test_fp8_is_our_recipe_and_near_megatron_s_float32(ranks):
    ranks(1, check_fp8)


def check_refusal():
    with megatron(), pytest.raises(ValueError, match="does not support moe_mlp_glu_interleave_size=32"):
        build(FusedExperts, late={"moe_mlp_glu_interleave_size": 32})


def check_megatron_fsdp():
    with megatron():
        layer = build(FusedExperts)
        for parameter in layer.parameters():
            parameter.__fsdp_param__ = True  # the wrapper itself needs a GPU
        with pytest.raises(RuntimeError, match="does not support Megatron-FSDP"):
            step(layer)


def test_what_would_be_ignored_or_could_not_be_saved_is_refused(ranks):
    ranks(1, check_refusal)
    ranks(1, check_megatron_fsdp)


@pytest.mark.gpu
def test_the_same_on_the_gpu(ranks, tmp_path):
    ranks(1, check_layer, list(VARIANTS.values()), transport="nccl")
    ranks(1, check_main_grad, transport="nccl")
    ranks(1, check_float32_accumulation, transport="nccl")
    ranks(1, check_checkpoint, tmp_path, {}, {}, False, True, transport="nccl")
    (tmp_path / "gpt").mkdir()
    ranks(1, check_gpt_model, tmp_path / "gpt", transport="nccl")

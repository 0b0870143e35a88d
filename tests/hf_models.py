"""A tiny model of every family in the installed transformers that uses its experts interface."""

import inspect
from importlib import import_module
from pathlib import Path

import pytest
import torch

from tests.oracle import assert_close

transformers = pytest.importorskip("transformers")

FAMILIES = sorted(
    path.parent.name
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    if b"\n@use_experts_implementation" in path.read_bytes()
)

VOCABULARY = 64
SIZES = {  # value -> the settings that get it, in the configs that have them
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    32: "hidden_size moe_hidden_size",
    24: "intermediate_size shared_intermediate_size shared_expert_intermediate_size share_expert_dim "
    "moe_shared_expert_intermediate_size first_dense_intermediate_size ffn_hidden_size",
    # With H = 2I the stored shape of gate_up_proj is square, and says nothing about its layout.
    16: "moe_intermediate_size expert_ffn_hidden_size head_dim kv_lora_rank q_lora_rank v_head_dim "
    "linear_head_dim linear_key_head_dim linear_value_head_dim mamba_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim mamba_d_state ssm_state_size mamba_chunk_size chunk_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads",
    2: "num_hidden_layers num_attention_heads num_key_value_heads num_experts_per_tok moe_topk moe_k "
    "top_k_experts zero_expert_num linear_num_heads linear_num_key_heads linear_num_value_heads",
    1: "n_group n_groups topk_group first_k_dense_replace num_dense_layers n_shared_experts num_layers "
    "index_num_heads",
    0: "pad_token_id bos_token_id eos_token_id",
}


def _mrope(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}}


_SPARSE = {"mlp_layer_types": ["sparse"] * 2}
SPECIAL = {
    "beam": _SPARSE,
    "deepseek_ocr2": _SPARSE,
    "ernie4_5_vl_moe": {"moe_intermediate_size": [16, 8], **_mrope(3, 3, 2)},
    "flint": {"mlp_only_layers": []},
    "gemma4": {"enable_moe_block": True},
    "glm4v_moe": _mrope(2, 1, 1),
    "glm5_next": {"qk_rope_head_dim": 0, **_SPARSE},
    "hy_v4_vl": _mrope(2, 1, 1),
    "kolibri1_1": {"mlp_only_layers": []},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 24},
    "step3p7": {"sliding_window": 4, **_SPARSE},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(config_class, **settings):
    known = inspect.signature(config_class).parameters
    sizes = {name: size for size, names in SIZES.items() for name in names.split() if name in known}
    return config_class(**sizes | settings)


def tiny_model(family):
    module = import_module(f"transformers.models.{family}.modeling_{family}")
    classes = [
        cls
        for name, cls in vars(module).items()
        if name.endswith("Model") and "PreTrained" not in name and cls.__module__ == module.__name__
    ]
    model_class = next((cls for cls in classes if cls.__name__.endswith("TextModel")), classes[-1])
    return model_class(tiny_config(model_class.config_class, **SPECIAL.get(family, {})))


def experts_of(model):
    return [module for module in model.modules() if hasattr(module, "is_concatenated")]


def strengthen(model):
    """Give the experts weights that reach the gates' clamps, and biases that are not zero."""
    for experts in experts_of(model):
        for name, parameter in experts.named_parameters(recurse=False):
            torch.nn.init.normal_(parameter, std=0.01 if name == "down_proj" else 1.0)
    return model


def causal_lm(family="qwen3_moe", **options):
    config = tiny_config(transformers.CONFIG_MAPPING[family])
    return strengthen(transformers.AutoModelForCausalLM.from_config(config, **options))


def token_ids(device):
    return torch.randint(1, VOCABULARY, (2, 7), device=device)


def results(model, output):
    """`output`, and the gradients that a fixed function of it gives the parameters of `model`."""
    model.zero_grad()
    (output * torch.arange(output.numel(), device=output.device).view(output.shape).cos()).sum().backward()
    return {"output": output} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same(got, want, tolerance=1e-4):
    assert got.keys() == want.keys()
    for name in want:
        assert_close(got[name], want[name], tolerance, name)


def trainer(model, folder, **options):
    """Two steps of SGD with gradient checkpointing, on fixed data."""
    rows = torch.randint(1, VOCABULARY, (8, 7), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=2,
        per_device_train_batch_size=4,
        optim="sgd",
        learning_rate=1.0,
        gradient_checkpointing=True,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to=[],
        **options,
    )
    return transformers.Trainer(model, arguments, train_dataset=[{"input_ids": r, "labels": r} for r in rows])

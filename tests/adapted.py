"""Tiny transformers models with adapters, ours and PEFT's."""

import pytest
import torch

from moe_kernels.modules import lora
from tests.hf_models import VOCABULARY, causal_lm, transformers

peft = pytest.importorskip("peft")

IDS = torch.randint(1, VOCABULARY, (2, 7), generator=torch.Generator().manual_seed(0))
EXPERTS = ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"]
load_model = transformers.AutoModelForCausalLM.from_pretrained


def base(family="qwen3_moe"):
    """The same model at each call, on transformers' own experts."""
    torch.manual_seed(0)
    return causal_lm(family, experts_implementation="eager").eval()


def on_attention(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | options)


def on_experts(**options):
    return on_attention(**{"r": 3, "lora_alpha": 5, "target_parameters": EXPERTS} | options)


def beside_peft(model, peft_first, config=None):
    """Ours on the experts and PEFT's on the attention, untrained."""
    if peft_first:
        model = peft.get_peft_model(model, config or on_attention())
    lora.attach(model, 3, alpha=5)
    return model if peft_first else peft.get_peft_model(model, config or on_attention())


def trained(model):
    """Move all that an optimizer would."""
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.copy_(0.2 * torch.randn(parameter.shape, generator=generator))
    return model


@torch.no_grad()
def logits(model):
    return model.eval()(IDS.to(model.device)).logits.cpu()


def differ(one, other):
    return (one - other).norm() > 0.01 * other.norm()


def learnt(model):
    """Which sides have a `b`, which starts at zero, that is no longer so."""
    names = [
        name for name, p in model.named_parameters() if name.endswith((".b", "B.default.weight")) and p.any()
    ]
    return {"experts" if ".experts." in name else "attention" for name in names}

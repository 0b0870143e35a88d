"""Adapter training on a whole model with random weights: packed experts, or PEFT on their bfloat16 values."""

import argparse
import math
import sys
from collections.abc import Sequence
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, GptOssConfig, Qwen3MoeConfig

from benchmarks.options import require_positive
from benchmarks.report import environment
from benchmarks.timing import best_device, elapsed
from benchmarks.transformers_step import SIZES
from moe_kernels import pack
from moe_kernels.modules import pack_experts
from moe_kernels.modules.packing import expert_weights
from moe_kernels.quant.formats import FORMATS

_QWEN = {name: size for name, (size, _) in SIZES.items()} | {"norm_topk_prob": True}
MODELS = {  # name -> config class, settings, format
    "gpt-oss-20b": (GptOssConfig, {"num_hidden_layers": 24, "num_local_experts": 32}, "mxfp4"),
    "gpt-oss-120b": (GptOssConfig, {"num_hidden_layers": 36, "num_local_experts": 128}, "mxfp4"),
    "qwen3-30b-a3b": (Qwen3MoeConfig, _QWEN | {"num_hidden_layers": 48}, "nf4"),
}
_TINY = {"num_hidden_layers": 2, "vocab_size": 64, "hidden_size": 32, "intermediate_size": 32}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 8, "num_experts": 8}
TARGETS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
EXPANDED = "expanded"


def build(config: Any, format: str) -> Any:
    """The model on the device. To save time, every layer gets a copy of the same random experts."""
    device, drawn = best_device(), {}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="grouped_mm"
        )
    stacks = [(experts, name, getattr(experts, name).shape) for _, experts, name in expert_weights(model)]
    for experts, name, shape in stacks[:2]:
        weight = torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=config.initializer_range)
        if format != EXPANDED:
            weight = pack(weight.mT, format).mT if experts.is_transposed else pack(weight, format)
        drawn[name] = weight
    for experts, name, _ in stacks:  # so that the next two lines leave them out
        setattr(experts, name, torch.nn.Parameter(torch.empty(0)))
    model.to_empty(device=device)
    model.apply(model._init_weights)
    for experts, name, _ in stacks:
        setattr(experts, name, torch.nn.Parameter(drawn[name].clone(), requires_grad=False))
    if format != EXPANDED:
        pack_experts(model, format)
    return model


def main(argv: Sequence[str]) -> None:
    """Run the command."""
    tiny = not torch.accelerator.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", choices=MODELS)
    add("--format", choices=[*FORMATS, EXPANDED], help=f"{EXPANDED} is transformers and PEFT alone")
    add("--rank", type=int, default=8)
    add("--tokens", type=int, default=16 if tiny else 2048)
    add("--steps", type=int, default=3, help="timed, after two that are not")
    add("--cap", type=float, help="GiB that PyTorch's allocator may reserve")
    args = parser.parse_args(argv)
    require_positive(parser, args, "rank", "tokens", "steps")
    if args.cap and not torch.cuda.is_available():
        parser.error("--cap needs a CUDA device")
    print(", ".join(f"{key} {value}" for key, value in environment().items()))
    if args.cap:
        torch.cuda.set_per_process_memory_fraction(args.cap * 2**30 / torch.cuda.mem_get_info()[1])
    config_class, settings, format = MODELS[args.model]
    format = args.format or format
    torch.manual_seed(0)
    model = build(config_class(**settings | (_TINY if tiny else {}), use_cache=False), format).train()
    model.gradient_checkpointing_enable()
    with best_device():
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=args.rank, target_modules=[], target_parameters=TARGETS)
        )
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4, fused=True)
    ids, losses = torch.randint(model.config.vocab_size, (1, args.tokens), device=model.device), []

    def step() -> None:
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    elapsed(step, 2)
    seconds = elapsed(step, args.steps)
    peak = math.nan if tiny else torch.accelerator.max_memory_allocated() / 2**30
    print(f"{args.model}, {format}, rank {args.rank}: {args.tokens / seconds:,.0f} tokens/s, {peak:.1f} GiB")
    print("losses:", *(f"{loss:.3f}" for loss in losses))
    if not losses[-1] < losses[0]:
        sys.exit("the loss did not fall")


if __name__ == "__main__":
    main(sys.argv[1:])

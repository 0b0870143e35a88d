"""LoRA on the experts of Qwen3-30B-A3B's first layers: our adapters beside PEFT's `target_parameters`."""

import sys
from collections.abc import Sequence

import peft

from benchmarks.transformers_step import IMPLEMENTATIONS, build, compare, decoder_layers, parse, random_ids
from moe_kernels.modules import lora

RANK = 16
TARGETS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def main(argv: Sequence[str]) -> None:
    """Run the command."""
    args = parse(argv, __doc__, tokens=[2048, 8192, 16384])
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=[], target_parameters=TARGETS)
    models = {
        f"PEFT on {name}": peft.get_peft_model(build(args, name), config).get_base_model()
        for name in IMPLEMENTATIONS
    }
    models["lora.accelerate"] = peft.get_peft_model(build(args, "moe_kernels"), config).get_base_model()
    lora.accelerate(models["lora.accelerate"])
    models["lora.attach"] = build(args, "moe_kernels")
    lora.attach(models["lora.attach"], RANK)
    trained = {sum(p.numel() for p in model.parameters() if p.requires_grad) for model in models.values()}
    if len(trained) != 1:
        sys.exit(f"the contenders train different numbers of parameters: {trained}")
    print(f"peft {peft.__version__}, rank {RANK}, {trained.pop():,} trained parameters")
    for tokens in args.tokens:
        contenders = {name: (m, decoder_layers(m, random_ids(m, tokens))) for name, m in models.items()}
        compare(f"{args.layers} decoder layers, {tokens} tokens, forward and backward", contenders, args)


if __name__ == "__main__":
    main(sys.argv[1:])

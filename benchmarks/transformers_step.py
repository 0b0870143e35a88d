"""A training step of Qwen3-30B-A3B's first layers in transformers, with our experts and with grouped_mm."""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from benchmarks.options import require_positive
from benchmarks.report import environment
from benchmarks.timing import best_device, interleaved
from moe_kernels.modules import hf

IMPLEMENTATIONS = ("grouped_mm", "moe_kernels")
SEQUENCE = 4096
LOSS_STEPS, LOSS_TOLERANCE = 3, 2e-3
SIZES = {  # setting -> (the model's, a tiny one for a CPU)
    "vocab_size": (151936, 64),
    "hidden_size": (2048, 32),
    "moe_intermediate_size": (768, 16),
    "num_experts": (128, 4),
    "num_experts_per_tok": (8, 2),
    "num_attention_heads": (32, 2),
    "num_key_value_heads": (4, 1),
    "head_dim": (128, 16),
}

Forward = Callable[[], Tensor]


def parse(argv: Sequence[str], description: str | None, tokens: list[int]) -> argparse.Namespace:
    """The command line, which the LoRA benchmark shares. Prints where the figures are taken."""
    tiny = not torch.accelerator.is_available()
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--layers", type=int, default=4)
    add("--tokens", type=int, nargs="+", default=[32] if tiny else tokens, help=f"in sequences of {SEQUENCE}")
    add("--checkpointing", action="store_true", help="recompute each decoder layer in backward")
    add("--tiny", action="store_true", default=tiny, help="shrink the model, as a CPU always does")
    add("--rounds", type=int, default=3, help="turns that each contender gets")
    add("--seconds", type=float, default=0.01 if tiny else 0.3, help="timed in a turn")
    args = parser.parse_args(argv)
    require_positive(parser, args, "layers", "tokens", "rounds", "seconds")
    if any(count > SEQUENCE and count % SEQUENCE for count in args.tokens):
        parser.error(f"--tokens above {SEQUENCE} must be a multiple of it")
    versions = environment() | {"transformers": sys.modules["transformers"].__version__}
    print(", ".join(f"{key} {value}" for key, value in versions.items()), flush=True)
    return args


def build(args: argparse.Namespace, implementation: str) -> Any:
    """The model in bfloat16, with the same random weights each time."""
    hf.register()
    sizes = {name: pair[args.tiny] for name, pair in SIZES.items()}
    config = Qwen3MoeConfig(num_hidden_layers=args.layers, norm_topk_prob=True, use_cache=False, **sizes)
    torch.manual_seed(0)
    with best_device():
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation=implementation
        )
    if args.checkpointing:
        model.gradient_checkpointing_enable()
    return model


def random_ids(model: Any, tokens: int) -> Tensor:
    """A batch, the same each time."""
    torch.manual_seed(1)
    length = min(tokens, SEQUENCE)
    return torch.randint(model.config.vocab_size, (tokens // length, length), device=model.device)


def decoder_layers(model: Any, ids: Tensor) -> Forward:
    """The model without its embedding, head and loss."""
    x = model.get_input_embeddings()(ids).detach()
    target = torch.randn_like(x)
    return lambda: (model.model(inputs_embeds=x.detach().requires_grad_())[0] * target).mean()


def step(model: Any, forward: Forward, optimizer: torch.optim.Optimizer | None = None) -> Tensor:
    """Forward, backward and the update, if any. Returns the loss."""
    loss = forward()
    loss.backward()
    if optimizer is not None:
        optimizer.step()
    model.zero_grad()
    return loss.detach()


def memory(model: Any, forward: Forward) -> str:
    """What forward keeps for backward, and the peak with the gradients, over what was allocated before."""
    if not torch.accelerator.is_available():
        return ""
    step(model, forward)  # workspaces are made once
    before = torch.accelerator.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    loss = forward()
    kept = torch.accelerator.memory_allocated() - before
    step(model, lambda: loss)
    peak = torch.accelerator.max_memory_allocated() - before
    return f"kept {kept / 2**30:6.2f} GiB   peak {peak / 2**30:6.2f} GiB"


def compare(title: str, contenders: dict[str, tuple], args: argparse.Namespace) -> None:
    """Time and weigh each contender's `step(model, forward, ...)`. The last one is the base of the ratios."""
    used = {name: memory(*arguments[:2]) for name, arguments in contenders.items()}
    runs: dict[str, Any] = {name: partial(step, *arguments) for name, arguments in contenders.items()}
    times = interleaved(runs, args.rounds, args.seconds)
    print(title)
    for name, ms in times.items():
        print(f"  {name:22}{ms:8.1f} ms{ms / [*times.values()][-1]:7.2f}x   {used[name]}", flush=True)


def whole_step(args: argparse.Namespace, implementation: str, tokens: int) -> tuple:
    """The arguments of `step` for a new model."""
    model = build(args, implementation)
    ids = random_ids(model, tokens)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    return model, lambda: model(ids, labels=ids).loss, optimizer


def check_losses(args: argparse.Namespace, tokens: int) -> None:
    """Train a few steps with each implementation, from the same start."""
    losses = []
    for name in IMPLEMENTATIONS:
        arguments = whole_step(args, name, tokens)
        losses.append(torch.stack([step(*arguments) for _ in range(LOSS_STEPS)]))
        print(f"losses with {name}:", *(f"{loss:.4f}" for loss in losses[-1].tolist()), flush=True)
        del arguments
    if not torch.allclose(losses[1], losses[0], rtol=LOSS_TOLERANCE, atol=0):
        sys.exit("the losses differ")


def measure(args: argparse.Namespace, tokens: int) -> None:
    """Both implementations take turns on one model: two, with their optimizers, would fill the card."""
    model, whole, optimizer = whole_step(args, IMPLEMENTATIONS[0], tokens)
    optimizer.param_groups[0]["lr"] = 0.0  # the routing stays as it is
    layers = decoder_layers(model, random_ids(model, tokens))

    def switched(name: str, forward: Forward) -> Tensor:
        model.config._experts_implementation = name
        return forward()

    def contenders(forward: Forward, *rest: object) -> dict[str, tuple]:
        return {name: (model, partial(switched, name, forward), *rest) for name in IMPLEMENTATIONS}

    compare(f"{args.layers} decoder layers, {tokens} tokens, forward and backward", contenders(layers), args)
    compare("the whole step, with embedding, head, loss and AdamW", contenders(whole, optimizer), args)


def main(argv: Sequence[str]) -> None:
    """Run the command."""
    args = parse(argv, __doc__, tokens=[8192])
    for tokens in args.tokens:
        check_losses(args, tokens)
        measure(args, tokens)


if __name__ == "__main__":
    main(sys.argv[1:])

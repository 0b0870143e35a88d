"""A real model's held-out loss with its experts in each format, before and after training adapters."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.options import require_positive
from benchmarks.report import environment
from benchmarks.timing import best_device
from moe_kernels.modules import hf, lora
from moe_kernels.quant.formats import FORMATS

UNPACKED = "unpacked"


def load(name: str, format: str) -> Any:
    """The model, computing in float32 so that only the format rounds."""
    hf.register()
    options: dict = {"dtype": torch.float32, "device_map": best_device(), "use_cache": False}
    if format == UNPACKED:
        return AutoModelForCausalLM.from_pretrained(name, experts_implementation="moe_kernels", **options)
    return hf.load_packed(name, format, **options)


def rows(tokenizer: Any, text: str, count: int, length: int) -> Tensor:
    """`count` sequences from evenly spaced places in `text`."""
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"], device=best_device())
    if len(ids) < count * length:
        sys.exit(f"half of the text has {len(ids)} tokens, and {count * length} are needed")
    return ids.unfold(0, length, len(ids) // count)[:count]


def main(argv: Sequence[str]) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    add("--formats", choices=[UNPACKED, *FORMATS], nargs="+", default=[UNPACKED, *FORMATS])
    add("--text", type=Path, help="its first half is trained on; by default Python's language reference")
    add("--length", type=int, default=128, help="tokens in a sequence")
    add("--held-out", type=int, default=8, help="sequences from the second half")
    add("--steps", type=int, default=4, help="of AdamW, on one sequence each")
    add("--rank", type=int, default=8)
    add("--learning-rate", type=float, default=1e-3)
    args = parser.parse_args(argv)
    require_positive(parser, args, "length", "held_out", "steps", "rank", "learning_rate")
    print(", ".join(f"{key} {value}" for key, value in environment().items()))
    text = args.text.read_text("utf-8-sig") if args.text else "\n".join(dict.fromkeys(topics.values()))
    tokenizer, middle = AutoTokenizer.from_pretrained(args.model), len(text) // 2
    train = rows(tokenizer, text[:middle], args.steps, args.length)
    held_out = rows(tokenizer, text[middle:], args.held_out, args.length)
    print("| experts | loss | after training |\n|---|--:|--:|")
    for format in args.formats:
        model = load(args.model, format)
        with torch.no_grad():
            before = model(held_out, labels=held_out).loss
        torch.manual_seed(0)
        lora.attach(model, args.rank)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], args.learning_rate)
        for ids in train.split(1):
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            print(f"| {format} | {before:.3f} | {model(held_out, labels=held_out).loss:.3f} |", flush=True)
        del model, optimizer


if __name__ == "__main__":
    main(sys.argv[1:])

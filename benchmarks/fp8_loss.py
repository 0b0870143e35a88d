"""A real model's loss with its experts' matmuls in float32 and in FP8. Real activations have outliers."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer

from benchmarks.options import require_positive
from benchmarks.packed_loss import UNPACKED, load, rows
from benchmarks.report import environment

IMPLEMENTATIONS = ["moe_kernels", "moe_kernels_fp8"]


@torch.no_grad()
def main(argv: Sequence[str]) -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    add("--implementations", nargs="+", choices=IMPLEMENTATIONS, default=IMPLEMENTATIONS)
    add("--text", type=Path, help="by default Python's language reference")
    add("--length", type=int, default=256, help="tokens in a sequence")
    add("--sequences", type=int, default=12)
    args = parser.parse_args(argv)
    require_positive(parser, args, "length", "sequences")
    print(", ".join(f"{key} {value}" for key, value in environment().items()))
    text = args.text.read_text("utf-8-sig") if args.text else "\n".join(dict.fromkeys(topics.values()))
    ids = rows(AutoTokenizer.from_pretrained(args.model), text, args.sequences, args.length)
    model = load(args.model, UNPACKED)
    for implementation in args.implementations:
        model.set_experts_implementation(implementation)
        print(f"{implementation}: {model(ids, labels=ids).loss:.4f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])

"""The rate and the peak memory of `moe-train`'s tokenising: `python -m benchmarks.tokenise 20 200`."""

import json
import multiprocessing
import os
import resource
import tempfile
import time
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import chain, repeat
from pathlib import Path

from moe_kernels.recipes.config.recipe import DataConfig
from moe_kernels.recipes.data.corpus import open_corpus
from moe_kernels.recipes.data.documents import builtin_text
from moe_kernels.recipes.data.tokenizer import load_tokenizer


def measure(megabytes: int, name: str) -> str:
    """Tokenise JSON Lines of Python's library, repeated to this size, and then open them again."""
    tokenizer = load_tokenizer(name)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as held:
        with (path := Path(folder, "corpus.jsonl")).open("w") as file:
            for text in chain.from_iterable(map(builtin_text, repeat("stdlib"))):
                if file.tell() >= megabytes * 10**6:
                    break
                print(json.dumps({"text": text.decode(errors="replace")}), file=file)
        before, times = _peak(), [time.perf_counter()]
        start_cpu = time.process_time()
        for _ in range(2):
            tokens = len(open_corpus([path], DataConfig(cache=folder), tokenizer.size, tokenizer, held))
            times.append(time.perf_counter())
    first, again = times[1] - times[0], times[2] - times[1]
    return (
        f"{megabytes} MB: {tokens:,} tokens in {first:.1f} s ({megabytes / first:.1f} MB/s, "
        f"{time.process_time() - start_cpu:.1f} CPU-s), again in {again:.2f} s; "
        f"peak memory {before} MiB before, {_peak()} MiB after"
    )


def _peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024  # KiB on Linux


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("megabytes", type=int, nargs="+")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    arguments = parser.parse_args()
    print(f"{os.cpu_count()} cores")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:  # each size has its own peak
        for size in arguments.megabytes:
            print(pool.submit(measure, size, arguments.tokenizer).result())

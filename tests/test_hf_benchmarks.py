"""The two transformers benchmarks run, on a tiny model."""

import re
from importlib import import_module

import pytest

pytest.importorskip("transformers")

QUICK = ["--tiny", "--layers", "1", "--tokens", "16", "--rounds", "1", "--seconds", "0.001"]


def timed(output):
    return re.findall(r"^  (\S.*?) +[\d.]+ ms", output, re.MULTILINE)


def test_transformers_step(capsys):
    import_module("benchmarks.transformers_step").main(QUICK)
    assert timed(capsys.readouterr().out) == ["grouped_mm", "moe_kernels"] * 2


def test_lora(capsys):
    pytest.importorskip("peft")
    import_module("benchmarks.lora").main([*QUICK, "--checkpointing"])
    assert timed(capsys.readouterr().out) == [
        "PEFT on grouped_mm",
        "PEFT on moe_kernels",
        "lora.accelerate",
        "lora.attach",
    ]

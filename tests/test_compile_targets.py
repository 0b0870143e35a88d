"""The GPU kernels compile for each target, within its shared memory and registers. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from tests.compile_kernels import SHARED_MEMORY

# Beside SwiGLU in bfloat16. Ampere, Ada and the small Blackwell cards have the same matrix instructions.
RARE = {
    80: ["odd", "float32", "ordering"],
    86: ["packed"],
    89: ["fp8-options"],
    90: ["odd", "float32", "wide-autocast", "packed"],
    100: ["float32", "fp8", "packed"],
    120: ["odd", "gpt-oss", "adapters"],
}


def compile_for(capability, backend, *cases):
    """A process of its own, because this one's kernels may be the interpreter's."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.compile_kernels", str(capability), backend, *cases]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert [
        k for k in kernels if k["shared"] > SHARED_MEMORY[capability] or k["serialised"] or k["races"]
    ] == []
    return kernels


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_portable_kernels(capability):
    kernels = compile_for(capability, "triton", "swiglu", *RARE.get(capability, ()))
    assert sum("slice" in k["kernel"] for k in kernels) >= 6
    # ptxas spills a word or two of its own accord where that lets one more program run.
    assert [k for k in kernels if k["spilled"] > 64] == []


def test_hopper_kernels():
    cases = "swiglu", "adapters", "master-weights", "gpt-oss", "least"
    kernels = [k for k in compile_for(90, "hopper", *cases) if "matmul" in k["kernel"]]
    assert len(kernels) >= 18
    assert all(k["barriers"][0] == k["barriers"][1] > 0 for k in kernels)  # see `end_barriers`
    assert [k for k in kernels[:12] if k["spilled"] > 32] == []  # SwiGLU's


def test_hopper_fp8_kernels():
    """The main loop fills the registers: a small change makes ptxas spill, or serialise the MMAs."""
    kernels = [k for k in compile_for(90, "hopper", "fp8") if k["kernel"] == "fp8_kernel"]
    assert len(kernels) == 3
    assert all(k["barriers"][0] == k["barriers"][1] > 0 and k["spilled"] <= 32 for k in kernels)

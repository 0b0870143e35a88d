"""The layout's rules: imports run one way, Triton and the extras are optional, and devices are not named."""

import ast
import re
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = {  # each may import itself and those below it
    "tests": "tests",
    "benchmarks": "benchmarks",
    "recipes": "moe_kernels.recipes",
    "modules": "moe_kernels.modules",
    "moe_kernels": "moe_kernels",
    "moe_kernels/backends": "moe_kernels.backends",
    "moe_kernels/quant": "moe_kernels.quant",
}
# What exists only on NVIDIA's cards: Megatron-Core, CUDA graphs, the simulated links and a cap on memory.
NVIDIA_ONLY = (
    "integrations/megatron/*",
    "train/replay.py",
    "benchmarks/expert_parallel.py",
    "benchmarks/links.py",
    "benchmarks/packed_model.py",
    "benchmarks/packed_step.py",
)


def layer_of(module):
    """The innermost of the layers that holds `module`, or None for someone else's module."""
    holders = [name for name in LAYERS.values() if f"{module}.".startswith(f"{name}.")]
    return max(holders, key=len, default=None)


def sources(folder):
    """Each file of a layer, with its package's name."""
    for path in sorted((ROOT / folder).rglob("*.py")):
        package = ".".join([LAYERS[folder], *path.parent.relative_to(ROOT / folder).parts])
        if layer_of(package) == LAYERS[folder]:
            yield path, package


def imports(path, package):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", list(LAYERS)[1:])
def test_imports_run_one_way(folder):
    above = list(LAYERS.values())[: list(LAYERS).index(folder)]
    found = [(path, name) for path, package in sources(folder) for name in imports(path, package)]
    assert found
    assert [(path.name, name) for path, name in found if layer_of(name) in above] == []
    # These names work in a checkout alone.
    assert [(path.name, name) for path, name in found if name.split(".")[0] in ("modules", "recipes")] == []


@pytest.mark.parametrize("folder", ["modules", "recipes", "benchmarks"])
def test_portable_code_does_not_name_cuda(folder):
    """A line may still ask whether a device is one, or name the setting `cuda_graph`."""
    paths = [path for path, _ in sources(folder) if not any(map(path.match, NVIDIA_ONLY))]
    lines = [(path.name, line) for path in paths for line in path.read_text("utf-8").splitlines()]
    named = [(name, line) for name, line in lines if re.search("cuda|nccl", line)]
    assert lines
    assert [
        (name, line) for name, line in named if not re.search(r'is_cuda|== "cuda"|cuda_graph', line)
    ] == []


def test_a_layer_trains_without_triton_or_any_extra():
    script = """
import sys
sys.modules.update(dict.fromkeys(["triton", "transformers", "peft", "tensorboard"]))  # as if not installed
import torch
import moe_kernels.recipes.cli
from moe_kernels.backends import unsupported_reason
from moe_kernels.modules import MoELayer

layer = MoELayer(8, 4, 3, 2)
layer(torch.randn(5, 8)).square().sum().backward()
assert all(parameter.grad.any() for parameter in layer.parameters())
print(unsupported_reason("triton", torch.device("cpu"), torch.float32))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.strip() == "Triton is not installed", done.stderr

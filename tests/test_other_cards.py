"""The portable kernels that another card would get, on the machine at hand."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from moe_kernels import ClampedSwiGLU, use_backend
from moe_kernels.backends.triton import launch
from moe_kernels.backends.triton.gemm import matmuls, persistent
from tests.cases import check_step, make_case
from tests.conftest import DEVICE

pytestmark = pytest.mark.skipif(
    not launch.INTERPRETED and (DEVICE.type != "cuda" or launch.card(DEVICE).capability < 90),
    reason="needs the interpreter, or a card with TMA",
)

AMPERE = """
import sys, types, torch
real = torch.cuda.get_device_capability()
torch.cuda.get_device_capability = lambda device=None: real  # Triton assembles for this one
torch.cuda.get_device_properties = lambda device=None: types.SimpleNamespace(
    major=8, minor=0, multi_processor_count=108, shared_memory_per_block_optin=int(sys.argv[1]) * 1024
)
from moe_kernels.backends.triton import launch
from moe_kernels import expert_ffn, use_backend
from tests.cases import check_step, make_case
case = make_case("cuda", torch.bfloat16, tokens=3000, hidden=1040, ffn=400, experts=7, bias=True)
with use_backend("triton"):
    whole = check_step(case)["out"]
    few = {name: case[name][:100] for name in ("x", "expert_ids", "weights")}  # in tiles of half the height
    assert torch.equal(expert_ffn(**case | few), whole[:100])
kernels = [loaded.compiled for loaded in launch._loaded.values()]
assert all(kernel.metadata.shared <= int(sys.argv[1]) * 1024 for kernel in kernels)
assert not any("wgmma" in kernel.asm["ptx"] for kernel in kernels)
assert sum("mma.sync" in kernel.asm["ptx"] for kernel in kernels) >= 6
"""


@pytest.mark.parametrize(
    ("shared_kib", "copied", "choices"),
    [
        (227, False, {"ffn": 128}),
        (227, True, {"ffn": 80, "bias": True, "activation": ClampedSwiGLU(limit=1.0), "interleaved": True}),
        (99, True, {"ffn": 128, "bias": True}),
    ],
    ids=str,
)
def test_the_persistent_kernels(device, monkeypatch, shared_kib, copied, choices):
    launched, launch_kernel = [], persistent.launch
    monkeypatch.setattr(persistent, "card", lambda _: launch.DeviceProperties(90, 2, shared_kib * 1024))
    monkeypatch.setattr(persistent, "launch", lambda *a, **k: launched.append(launch_kernel(*a, **k)))
    monkeypatch.setattr(matmuls, "_COPY_FROM", 0 if copied else 8192)
    case = make_case(device, torch.float16, hidden=80, **choices)
    case["expert_ids"][case["expert_ids"] == 1] = -1  # an idle expert, and rows past the last group
    with use_backend("triton"):
        check_step(case)
    assert len(launched) >= 4 + copied  # never d act, and up only on a copy of the rows


def test_last_tiles_on_both_sides_of_half_the_height(device):
    sizes = torch.tensor([3, 64, 65, 129], device=device)  # the first have no expert
    case = make_case(device, torch.float16, tokens=261, hidden=80, ffn=80, top_k=1, bias=True)
    case["expert_ids"] = torch.repeat_interleave(sizes)[:, None] - 1
    with use_backend("triton"):
        check_step(case)


@pytest.mark.gpu
@pytest.mark.parametrize("shared_kib", [163, 99], ids=["A100", "RTX"])
def test_amperes_code_on_this_card(shared_kib, tmp_path):
    environment = os.environ | {"TRITON_OVERRIDE_ARCH": "sm80", "TRITON_STORE_BINARY_ONLY": "0"}
    environment["TRITON_CACHE_DIR"] = str(tmp_path)  # another cache may hold the binaries without their PTX
    done = subprocess.run(
        [sys.executable, "-c", AMPERE, str(shared_kib)],
        cwd=Path(__file__).parents[1],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]

"""When torch_npu is loaded, and what the user is told if it cannot be."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from moe_kernels.backends import default_backend, unsupported_reason
from moe_kernels.backends.ascend import cast_frozen_experts_to_nz
from moe_kernels.modules import GroupedExpertFFN

ROOT = Path(__file__).parents[2]


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)


def only_error(result):
    """The message of the one exception that the process printed."""
    assert result.returncode == 1 and result.stderr.count("Traceback") == 1, result.stderr
    return result.stderr.splitlines()[-1]


def test_npu_tensors_get_the_back_end(ascend):
    npu = torch.device("npu")
    assert default_backend(npu, torch.bfloat16) == ("ascend", None)
    assert default_backend(npu, torch.float64) == (
        "reference",
        "the Ascend operators do not compute in float64",
    )


def test_weights_that_are_not_on_an_npu_are_not_cast():
    if unsupported_reason("ascend", torch.device("cpu"), torch.bfloat16) is None:
        pytest.skip("CPU tensors stand for NPU ones here")
    with pytest.raises(ValueError, match=r"gate_up_proj is torch\.bfloat16 on cpu: .* need npu tensors"):
        cast_frozen_experts_to_nz(GroupedExpertFFN(16, 16, 2, dtype=torch.bfloat16).requires_grad_(False))


@pytest.mark.usefixtures("npu_rules")
class TestWithoutCann:
    def test_the_cpu_works_and_torch_npu_is_left_alone(self):
        code = (
            "import sys, torch, moe_kernels, moe_kernels.backends.ascend\n"
            "from moe_kernels.modules import MoELayer\n"
            "layer = MoELayer(4, 4, 2, 1)\n"
            "print(layer(torch.ones(3, 4)).shape, 'torch_npu' in sys.modules)\n"
            "with moe_kernels.use_backend('ascend'): layer(torch.ones(3, 4))"
        )
        result = run_python(code, LD_LIBRARY_PATH="", TORCH_DEVICE_BACKEND_AUTOLOAD="0")
        assert result.stdout == "torch.Size([3, 4]) False\n"
        assert only_error(result).endswith("cannot run on cpu: the Ascend operators need npu tensors")

    def test_the_missing_cann_is_named(self):
        message = only_error(run_python("import moe_kernels", LD_LIBRARY_PATH=""))
        assert "CANN was not found" in message and "TORCH_DEVICE_BACKEND_AUTOLOAD=0" in message

    @pytest.mark.parametrize(
        ("release", "failure"),
        [
            ("2.7", "ImportError('undefined symbol')"),
            ("2.13", "RuntimeError('Two accelerators cannot be used')"),
        ],
        ids=["another release", "a CUDA build"],
    )
    def test_a_torch_that_does_not_match_is_named(self, tmp_path, release, failure):
        (tmp_path / "torch_npu.py").write_text(f"raise {failure}")
        (info := tmp_path / f"torch_npu-{release}.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: torch_npu\nVersion: {release}.0\n")
        (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
        message = only_error(run_python("import moe_kernels", PYTHONPATH=str(tmp_path)))
        assert f"needs the CPU build of torch {release}, but {torch.__version__} is installed" in message

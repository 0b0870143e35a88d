"""The launcher's path for a GPU, without one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import HAS_GPU

pytest.importorskip("triton")
CASES = ["tests/launch_cases.py", "tests/replay_cases.py"]


@pytest.mark.skipif(HAS_GPU, reason="the real driver is there, and every other test launches through it")
def test_the_launcher_over_a_stub_of_the_driver():
    """A process of its own, because this one's kernels are the interpreter's."""
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "tests.stub_cuda", *CASES],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]

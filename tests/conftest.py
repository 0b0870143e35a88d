"""Every back end that can run here, behind one fixture."""

import gc
import os
import sys

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when the kernels are first imported

from hypothesis import HealthCheck, settings  # noqa: E402

from moe_kernels import use_backend  # noqa: E402
from moe_kernels.backends import NAMES, unsupported_reason  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", choices=NAMES, help="test only this back end")


def pytest_configure(config):
    # The fallback would let a kernel that does not compile pass every test.
    config.addinivalue_line("filterwarnings", "error:.*hopper kernels do not compile")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        names = metafunc.config.getoption("backend")
        names = names or [name for name in NAMES if unsupported_reason(name, DEVICE, torch.float32) is None]
        metafunc.parametrize("backend", names, indirect=True)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    gc.freeze()  # the libraries' million objects would slow every collection, and every search of them


@pytest.fixture
def backend(request):
    """Run the test once under each back end; the value is its name."""
    if request.node.get_closest_marker("fp8") and (
        reason := unsupported_reason(request.param, DEVICE, torch.float8_e4m3fn)
    ):
        pytest.skip(reason)
    with use_backend(request.param):
        yield request.param


@pytest.fixture
def device():
    """The accelerator, or the CPU where there is none."""
    return DEVICE


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_tapes():
    """A tape from an earlier test would go round whatever this one patches."""
    if replay := sys.modules.get("moe_kernels.backends.triton.replay"):
        replay.forget_tapes()

import pytest
import torch

from moe_kernels import use_backend
from moe_kernels.backends import unsupported_reason
from moe_kernels.backends.ascend import matmuls


@pytest.fixture
def ascend(device):
    """Run the test on the ascend back end: on an NPU, or on the CPU models."""
    if reason := unsupported_reason("ascend", device, torch.float32):
        pytest.skip(f"{reason}; .ci/ascend runs this without them")
    with use_backend("ascend"):
        yield


@pytest.fixture
def matmul_calls(ascend, monkeypatch):
    """The operands `(x, weight)` of each call of the vendor's grouped matmul."""
    calls, operator = [], matmuls._grouped_matmul

    def record(group_type, x, weight, *rest):
        calls.append((x, weight))
        return operator(group_type, x, weight, *rest)

    monkeypatch.setattr(matmuls, "_grouped_matmul", record)
    return calls


@pytest.fixture
def npu_rules(request):
    """The class `NpuRules`. The test is skipped unless the CPU models are loaded."""
    if not request.config.pluginmanager.hasplugin("tests.ascend.plugin"):
        pytest.skip("needs the CPU models, which .ci/ascend loads")
    from tests.ascend.rules import NpuRules

    return NpuRules

"""Let CPU tensors stand for NPU ones. Usage: `pytest -p tests.ascend.plugin --backend ascend`."""

import inspect
from functools import wraps

import pytest
import torch
import torch_npu
from torch.utils.checkpoint import DefaultDeviceType

from moe_kernels.backends import ascend
from tests.ascend import models
from tests.ascend.rules import NpuRules


def under_npu_rules(kernel):
    @wraps(kernel)
    def run(*args, **kwargs):
        with NpuRules():
            return kernel(*args, **kwargs)

    return run


def install():
    """Put the models and rules in force for the rest of this process."""
    patch, reason = pytest.MonkeyPatch(), ascend.unsupported_reason
    patch.setattr(ascend, "unsupported_reason", lambda device, dtype: reason(torch.device("npu"), dtype))
    patch.setattr(torch_npu._C, "_tensor_construct_from_storage", models.tiled_tensor)
    # torch_npu makes checkpointing and the optimizers start the device, even for CPU tensors.
    DefaultDeviceType.set_device_type("cpu")
    patch.setattr(inspect.getmodule(torch.optim.Optimizer), "_get_foreach_kernels_supported_devices", list)
    for name, kernel in inspect.getmembers(ascend.AscendBackend, inspect.isfunction):
        static = isinstance(inspect.getattr_static(ascend.AscendBackend, name), staticmethod)
        wrapped = under_npu_rules(kernel)
        patch.setattr(ascend.AscendBackend, name, staticmethod(wrapped) if static else wrapped)


def pytest_configure():
    install()


def pytest_collection_modifyitems(config, items):
    """Keep the tests that reach the back end, and those of this folder."""
    kept = [item for item in items if "backend" in item.fixturenames or item.path.parent.name == "ascend"]
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = kept

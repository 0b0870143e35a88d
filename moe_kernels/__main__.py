"""`python -m moe_kernels`: the versions, the back end that each device gets and why, and a self-check."""

import os
import platform
import shutil
import sys
from importlib.metadata import PackageNotFoundError, version

import torch
from torch import Tensor

from moe_kernels import expert_ffn
from moe_kernels.backends import default_backend

_TOLERANCE = 1e-2  # bfloat16 gives about 4e-3
_MADE_FOR = {
    "reference": "plain PyTorch, for a device without kernels of its own",
    "triton": "the portable kernels for NVIDIA GPUs",
    "hopper": "the kernels tuned for sm_90",
    "ascend": "the vendor's operators",
}


def _installed(distribution: str) -> str:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return "not installed"


def _compiler() -> str:
    """The one that Triton would choose."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return next(filter(None, map(shutil.which, names)), "none found; install gcc or clang, or set CC")


def _devices() -> dict[torch.device, str]:
    devices = {torch.device("cpu"): platform.machine()}
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        name = getattr(torch.get_device_module(accelerator), "get_device_name", lambda _: accelerator.type)
        for index in range(torch.accelerator.device_count()):
            devices[torch.device(accelerator.type, index)] = name(index)
    return devices


def _step(tensors: list[Tensor], ids: Tensor) -> list[Tensor]:
    x, gate_up, down, weights = leaves = [tensor.requires_grad_() for tensor in tensors]
    out = expert_ffn(x, gate_up, down, ids, weights)
    return [t.detach().cpu().double() for t in (out, *torch.autograd.grad(out.square().sum(), leaves))]


def _error(device: torch.device) -> float:
    """The worst relative error of a bfloat16 step's result and gradients, against float64 on the CPU."""
    generator = torch.Generator().manual_seed(0)
    shapes = (300, 128), (8, 128, 128), (8, 128, 64), (300, 2)
    tensors = [(torch.randn(shape, generator=generator) / 4).bfloat16() for shape in shapes]
    ids = torch.randint(-1, 7, (300, 2), generator=generator)  # some slots and one expert stay idle
    got = _step([t.to(device, copy=True) for t in tensors], ids.to(device))
    want = _step([t.double() for t in tensors], ids)
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(got, want, strict=True)]).max().item()


def main() -> int:
    """Print the report. The exit status is 1 if a check fails."""
    print(f"python: {platform.python_version()}")
    for distribution in ("moe-training-kernels", "torch", "triton", "torch-npu"):
        print(f"{distribution}: {_installed(distribution)}")
    print(f"C compiler, which Triton needs on a GPU: {_compiler()}")
    failed = False
    for device, name in _devices().items():
        backend, reason = default_backend(device, torch.bfloat16)
        print(f"{device} ({name}): {backend} back end, {reason or _MADE_FOR[backend]}", flush=True)
        error = _error(device)
        failed |= not error < _TOLERANCE
        print(f"  self-check {'passed' if error < _TOLERANCE else 'FAILED'}: relative error {error:.1e}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

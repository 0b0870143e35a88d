"""What a device can hold, and how fast it can be."""

import os
import re
import time
from pathlib import Path

import torch

# Dense bfloat16 TFLOP/s from NVIDIA's data sheets. The first name that is part of the device's counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def _name(device: torch.device) -> str:
    ask = getattr(torch.get_device_module(device), "get_device_name", None)
    return ask(device) if ask else device.type


def memory_bytes(device: torch.device) -> float:
    """All the memory of the device, or infinity where it does not tell."""
    if ask := getattr(torch.get_device_module(device), "mem_get_info", None):
        return ask(device)[1]
    if os.name != "posix":
        return float("inf")
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.is_file() else "max"
    return min(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), float(limit.replace("max", "inf")))


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """FLOPs a second: from the data sheet of a known card, and else the best of a few dense matmuls."""
    known = [peak for name, peak in _PEAKS.items() if re.search(rf"{name}\b", _name(device))]
    if known and dtype == torch.bfloat16:
        return known[0] * 1e12
    size = 256 if device.type == "cpu" else 4096
    matrix = torch.ones(size, size, device=device, dtype=dtype)
    seconds = []
    for _ in range(8):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)

"""A CUDA driver that runs nothing, under Triton's real C launcher. CPU tensors stand for the card's."""

import contextlib
import ctypes
import os
import re
import subprocess
import types
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver

SOURCE = """
#include <stdint.h>
#include <string.h>
void (*on_launch)(unsigned *, void **);
int cuLaunchKernelEx(unsigned *config, void *function, void **parameters, void **extra) {
  if (on_launch) on_launch(config, parameters);
  return 0;
}
int cuTensorMapEncodeTiled(uint64_t *map, int type, unsigned rank, uint64_t address, uint64_t *sizes,
                           uint64_t *strides, unsigned *box, unsigned *steps, int interleave, int swizzle) {
  memset(map, 0, 128);
  map[0] = address, map[1] = type << 8 | swizzle;
  for (unsigned i = 0; i < rank; i++)
    map[4 + i] = sizes[i] << 16 | box[i], map[9 + i] = i ? strides[i - 1] : 0;
  return 0;
}
int cuPointerGetAttribute(uint64_t *found, int attribute, uint64_t address) { *found = address; return 0; }
int cuCtxGetCurrent(uint64_t *context) { *context = 1; return 0; }
int cuDeviceGetAttribute(int *found) { *found = 227 * 1024; return 0; }
int cuFuncGetAttribute(int *found, int attribute) { *found = attribute ? 0 : 1024; return 0; }
int cuModuleLoadData(uint64_t *module) { *module = 1; return 0; }
int cuModuleGetFunction(uint64_t *function) { *function = 1; return 0; }
int cuDriverGetVersion(int *version) { *version = 13010; return 0; }
"""


def install(folder):
    """Build the driver in `folder`, and make Triton and torch see an H100. Returns the library."""
    callers = Path(driver.__file__).read_text() + Path(driver.__file__).with_suffix(".c").read_text()
    others = {name for name in re.findall(r"\bcu[A-Z]\w+", callers) if f" {name}(" not in SOURCE}
    rest = [f"int {name}{suffix}() {{ return 0; }}" for name in others for suffix in ("", "_v2", "_v3")]
    library = Path(folder, "libcuda.so.1")
    command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-x", "c", "-"]
    subprocess.run(command, input="\n".join([SOURCE, *dict.fromkeys(rest)]), text=True, check=True)
    Path(folder, "libcuda.so").symlink_to(library)
    stub, os.environ["TRITON_LIBCUDA_PATH"] = ctypes.CDLL(library, ctypes.RTLD_GLOBAL), str(folder)

    active = driver.CudaDriver()
    active.get_current_device, active.get_current_stream = lambda: 0, lambda device: 7
    active.get_current_target = lambda: GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(active)
    torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream = lambda: None, lambda index: 7
    torch.cuda.device = contextlib.nullcontext
    torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(
        major=9, minor=0, multi_processor_count=132, shared_memory_per_block_optin=227 * 1024
    )
    return stub


@pytest.fixture(scope="session")
def stub(tmp_path_factory):
    """For a run that loads this file as a plugin."""
    triton.knobs.cache.dir = str(tmp_path_factory.mktemp("cache"))
    return install(tmp_path_factory.mktemp("driver"))


@contextlib.contextmanager
def recording(stub, ptx):
    """Collect each launch's sizes, stream and parameter bytes. The kernel's code gives their lengths."""
    declared = re.findall(r"\.param .*?\.[a-z](\d+) .*?_param_\d+(?:\[(\d+)\])?", ptx)
    sizes, launches = [int(count or 1) * int(bits) // 8 for bits, count in declared], []

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.c_void_p))
    def on_launch(config, parameters):
        launches.append([*config[:7], config[8], *map(ctypes.string_at, parameters[: len(sizes)], sizes)])

    hook = ctypes.c_void_p.in_dll(stub, "on_launch")
    hook.value = ctypes.cast(on_launch, ctypes.c_void_p).value
    try:
        yield launches
    finally:
        hook.value = None

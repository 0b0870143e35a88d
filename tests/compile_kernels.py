"""Compile the kernels for a GPU that is not there: `python -m tests.compile_kernels 90 hopper`.

The back end runs on meta tensors, and each launch becomes a compilation. One JSON line for each says what
the kernel needs.
"""

import contextlib
import io
import json
import re
import sys
import tempfile
import types
import warnings
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from moe_kernels import ClampedSwiGLU, pack
from moe_kernels.backends.protocol import Plan, Product
from moe_kernels.backends.triton import TritonBackend, launch
from moe_kernels.experts.activations import resolve_activation
from moe_kernels.experts.step import Options, Step
from moe_kernels.modules import TopKRouter
from moe_kernels.ops.permutation import fake_plan
from moe_kernels.quant.packed import operand

# Bytes of shared memory that one program may use, from the CUDA programming guide.
SHARED_MEMORY = {
    80: 163 * 1024,
    86: 99 * 1024,
    89: 99 * 1024,
    90: 227 * 1024,
    100: 227 * 1024,
    120: 99 * 1024,
}


def pretend(capability):
    driver = types.SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    triton.knobs.nvidia.dump_ptxas_log = True
    torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(
        major=capability // 10,
        minor=capability % 10,
        multi_processor_count=132,
        shared_memory_per_block_optin=SHARED_MEMORY[capability],
    )
    launch._SHORT_PATH, launch._launch_slowly = False, compile_launch


def compile_launch(kernel, device, programs, arguments, options):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        compiled = kernel.warmup(*arguments, grid=(1,), **options)
    if log := printed.getvalue():  # nothing is printed for a kernel that was compiled before
        record = {
            "kernel": " ".join(f.__name__ for f in (kernel, *arguments) if callable(f) and hasattr(f, "fn")),
            "shared": compiled.metadata.shared,
            "registers": int(re.search(r"Used (\d+) registers", log)[1]),
            "spilled": int(re.search(r"(\d+) bytes spill stores", log)[1]),
            "serialised": "wgmma.mma_async instructions are serialized" in log,
            "barriers": [compiled.asm["ptx"].count(f"mbarrier.{verb}") for verb in ("init", "inval")],
            "races": races(compiled.asm["ttgir"]),
        }
        print(json.dumps(record), flush=True)


def races(ttgir):
    """Whether a loop goes round while a wgmma reads its left operand from registers, which ptxas reuses."""
    reading = False
    for line in ttgir.splitlines():
        if "ttng.warp_group_dot " in line and "isAsync = true" in line and "#ttg.dot_op" in line:
            reading = True
        elif "pendings = 0" in line:
            reading = False
        elif "scf.yield" in line and reading:
            return True
    return False


def empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def step(kernels, dtype, hidden, ffn, activation, **choices):
    """A forward and a backward pass. `choices` are those of `make_tensors`, `add`, `factor` and `fp8`."""
    add, factor, fp8 = choices.pop("add", False), choices.pop("factor", 1.0), choices.pop("fp8", False)
    tensors, wanted = make_tensors(dtype, hidden, ffn, activation.parts * ffn, **choices)
    getter = "get_fp8_backend" if fp8 else "get_backend"
    with mock.patch(f"moe_kernels.experts.step.{getter}", lambda *_: kernels):
        work = Step(tensors, Options("", True, False, fp8, "", "", factor, factor, activation), wanted)
    work.add = empty(len(tensors["group_ends"]), dtype=torch.bool) if add else None
    tensors |= work.forward()[1]
    work.backward_up(work.backward_down(tensors["x"]))


def make_tensors(
    dtype, hidden, ffn, pre, *, tokens=4096, experts=8, transposed=False, bias=False, rank=0, master=None
):
    """A step's tensors, and the names of those that get gradients. `master` is the weights' own dtype."""
    tensors = {"x": empty(tokens, hidden, dtype=dtype), "topk_weights": empty(tokens, 8, dtype=torch.float32)}
    frozen = Plan(*fake_plan(empty(tokens, 8, dtype=torch.int64), experts))._asdict()
    for name, (rows, columns) in {"up": (pre, hidden), "down": (hidden, ffn)}.items():
        weight = empty(experts, rows, columns, dtype=dtype)
        weight = weight.mT.contiguous().mT if transposed else weight
        (frozen if rank else tensors)[f"{name}.weight"] = weight.to(master or dtype)
        if master:
            frozen[f"{name}.part0"] = weight
        if bias:
            tensors[f"{name}.bias"] = empty(experts, rows, dtype=dtype)
        if rank:
            tensors[f"{name}.a"] = empty(experts, rank, columns, dtype=dtype)
            tensors[f"{name}.b"] = empty(experts, rows, rank, dtype=dtype)
    return tensors | frozen, list(tensors)


def ordering(kernels):
    kernels.plan(empty(4096, 8, dtype=torch.int64), 128)
    kernels.sort(empty(4, 100, dtype=torch.float32), False, None)
    kernels.sort(empty(1, 50_000, dtype=torch.bfloat16), True, None)
    parts = [empty(8, 64, dtype=torch.bfloat16), empty(64, 8, dtype=torch.float32).T]
    kernels.cat(parts, 0, empty(16, 64, dtype=torch.float32))
    kernels.top_k(empty(4096, 128, dtype=torch.float32), 8)
    config = TopKRouter(1, 128, 8, round_to=128)._config(torch.Size([4096]))
    kernels.routing.route(
        empty(4096, 128, dtype=torch.float32), empty(128, dtype=torch.float32), None, config
    )


def swiglu(kernels, **choices):
    step(kernels, torch.bfloat16, 2048, 768, resolve_activation("swiglu"), **choices)


def packed(kernels):
    """The matmul that decodes, along the stored rows and across them."""
    weight = operand(pack(empty(128, 1536, 2048, dtype=torch.bfloat16), "nf4"))
    groups = kernels.groups(empty(128, dtype=torch.int32), 16384)
    x = Product(empty(2048, 2048, dtype=torch.bfloat16), weight.mT, empty(16384, dtype=torch.int32))
    pre, _ = kernels.up(x, groups, resolve_activation("swiglu"), True)
    kernels.slice_m(Product(pre, weight), groups)


CASES = {
    "packed": packed,
    "ordering": ordering,
    "swiglu": swiglu,
    "adapters": lambda kernels: swiglu(kernels, rank=8),
    "master-weights": lambda kernels: swiglu(kernels, master=torch.float32, add=True, factor=0.5),
    "fp8": lambda kernels: swiglu(kernels, fp8=True),
    "fp8-options": lambda kernels: swiglu(kernels, fp8=True, rank=8, bias=True),
    "fp8-master-weights": lambda kernels: swiglu(kernels, fp8=True, master=torch.float32, add=True),
    "wide-autocast": lambda kernels: step(
        kernels, torch.bfloat16, 4096, 8192, resolve_activation("swiglu"), master=torch.float32
    ),
    "gpt-oss": lambda kernels: step(
        *(kernels, torch.float16, 2880, 2880),
        resolve_activation(ClampedSwiGLU(limit=7.0, alpha=1.702, up_offset=1.0), interleaved=True),
        transposed=True,
        bias=True,
        add=True,
    ),
    "least": lambda kernels: step(
        kernels, torch.bfloat16, 8, 32, resolve_activation("relu2"), experts=1, bias=True
    ),
    "odd": lambda kernels: step(kernels, torch.bfloat16, 1001, 333, resolve_activation("geglu")),
    "float32": lambda kernels: step(kernels, torch.float32, 2048, 768, resolve_activation("swiglu")),
}


def main(capability, backend, *cases):
    warnings.filterwarnings("error", "moe_kernels")  # no case may fall back
    pretend(int(capability))
    if backend == "hopper":
        from moe_kernels.backends.hopper import HopperBackend
    for case in cases:
        CASES[case](HopperBackend() if backend == "hopper" else TritonBackend())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as triton.knobs.cache.dir:
        main(*sys.argv[1:])

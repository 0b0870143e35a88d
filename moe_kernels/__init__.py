"""PyTorch building blocks for training mixture-of-experts models."""

from moe_kernels import _startup, migrations  # noqa: F401
from moe_kernels.backends import use_backend
from moe_kernels.backends.multiprocessors import spare_multiprocessors
from moe_kernels.experts import expert_ffn, expert_ffn_sorted
from moe_kernels.experts.activations import ClampedSwiGLU
from moe_kernels.experts.fp8 import fp8_weight_cache
from moe_kernels.ops import flops  # noqa: F401  (registers the formulas)
from moe_kernels.ops.cat import strided_cat
from moe_kernels.ops.grouped_matmul import grouped_matmul_slice_k, grouped_matmul_slice_m
from moe_kernels.ops.permutation import permute, unpermute
from moe_kernels.ops.sort import radix_sort
from moe_kernels.quant.packed import PackedWeight, pack

__all__ = [
    "ClampedSwiGLU",
    "PackedWeight",
    "expert_ffn",
    "expert_ffn_sorted",
    "fp8_weight_cache",
    "grouped_matmul_slice_k",
    "grouped_matmul_slice_m",
    "pack",
    "permute",
    "radix_sort",
    "spare_multiprocessors",
    "strided_cat",
    "unpermute",
    "use_backend",
]

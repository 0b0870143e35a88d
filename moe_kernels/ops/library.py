"""Custom ops for calls so short that the host's time counts."""

from collections.abc import Callable
from functools import reduce
from operator import or_

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

_PLAIN = ["BackendSelect", "ADInplaceOrView", "CPU", "CUDA", "AutogradCUDA", "AutocastCPU", "AutocastCUDA"]
_PLAIN_KEYS = reduce(or_, (DispatchKeySet(getattr(DispatchKey, name)).raw_repr() for name in _PLAIN))


def light_op(name: str) -> Callable[[Callable], torch._ops.OpOverload]:
    """Like `torch.library.custom_op`, for a function that changes no argument and returns new tensors.

    It leaves out the check of that promise at every call, which costs microseconds for each tensor.
    """

    def define(function: Callable) -> torch._ops.OpOverload:
        schema = torch.library.infer_schema(function, mutates_args=())
        torch.library.define(f"moe_kernels::{name}", schema, tags=[torch.Tag.pt2_compliant_tag])
        torch.library.register_kernel(f"moe_kernels::{name}", None, function)
        return getattr(torch.ops.moe_kernels, name).default

    return define


def host_op(name: str, fake: Callable, mutates: tuple[str, ...] = ()) -> Callable[[Callable], Callable]:
    """An op through which compiled code runs Python at every call: Inductor keeps it out of CUDA graphs."""

    def define(function: Callable) -> Callable:
        schema, qualified = torch.library.infer_schema(function, mutates_args=mutates), f"moe_kernels::{name}"
        tags = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe
        torch.library.define(qualified, schema, tags=tags)
        torch.library.register_kernel(qualified, None, function)
        torch.library.impl(qualified, "Autograd", torch.library.fallthrough_kernel)
        torch.library.register_fake(qualified, fake)
        return getattr(torch.ops.moe_kernels, name).default

    return define


def observed(*tensors: Tensor | None) -> bool:
    """Whether a compiler, a tracer, a mode or a special kind of tensor could tell an op from its function."""
    if torch.compiler.is_compiling():
        return True
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    for x in tensors:
        if x is not None:
            if type(x) not in (Tensor, torch.nn.Parameter):
                return True
            keys |= torch._C._dispatch_keys(x).raw_repr()
    return bool(keys & ~_PLAIN_KEYS)


def needs_dispatcher(x: Tensor) -> bool:
    """Whether an op on `x` is observed, or wanted by autograd."""
    return observed(x) or (x.requires_grad and torch.is_grad_enabled())

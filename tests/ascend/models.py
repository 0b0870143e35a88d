"""Strict CPU models of torch_npu's operators. docs/ascend.md says where each rule comes from.

The dispatcher checks each call against the real schema, and the real Meta kernel gives the result's shape
and dtype. A model raises `BrokenContract` wherever the operator would refuse a call or misread it, and leaves
NaN wherever the operator writes nothing.

A storage format is only a label here, kept on the storage so that views share it.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
import torch_npu
from torch.utils._pytree import tree_map_only

ND, NZ = 2, 29
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)

library = torch.library.Library("npu", "IMPL")


class BrokenContract(AssertionError):
    pass


def require(condition, rule):
    if not condition:
        raise BrokenContract(rule)


def model(function):
    library.impl(function.__name__, function, "CPU")
    return function


def unwritten(operator, *args, **kwargs):
    """What the real Meta kernel says that the operator returns, full of NaN."""
    args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (args, kwargs))
    result = getattr(torch.ops.npu, operator)(*args, **kwargs)
    return tree_map_only(torch.Tensor, lambda t: torch.full(t.shape, torch.nan, dtype=t.dtype), result)


def tiled_tensor(storage):
    """The model of `torch_npu._C._tensor_construct_from_storage`, for a storage in FRACTAL_NZ."""
    return torch.empty(storage.tiled_shape, device="meta")


@model
def get_npu_format(x):
    return NZ if hasattr(x.untyped_storage(), "tiled_shape") else ND


library.impl("get_npu_format", get_npu_format, "Meta")


@model
def npu_format_cast(x, acl_format):
    require(acl_format == NZ and x.dim() >= 2, "only the cast of matrices to FRACTAL_NZ is modelled")
    require(x.is_contiguous() and x.nbytes == x.untyped_storage().nbytes(), "the cast takes a whole storage")
    result = x.clone()
    if torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") == b"enable":
        result.untyped_storage().tiled_shape = x.shape
    return result


def require_dense(*tensors):
    for tensor in tensors:
        require(get_npu_format(tensor) == ND, "the operand must be in ND format")
        require(tensor.is_contiguous() and tensor.numel(), "the operand must be contiguous and not empty")


def is_transposed(x):
    """CANN's test, which goes by strides alone, even on axes of size 1."""
    rows, columns = x.shape[-2:]
    return x.stride()[-2:] == (1, rows) and (x.dim() == 2 or x.stride(0) == rows * columns)


def require_tiles(weight):
    require(weight.dtype in HALVES, "an NZ weight must be float16 or bfloat16")
    require(
        weight.shape[1] % 16 == weight.shape[2] % 16 == 0, "an NZ weight's widths must be multiples of 16"
    )
    stored, tiled = weight.mT if is_transposed(weight) else weight, tiled_tensor(weight.untyped_storage())
    require((stored.shape, stored.stride()) == (tiled.shape, tiled.stride()), "an NZ weight must be whole")


def require_operands(x, weight, bias, groups, group_type):
    require(x.dtype in FLOATS and weight.dtype == x.dtype, "x and weight must share a float dtype")
    require(x.dim() == 2 and weight.dim() == (2 if group_type else 3), "x or weight has the wrong rank")
    require(x.shape[1] == weight.shape[-2], "the inner sizes must agree")
    require(x.numel() and weight.numel(), "x and weight must not be empty")
    require(get_npu_format(x) == ND, "x must be in ND format")
    for operand in (x, weight):
        require(operand.shape[-2 if is_transposed(operand) else -1] < 65536, "an innermost axis is too long")
    if group_type == 2:
        require(is_transposed(x), "slice-K needs x transposed")
        require(not is_transposed(weight) or weight.numel() == 1, "slice-K needs weight not transposed")
        require(get_npu_format(weight) == ND and bias is None, "slice-K takes no NZ weight and no bias")
        return
    require(not is_transposed(x) or x.numel() == 1, "slice-M needs x not transposed")
    require(len(weight) == groups, "each group needs a weight")
    if get_npu_format(weight) == NZ:
        require_tiles(weight)
    if bias is not None:
        require_dense(bias)
        require(bias.shape == (groups, weight.shape[2]), "bias must be [G, N]")
        require(
            bias.dtype == (x.dtype if x.dtype == torch.float16 else torch.float32), "bias has the wrong dtype"
        )


@model
def npu_grouped_matmul(xs, weights, *, bias=None, group_list, split_item, group_type, group_list_type=0):
    require(split_item == 2 and group_type in (0, 2) and group_list_type == 0, "this mode is not modelled")
    (x,), (weight,), (offsets,) = xs, weights, bias or [None]
    require_dense(group_list)
    require(group_list.dtype == torch.int64 and group_list.dim() == 1, "group_list must be an int64 vector")
    require(len(group_list) <= 1024, "there can be at most 1,024 groups")
    require_operands(x, weight, offsets, len(group_list), group_type)
    bounds = [0, *group_list.tolist()]
    require(bounds == sorted(bounds), "group_list must not fall")
    require(bounds[-1] <= x.shape[1 if group_type else 0], "group_list must end within x")
    options = {"bias": bias, "group_list": group_list, "split_item": split_item, "group_type": group_type}
    (out,) = unwritten("npu_grouped_matmul", xs, weights, **options)
    with torch.autocast("cpu", enabled=False):
        for g, (start, end) in enumerate(pairwise(bounds)):
            if group_type == 2:
                out[g] = x[:, start:end].float() @ weight[start:end].float()
            elif start < end:
                product = x[start:end].float() @ weight[g].float()
                out[start:end] = product if offsets is None else product + offsets[g]
    return [out]


@model
def npu_moe_token_unpermute(rows, index, probs=None):
    factors = torch.ones(len(index), 1) if probs is None else probs  # without probs, nothing is summed
    require_dense(rows, index, factors)
    require(rows.dtype in FLOATS and factors.dtype in FLOATS, "the rows and probs must be floats")
    require(index.dtype == torch.int32 and len(index) == factors.numel(), "each prob needs an int32 index")
    require(factors.shape[1] <= 512, "K can be at most 512")
    require(index.min() >= 0, "a negative index is read outside the rows")
    out = unwritten("npu_moe_token_unpermute", rows, index, probs)
    index = index.view(factors.shape)
    terms = rows[index.clamp(max=len(rows) - 1)].float() * factors[:, :, None]
    skipped = index >= len(rows)  # some of the kernels read a row whose factor is 0
    return out.copy_(terms.masked_fill(skipped[:, :, None], 0).sum(1))


def require_floats(x, *others):
    require_dense(x, *others)
    require(
        x.dtype in FLOATS and all(t.dtype == x.dtype for t in others), "the operands must share a float dtype"
    )


def halves(x):
    require(x.shape[-1] % 2 == 0, "the width must be even")
    return x.float().chunk(2, -1)


@model
def npu_swiglu(x):
    require_floats(x)
    gate, up = halves(x)
    return unwritten("npu_swiglu", x).copy_(F.silu(gate) * up)


@model
def npu_swiglu_backward(grad, x):
    require_floats(x, grad)
    gate, up = halves(x)
    require(grad.shape == gate.shape, "the gradient must be half as wide")
    slope = gate.sigmoid() * (1 + gate * (1 - gate.sigmoid()))
    return unwritten("npu_swiglu_backward", grad, x).copy_(
        torch.cat([grad * up * slope, grad * F.silu(gate)], -1)
    )


@model
def npu_gelu(x):
    require_floats(x)
    return unwritten("npu_gelu", x).copy_(F.gelu(x))


@model
def npu_gelu_backward(grad, x):
    require_floats(x, grad)
    require(grad.shape == x.shape, "the gradient must have the input's shape")
    return unwritten("npu_gelu_backward", grad, x).copy_(torch.ops.aten.gelu_backward(grad, x))

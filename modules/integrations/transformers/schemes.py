"""How the libraries that write packed checkpoints name and lay out a weight's codes and scales.

Each reader takes a function that reads a tensor by what its name adds to the weight's stem.
"""

import json
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_kernels.quant import int4, nf4
from moe_kernels.quant.format import count_blocks, scale_blocks, to_blocks
from moe_kernels.quant.packed import from_parts

Read = Callable[[str], Tensor]


class Scheme(NamedTuple):
    """One library's way to store a weight in one format."""

    format: str
    weight: str  # what the stem takes to become the dense weight's name
    needs: tuple[str, ...]  # what it takes to become each stored tensor's; the first is the most telling
    read: Callable[[Read], Tensor]
    may_have: tuple[str, ...] = ()


def _weight(format: str, parts: tuple[Tensor, ...], columns: int) -> Tensor:
    """A packed matrix or stack, as the codes `parts[0]` are one or the other."""
    if parts[0].dim() == 2:
        return _weight(format, tuple(part[None] for part in parts), columns)[0]
    return from_parts(parts, format, parts[0].shape[1], columns, torch.float32)


def _bytes(tensor: Tensor, *dtypes: torch.dtype) -> Tensor:
    if tensor.dtype not in dtypes:
        raise ValueError(f"expected {dtypes[0]}, found {tensor.dtype}")
    return tensor.view(torch.uint8)


def _block_fp8(codes: str, scales: str, read: Read) -> Tensor:
    data, factors = _bytes(read(codes), torch.float8_e4m3fn), read(scales)
    if factors.dtype == torch.uint8:  # powers of two, stored as their exponents
        factors = factors.view(torch.float8_e8m0fnu)
    return _weight("fp8", (data, factors.float()), data.shape[-1])


def _gpt_oss(read: Read) -> Tensor:
    codes = read("_blocks").flatten(-2)
    return _weight("mxfp4", (codes, read("_scales")), 2 * codes.shape[-1]).mT  # the model's is [E, in, out]


def _compressed_mxfp4(read: Read) -> Tensor:
    codes = read(".weight_packed")
    return _weight("mxfp4", (codes, read(".weight_scale")), 2 * codes.shape[-1])


def _nvfp4(codes: Tensor, scales: Tensor, factor: Tensor | float, divisor: Tensor | float) -> Tensor:
    outer = torch.tensor([float(factor), float(divisor)], dtype=torch.float32).expand(*codes.shape[:-1], 2)
    return _weight("nvfp4", (codes, _bytes(scales, torch.float8_e4m3fn), outer), 2 * codes.shape[-1])


def _modelopt_nvfp4(read: Read) -> Tensor:
    return _nvfp4(read(".weight"), read(".weight_scale"), read(".weight_scale_2"), 1.0)


def _compressed_nvfp4(read: Read) -> Tensor:
    return _nvfp4(read(".weight_packed"), read(".weight_scale"), 1.0, read(".weight_global_scale"))


def _compressed_int4(groups: Collection[int], read: Read) -> Tensor:
    codes, scales = _bytes(read(".weight_packed"), torch.int32), read(".weight_scale")
    columns = int(read(".weight_shape")[-1])
    group = next((size for size in groups if count_blocks(columns, size) == scales.shape[-1]), None)
    if group is None:
        raise ValueError(
            f"{scales.shape[-1]} scales for {columns} columns fit no group_size of {sorted(groups)}"
        )
    scales = scales.repeat_interleave(group // int4.BLOCK, -1)[..., : count_blocks(columns, int4.BLOCK)]
    return _weight("int4", (to_blocks(codes, int4.BLOCK // 2).flatten(-2), scales), columns)


def _bitsandbytes_nf4(read: Read) -> Tensor:
    state = json.loads(bytes(read(".quant_state.bitsandbytes__nf4").tolist()))
    if state["blocksize"] % nf4.BLOCK or len(state["shape"]) != 2:
        raise ValueError(
            f"nf4 with blocksize {state['blocksize']} and shape {state['shape']} is not supported"
        )
    if read(".quant_map").tolist() != list(nf4.QUANTILES):
        raise ValueError("its quant_map is not NF4's")
    largest = read(".absmax")
    if "nested_offset" in state:  # the scales are 8-bit codes themselves
        values = to_blocks(read(".nested_quant_map")[largest.int()], state["nested_blocksize"]).flatten()
        largest = scale_blocks(values, read(".nested_absmax"), len(largest)) + state["nested_offset"]
    rows, columns = state["shape"]
    largest = largest.repeat_interleave(state["blocksize"] // nf4.BLOCK)[
        : count_blocks(rows * columns, nf4.BLOCK)
    ]
    codes = read("").flatten().view(torch.uint8)
    codes = F.pad(codes, (0, -len(codes) % (nf4.BLOCK // 2)))
    return from_parts((codes[None], largest[None]), "nf4", rows, columns, torch.float32)[0]


_NF4_EXTRAS = ".nested_absmax", ".nested_quant_map"
_NF4 = Scheme(
    "nf4", "", (".quant_state.bitsandbytes__nf4", "", ".absmax", ".quant_map"), _bitsandbytes_nf4, _NF4_EXTRAS
)
_FP8 = Scheme("fp8", "", ("_scale_inv", ""), partial(_block_fp8, "", "_scale_inv"))
_GPT_OSS = Scheme("mxfp4", "", ("_blocks", "_scales"), _gpt_oss)
_MODELOPT = Scheme("nvfp4", ".weight", (".weight_scale_2", ".weight", ".weight_scale"), _modelopt_nvfp4)
_PACKED = ".weight_packed", ".weight_scale"


def schemes_of(settings: dict[str, Any] | None) -> list[Scheme]:
    """The schemes that a checkpoint's `quantization_config` declares. One that we do not know raises."""
    if not settings:
        return []
    method = settings.get("quant_method", "bitsandbytes" if "load_in_4bit" in settings else None)
    if method == "fp8":
        _require(method, settings, weight_block_size=[[128, 128]], fmt=["e4m3", None])
        return [_FP8]
    if method == "mxfp4":
        return [_GPT_OSS]
    if method == "modelopt":
        _require(method, settings, quant_algo=["NVFP4", "W4A16_NVFP4"], group_size=[16, None])
        return [_MODELOPT]
    if method == "bitsandbytes":
        _require(method, settings, load_in_4bit=[True], bnb_4bit_quant_type=["nf4"])
        return [_NF4]
    if method == "compressed-tensors":
        return _compressed_schemes(settings)
    raise ValueError(
        f"the checkpoint's quant_method {method!r} is not supported. "
        "These are: fp8, mxfp4, modelopt, compressed-tensors and bitsandbytes"
    )


def _compressed_schemes(settings: dict[str, Any]) -> list[Scheme]:
    require = partial(_require, "compressed-tensors")
    require(settings, transform_config=[None, {}], quantization_status=["compressed"])
    require(settings.get("sparsity_config") or {}, format=[None, "dense"])
    schemes, group_sizes = [], set()
    for group in settings["config_groups"].values():
        weights, stored_as = group.get("weights") or {}, group.get("format") or settings.get("format")
        require(weights, symmetric=[True, None], actorder=[None, False, "weight", "static"])
        if stored_as == "pack-quantized":
            require(weights, type=["int"], num_bits=[4], strategy=["group"], group_size=[32, 64, 128])
            group_sizes.add(weights["group_size"])
            read = partial(_compressed_int4, group_sizes)
            schemes.append(Scheme("int4", ".weight", (".weight_shape", *_PACKED), read))
        elif stored_as == "nvfp4-pack-quantized":
            require(weights, group_size=[16])
            schemes.append(Scheme("nvfp4", ".weight", (".weight_global_scale", *_PACKED), _compressed_nvfp4))
        elif stored_as == "mxfp4-pack-quantized":
            require(weights, group_size=[32])
            schemes.append(Scheme("mxfp4", ".weight", _PACKED, _compressed_mxfp4))
        elif stored_as in ("float-quantized", "naive-quantized"):
            require(weights, type=["float"], num_bits=[8], strategy=["block"], block_structure=[[128, 128]])
            read = partial(_block_fp8, ".weight", ".weight_scale")
            schemes.append(Scheme("fp8", ".weight", (".weight_scale", ".weight"), read))
        else:
            raise ValueError(f"the checkpoint's compressed-tensors format {stored_as!r} is not supported")
    return sorted(schemes, key=lambda scheme: -len(scheme.needs))  # one's tensors may include another's


def _require(method: str, settings: dict[str, Any], **allowed: list) -> None:
    for name, values in allowed.items():
        if (found := settings.get(name)) not in values:
            wanted = " or ".join(repr(value) for value in values if value is not None)
            raise ValueError(
                f"the checkpoint's {method} scheme with {name}={found!r} is not supported, only {wanted}"
            )

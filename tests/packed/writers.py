"""Packed checkpoints as their own libraries write them, with the numbers that those libraries read back."""

import json
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.hf_models import strengthen, tiny_config, transformers


def fp8(weight):
    """transformers takes only whole blocks, so a ragged matrix is padded for it with zeros."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config())
    rows, columns = weight.shape[-2:]
    padded = F.pad(weight, (0, -columns % 128, 0, -rows % 128))
    codes, scales = Fp8Quantize(quantizer).convert({"x.weight": [padded]}).values()
    decoded = Fp8Dequantize(quantizer)._dequantize_one(codes, scales).bfloat16()
    stored = {"": codes[..., :rows, :columns], "_scale_inv": scales}
    return stored, decoded[..., :rows, :columns], {"quant_method": "fp8", "weight_block_size": [128, 128]}


def _compressed(preset, format, weight, **changes):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = scheme.weights.model_copy(update=changes)
    state = {"weight": weight}
    if format.startswith("nvfp4"):
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    if arguments.group_size:
        groups = weight.unflatten(1, (-1, arguments.group_size))
    else:
        groups = weight.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).transpose(1, 2).flatten(2)
    limits = groups.amin(-1), groups.amax(-1)
    state["weight_scale"] = calculate_qparams(*limits, arguments, state.get("weight_global_scale"))[0]
    compressor = BaseCompressor.get_value_from_registry(format)
    stored = compressor.compress(state, scheme)
    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=format, quantization_status="compressed"
    )
    decoded = compressor.decompress(stored, scheme)["weight"].bfloat16()
    return {k.removeprefix("weight"): v for k, v in stored.items()}, decoded, config.model_dump(mode="json")


def int4(weight):
    return _compressed("W4A16", "pack-quantized", weight, group_size=32)


def int4_by_128(weight):
    return _compressed("W4A16", "pack-quantized", weight)


def fp8_compressed(weight):
    return _compressed("FP8_BLOCK", "float-quantized", weight)


def nvfp4(weight):
    return _compressed("NVFP4A16", "nvfp4-pack-quantized", weight)


def mxfp4(weight):
    return _compressed("MXFP4A16", "mxfp4-pack-quantized", weight)


def nvfp4_modelopt(weight):
    """compressed-tensors' codes under ModelOpt's names, decoded by ModelOpt's formula."""
    stored = nvfp4(weight)[0]
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    factor = 1 / stored["_global_scale"][0]
    values = unpack_fp4_from_uint8(stored["_packed"], *weight.shape).float()
    decoded = values * (stored["_scale"].float() * factor).repeat_interleave(16, 1)
    stored = {"": stored["_packed"], "_scale": stored["_scale"], "_scale_2": factor}
    return stored, decoded.bfloat16(), {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def mxfp4_gpt_oss(weight):
    """`weight` is `[E, in, out]`. compressed-tensors makes the codes, and transformers reads them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    each = [mxfp4(matrix.T.contiguous())[0] for matrix in weight]
    blocks = torch.stack([stored["_packed"] for stored in each]).unflatten(2, (-1, 16))
    scales = torch.stack([stored["_scale"] for stored in each])
    return (
        {"_blocks": blocks, "_scales": scales},
        convert_moe_packed_tensors(blocks, scales),
        {"quant_method": "mxfp4"},
    )


def nf4(weight, nested=False):
    bnb = pytest.importorskip("bitsandbytes.functional")
    codes, state = bnb.quantize_4bit(weight, blocksize=64, quant_type="nf4", compress_statistics=nested)
    stored = {"": codes} | {f".{name}": tensor for name, tensor in state.as_dict(packed=True).items()}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    with torch.compiler.set_stance("force_eager"):
        return stored, bnb.dequantize_4bit(codes, state), config.to_dict()


def nf4_nested(weight):
    return nf4(weight, nested=True)


def save_dense(folder, family="qwen3_moe", hidden=64, width=32, **settings):
    """A tiny bfloat16 model, with its experts under the names that its publisher uses."""
    sizes = {"hidden_size": hidden, "intermediate_size": width, "head_dim": hidden // 2}
    if family in ("qwen3_moe", "deepseek_v3"):
        sizes["moe_intermediate_size"] = width
    if family == "deepseek_v3":
        del sizes["head_dim"]
    config = tiny_config(transformers.CONFIG_MAPPING[family], **sizes | settings)
    model = strengthen(transformers.AutoModelForCausalLM.from_config(config)).bfloat16()
    model.save_pretrained(folder)
    return model


def save_packed(folder, write, family="qwen3_moe", also=(), **sizes):
    """Write a checkpoint to `folder / "packed"`, and its decoded twin to `folder / "dense"`.

    The experts are packed, and the matrices whose names hold one of `also`.
    """
    save_dense(folder / "dense", family, **sizes)
    dense, packed = load_file(folder / "dense/model.safetensors"), {}
    for key, weight in dense.items():
        if "bias" not in key and any(part in key for part in ("experts.", *also)):
            stored, dense[key], settings = write(weight)
            packed |= {key + suffix: tensor for suffix, tensor in stored.items()}
        else:
            packed[key] = weight
    (folder / "packed").mkdir()
    for name, tensors in ("dense", dense), ("packed", packed):
        save_file(
            {key: x.contiguous().clone() for key, x in tensors.items()}, folder / name / "model.safetensors"
        )
    config = json.loads((folder / "dense/config.json").read_text()) | {"quantization_config": settings}
    (folder / "packed/config.json").write_text(json.dumps(config))
    return folder / "packed"

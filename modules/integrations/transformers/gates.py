"""Which fused activation, if any, is exactly the gate of a transformers experts module.

A gate is known by a digest of its statements. Its class's name would not do: a subclass, a patch or a new
release can put other arithmetic behind the same name. Whatever is not known here runs unfused.
"""

import ast
import hashlib
import inspect
import textwrap
from functools import cache
from types import CodeType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import activations

from moe_kernels import ClampedSwiGLU

_FUNCTIONS = {  # the type of `act_fn` -> its name here
    activations.SiLUActivation: "silu",
    nn.SiLU: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    nn.ReLU: "relu",
    activations.ReLUSquaredActivation: "relu2",
}
_GATED = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh", "relu": "reglu"}
_UNGATED = {name: name for name in ("silu", "gelu", "relu", "relu2")}

_GATES = {  # digest of `_apply_gate` -> a family that has it
    "e0dd9c373504e94b": "default",
    "09826a8b199dad9d": "default",  # the same in float32, as our kernels compute it
    "71529536b1762a73": "deepseek_v4",
    "d0727b6385447f99": "glm5_next",
    "d2280d6cb449ef4d": "gpt_oss",
    "c2cd555edece6a1a": "minimax_m3_vl",
    "16dda23ffa1117db": "openai_privacy_filter",
    "3528543642a20143": "step3p7",
}

Fused = tuple[str | ClampedSwiGLU, bool]  # `activation` and `interleaved`, for `expert_ffn`


def fused_activation(experts: Any) -> Fused | None:
    """How `expert_ffn` computes this module's gate or activation, or None if it cannot."""
    function = _function_name(getattr(experts, "act_fn", None))
    if not experts.has_gate:
        return _named(_UNGATED, function)
    gate = None if "_apply_gate" in experts.__dict__ else _gate_name(type(experts)._apply_gate)
    if gate == "default" or (gate == "step3p7" and experts.limit is None):
        return _named(_GATED, function)
    if gate == "deepseek_v4" and function == "silu":
        return _clamped(experts.limit)
    if gate == "glm5_next":
        return _clamped(experts.swiglu_limit)
    if gate == "minimax_m3_vl":
        return _clamped(experts.swiglu_limit, experts.swiglu_alpha, 1.0)
    if gate in ("gpt_oss", "openai_privacy_filter"):
        return _clamped(experts.limit, experts.alpha, 1.0, interleaved=gate == "gpt_oss")
    return None


def _named(names: dict[str, str], function: str) -> Fused | None:
    return (names[function], False) if function in names else None


def _clamped(limit: Any, alpha: Any = 1.0, up_offset: float = 0.0, interleaved: bool = False) -> Fused | None:
    if not (isinstance(limit, (int, float)) and isinstance(alpha, (int, float)) and limit > 0):
        return None  # a learned constant, for one, needs its gradient
    return ClampedSwiGLU(limit=limit, alpha=alpha, up_offset=up_offset), interleaved


def _function_name(act_fn: Any) -> str:
    """Empty if `act_fn` is unknown, or is patched or hooked and so has to be called."""
    if not isinstance(act_fn, nn.Module):
        return "silu" if act_fn is F.silu else ""
    if "forward" in act_fn.__dict__ or act_fn._forward_hooks or act_fn._forward_pre_hooks:
        return ""
    return _FUNCTIONS.get(type(act_fn), "")


@torch.compiler.assume_constant_result
def _gate_name(gate: Any) -> str | None:
    # Only in transformers' own files is it sure what `F` and `torch` stand for.
    if not inspect.isfunction(gate) or not gate.__globals__.get("__name__", "").startswith("transformers."):
        return None
    return _GATES.get(_digest(gate.__code__))


@cache
def _digest(code: CodeType) -> str:
    """Of a function's statements, without its docstring, comments and layout. Empty if it has no source."""
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return ""
    if not isinstance(function, ast.FunctionDef):
        return ""
    statements = function.body[1:] if ast.get_docstring(function) else function.body
    return hashlib.sha256("\n".join(map(ast.unparse, statements)).encode()).hexdigest()[:16]

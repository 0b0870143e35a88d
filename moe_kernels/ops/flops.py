"""What the matmul ops count for in `FlopCounterMode`.

The counts come from shapes alone, so rows without an expert count too. As in PyTorch's own formulas, a
multiply-add is two, and biases and activations are nothing.
"""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from moe_kernels.experts.autograd import unflatten
from moe_kernels.ops import grouped_matmul  # noqa: F401  (it defines the ops)
from moe_kernels.ops.routing import logits  # noqa: F401

# Without Triton this import logs a warning about Triton kernels, which does not concern our ops.
_log = logging.getLogger("torch.utils.flop_counter")
_was_disabled, _log.disabled = _log.disabled, True
from torch.utils.flop_counter import register_flop_formula  # noqa: E402

_log.disabled = _was_disabled

Shape = Sequence[int]
ops = torch.ops.moe_kernels


def _matmul(rows: int, weight: Shape) -> int:
    return 2 * rows * weight[-2] * weight[-1]


@register_flop_formula([ops.slice_m, ops.slice_k, ops.slice_k_add])
def _grouped_matmul(a: Shape, b: Shape, *_: Any, **__: Any) -> int:
    return _matmul(a[0], b)


def _step(shapes: dict[str, Shape], names: list[str]) -> int:
    """One matmul over all rows with each of the named matrices that the step has."""
    rows = shapes.get("tokens", shapes["x"])[0]
    return sum(_matmul(rows, shapes[name]) for name in names if name in shapes and not name.endswith("bias"))


_UP, _DOWN = ["up.weight", "up.a", "up.b"], ["down.weight", "down.a", "down.b"]


@register_flop_formula(ops.expert_ffn)
def _forward(*arguments: Any, **_: Any) -> int:
    return _step(unflatten(*arguments)[0], _UP + _DOWN)


@register_flop_formula(ops.expert_ffn_backward)
def _backward(stage: str, grad: Shape, wanted: str, *arguments: Any, **_: Any) -> int:
    shapes, names = unflatten(*arguments)[0], [name for name in wanted.split() if "." in name]
    if stage != "up":  # the activations' gradient is always computed
        names += _DOWN
    if stage != "down":
        names += _UP if "x" in wanted.split() else ["up.b"]
    return _step(shapes, [*names, *_UP, "down.a"] if stage == "sliced" else names)


@register_flop_formula(torch.ops.moe_kernels.router_logits)
def _(x: torch.Size, weight: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * x[0] * x[1] * weight[0]

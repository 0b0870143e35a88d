"""What the matmul ops count for in `FlopCounterMode`.

The counts come from shapes alone, so rows without an expert count too. As in PyTorch's own formulas, a
multiply-add is two, and biases and activations are nothing.
"""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from moe_kernels.experts.ops import wanted_of
from moe_kernels.ops import grouped_matmul  # noqa: F401  (it defines the ops)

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


@register_flop_formula(ops.expert_ffn)
def _forward(x: Shape, weights: Shape, gate_up: Shape, down: Shape, *_: Any, out_shape: tuple) -> int:
    rows = out_shape[2][0]  # of the plan's `order`
    return _matmul(rows, gate_up) + _matmul(rows, down)


@register_flop_formula(ops.expert_ffn_backward)
def _backward(
    stage: str, grad: Shape, pre: Shape | None, inputs: list, plan: list, needs: list, *_: Any, **__: Any
) -> int:
    rows, (gate_up, down), wanted = plan[0][0], inputs[2:4], wanted_of(stage, needs)
    through_up = ("x" in wanted) + ("gate_up" in wanted) + (stage == "sliced")  # slices recompute `pre`
    through_down = ("down" in wanted) + (stage != "up")  # the activations' gradient is always computed
    return through_up * _matmul(rows, gate_up) + through_down * _matmul(rows, down)

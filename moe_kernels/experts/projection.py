"""One of the experts' two linear maps, as a host hands it to the step."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class LowRank(NamedTuple):
    """An adapter: expert e computes with `weight[e] + b[e] @ a[e]`, a sum that is never built."""

    a: Tensor  # [E, rank, in]
    b: Tensor  # [E, out, rank], with the adapter's scale in it


class GradientSink(NamedTuple):
    """Where a projection's gradients go. `torch.compile` breaks its graph at a `buffer` or a `defer`.

    Attributes:
        buffer: takes the weight's gradient in place of autograd. It has its shape, in any float dtype.
        add: add to what `buffer` holds.
        factor: multiplies the gradients of the weight, the bias and the adapter.
        defer: in place of `buffer`, for a caller that chooses the time. Backward hands it a job, and
            `job(buffer, add)` computes the weight's gradient. A low-memory step has by then computed it.
    """

    buffer: Tensor | None = None
    add: bool = False
    factor: float = 1.0
    defer: Callable[[Callable[[Tensor, bool], None]], object] | None = None


class Projection(NamedTuple):
    """Expert e maps a row to `(weight[e] + adapter) @ row + bias[e]`."""

    weight: Tensor  # [E, out, in], any strides
    bias: Tensor | None = None  # [E, out]
    adapter: LowRank | None = None
    sink: GradientSink | None = None

"""The activations: torch_npu's fused SwiGLU, and the plain formulas in float32 for the others."""

import torch
from torch import Tensor

from moe_kernels.backends.activation import FUNCTIONS, Activation, Function
from moe_kernels.backends.ascend.layout import row_major

npu = torch.ops.npu

_SWIGLU = Activation("silu", gated=True)

# On an NPU, torch's own GELU is the tanh approximation whatever it is asked for.
_FUNCTIONS = FUNCTIONS | {
    "gelu": Function(
        lambda x: npu.npu_gelu(row_major(x)),
        lambda grad, x: npu.npu_gelu_backward(row_major(grad), row_major(x)),
    )
}


def forward(activation: Activation, pre: Tensor) -> Tensor:
    """`activation(pre)`, in the dtype of `pre`."""
    if activation == _SWIGLU and pre.numel():
        return npu.npu_swiglu(row_major(pre))
    return activation(pre.float(), _FUNCTIONS).to(pre.dtype)


def backward(activation: Activation, grad: Tensor, pre: Tensor) -> Tensor:
    """The gradient of `pre`, in its dtype, from the float32 gradient of the result."""
    if activation == _SWIGLU and pre.numel():
        return npu.npu_swiglu_backward(row_major(grad.to(pre.dtype)), row_major(pre))
    return activation.backward(grad, pre.float(), _FUNCTIONS).to(pre.dtype)

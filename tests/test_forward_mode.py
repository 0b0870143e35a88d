"""No op has a forward-mode derivative, and none drops a tangent in silence."""

import pytest
import torch
from torch.autograd import forward_ad

import moe_kernels as mk

IDS, ENDS = torch.tensor([[0], [1], [1], [0]]), torch.tensor([2, 4])
MATRIX, STACK = torch.randn(4, 4), torch.randn(2, 4, 4)
PLAN = mk.permute(MATRIX, IDS, 2)[1]
CALLS = {  # each takes a 4 x 4 matrix
    "expert_ffn's x": lambda t: mk.expert_ffn(t, STACK, STACK, IDS, MATRIX[:, :1], activation="silu"),
    "its weights": lambda t: mk.expert_ffn(MATRIX, STACK, STACK, IDS, t[:, :1], activation="silu"),
    "its bias": lambda t: mk.expert_ffn(
        MATRIX, STACK, STACK, IDS, MATRIX[:, :1], activation="silu", down_bias=t[:2], low_memory=True
    ),
    "expert_ffn_sorted": lambda t: mk.expert_ffn_sorted(MATRIX, STACK * t, STACK, ENDS, activation="silu"),
    "slice-M": lambda t: mk.grouped_matmul_slice_m(t, STACK, ENDS),
    "slice-K": lambda t: mk.grouped_matmul_slice_k(MATRIX, t, ENDS),
    "permute": lambda t: mk.permute(t, IDS, 2)[0],
    "unpermute": lambda t: mk.unpermute(MATRIX, PLAN, t[:, :1]),
    "radix_sort": lambda t: mk.radix_sort(t)[0],
    "strided_cat": lambda t: mk.strided_cat([MATRIX, t]),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
refused = pytest.raises(NotImplementedError, match="forward-mode")


@every_call
def test_a_dual_input_is_refused(call):
    with forward_ad.dual_level():
        call(MATRIX)  # one without a tangent is not
        with refused:
            call(forward_ad.make_dual(MATRIX, torch.ones(4, 4)))


@every_call
@pytest.mark.parametrize("transform", [lambda f: lambda t: torch.func.jvp(f, (t,), (t,)), torch.func.jacfwd])
def test_a_transform_is_refused(call, transform):
    with refused:
        transform(call)(MATRIX)


@every_call
def test_a_tangent_of_the_gradient_is_carried_or_refused(call):
    leaf = MATRIX.clone().requires_grad_()
    out = call(leaf)
    tangent = torch.randn_like(out)
    (want,) = torch.autograd.grad(out, leaf, tangent, retain_graph=True)
    with forward_ad.dual_level():
        try:
            (grad,) = torch.autograd.grad(out, leaf, forward_ad.make_dual(torch.ones_like(out), tangent))
        except NotImplementedError as error:
            assert "forward-mode" in str(error)
        else:
            torch.testing.assert_close(forward_ad.unpack_dual(grad).tangent, want)

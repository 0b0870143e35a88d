"""`permute` and `unpermute` against indexing in float64, on every back end."""

import pytest
import torch

from moe_kernels import permute, unpermute
from moe_kernels.ops.permutation import combine_op, gather_op, plan_op
from tests.cases import poison_free_memory
from tests.oracle import assert_close


def sorted_slots(ids, experts):
    """The slots that have an expert, stably sorted by it."""
    flat = ids.flatten().tolist()
    return torch.tensor(
        sorted((i for i, e in enumerate(flat) if 0 <= e < experts), key=flat.__getitem__)
    ).long()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("leading", "width", "top_k"), [((3, 9), 37, 3), ((5,), 600, 1), ((0,), 8, 2), ((), 1, 20)]
)
def test_rows_sums_and_gradients(backend, device, dtype, leading, width, top_k):
    x = torch.randn(*leading, 2 * width, device=device).to(dtype)[..., ::2].requires_grad_()
    ids = torch.randint(-1, 6, (*leading, top_k), device=device)
    weights = torch.randn(ids.shape, device=device, requires_grad=True)
    d_out = torch.randn(x.shape, device=device).to(dtype)
    poison_free_memory(device)
    rows, plan = permute(x, ids, 5)
    out = unpermute(rows * rows, plan, weights)

    slots = sorted_slots(ids, 5)
    assert torch.equal(rows[: len(slots)].cpu(), x.reshape(-1, width).cpu()[slots // top_k])
    assert not rows[len(slots) :].any()
    assert plan.group_ends.tolist() == [((ids >= 0) & (ids <= e)).sum().item() for e in range(5)]
    exact = [t.detach().cpu().double().requires_grad_() for t in (x, weights)]
    want = exact[0] ** 2 * (exact[1] * ((ids >= 0) & (ids < 5)).cpu()).sum(-1, keepdim=True)
    assert_close(out, want)
    wanted = torch.autograd.grad(want, exact, d_out.cpu().double())
    for got, value in zip(torch.autograd.grad(out, (x, weights), d_out), wanted, strict=True):
        assert_close(got, value, 1e-2 if dtype == torch.bfloat16 else 1e-5)


def test_unpermute_ignores_the_rows_and_weights_of_no_expert(backend, device):
    ids = torch.tensor([[0, 2], [-1, 1]], device=device)
    rows, plan = permute(torch.ones(2, 4, device=device), ids, 2)
    rows[2:] = torch.nan
    weights = torch.tensor([[2, torch.nan], [torch.inf, 3]], device=device, requires_grad=True)
    out = unpermute(rows, plan, weights)
    assert out.tolist() == [[2] * 4, [3] * 4]
    assert unpermute(rows, plan).tolist() == [[1] * 4] * 2
    assert torch.autograd.grad(out.sum(), weights)[0].tolist() == [[4, 0], [0, 4]]


def test_sums_are_float32(backend, device):
    x, ids = torch.ones(1, 8, dtype=torch.bfloat16, device=device), torch.zeros(1, 5, device=device).int()
    rows, plan = permute(x, ids, 1)
    weights = torch.tensor([[256.0, 1, 1, 1, 1]], device=device)  # in bfloat16, 256 + 1 is 256
    assert unpermute(rows, plan, weights).tolist() == [[260] * 8]


def test_second_derivatives():
    ids = torch.tensor([[0, 1], [3, 1], [2, -1]])

    def round_trip(x, weights):
        rows, plan = permute(x, ids, 3)
        return unpermute(rows.sin(), plan, weights)

    assert torch.autograd.gradgradcheck(
        round_trip, [torch.randn(3, n).double().requires_grad_() for n in (4, 2)]
    )


def test_opcheck(backend, device):
    ids = torch.randint(-1, 3, (5, 2), device=device)
    torch.library.opcheck(plan_op, (ids, 3, backend))
    maps, weights = plan_op(ids, 3, backend)[:3], torch.randn(5, 2, device=device, requires_grad=True)
    for op, rows in ((gather_op, 5), (combine_op, 10)):
        torch.library.opcheck(
            op, (torch.randn(rows, 4, device=device, requires_grad=True), weights, *maps, backend)
        )


def test_errors_name_the_argument():
    x, ids = torch.zeros(3, 4), torch.zeros(3, 2).long()
    rows, plan = permute(x, ids, 2)
    for name, error, call in [
        ("expert_ids", ValueError, lambda: permute(x, ids[1:], 2)),
        ("expert_ids", TypeError, lambda: permute(x, ids.float(), 2)),
        ("num_experts", ValueError, lambda: permute(x, ids, 0)),
        ("num_experts", TypeError, lambda: permute(x, ids, 2.0)),
        ("rows", ValueError, lambda: unpermute(rows[1:], plan)),
        ("plan", TypeError, lambda: unpermute(rows, ids)),
        ("weights", ValueError, lambda: unpermute(rows, plan, torch.zeros(3, 3))),
        ("weights", TypeError, lambda: unpermute(rows, plan, ids)),
    ]:
        with pytest.raises(error, match=f"^{name} "):
            call()

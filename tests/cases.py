"""Random inputs for `expert_ffn`, and the comparison of a whole step with the float64 loop."""

import torch

from moe_kernels import expert_ffn
from tests.oracle import PLAIN, TOLERANCE, assert_close, expert_loop


def make_case(
    device, dtype=torch.float32, *, tokens=20, hidden=32, ffn=32, experts=3, top_k=2, bias=False, **options
):
    """Keyword arguments for `expert_ffn`; the float tensors require gradients."""

    def random(*shape, scale=1.0, dtype=dtype):
        return (torch.randn(shape, device=device) * scale).to(dtype).requires_grad_()

    pre = ffn if options.get("activation") in PLAIN else 2 * ffn
    case = {
        "x": random(tokens, hidden),
        "gate_up": random(experts, pre, hidden, scale=max(hidden, 1) ** -0.5),
        "down": random(experts, hidden, ffn, scale=max(ffn, 1) ** -0.5),
        "expert_ids": torch.randint(experts, (tokens, top_k), device=device),
        "weights": random(tokens, top_k, dtype=torch.promote_types(dtype, torch.float32)),
    }
    if bias:
        case |= {"gate_up_bias": random(experts, pre), "down_bias": random(experts, hidden)}
    return case | options


def trained(case):
    return {name: value for name, value in case.items() if getattr(value, "requires_grad", False)}


def run_step(case, d_out, function=expert_ffn):
    """The result and every gradient, by name."""
    out, leaves = function(**case), trained(case)
    grads = torch.autograd.grad(out, list(leaves.values()), d_out.to(out.dtype), materialize_grads=True)
    return {"out": out.detach(), **dict(zip(leaves, grads, strict=True))}


def check_step(case, tolerance=None, d_out=None):
    """The step equals the loop. Returns what `run_step` does."""
    x = case["x"]
    d_out = torch.randn(x.shape, device=x.device).to(x.dtype) if d_out is None else d_out
    poison_free_memory(x.device)
    got = run_step(case, d_out)
    where = x.device if x.is_cuda else "cpu"
    exact = {name: value.to(where) if torch.is_tensor(value) else value for name, value in case.items()}
    exact |= {
        name: value.detach().to(where).double().requires_grad_() for name, value in trained(case).items()
    }
    exact.pop("low_memory", None)
    want = run_step(exact, d_out.to(where), expert_loop)
    for name, value in got.items():
        assert value.dtype == case.get(name, x).dtype
        assert_close(value, want[name], tolerance or TOLERANCE[x.dtype], name)
    return got


def poison_free_memory(device):
    """Leave NaN in the blocks that the next allocations will get."""
    blocks = [torch.full((2**power,), torch.nan, device=device) for power in range(6, 21) for _ in range(3)]
    del blocks

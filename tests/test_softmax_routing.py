"""The fused softmax routing against the router's general path."""

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from moe_kernels import use_backend
from moe_kernels.modules import TopKRouter, aux_loss, routing_statistics
from moe_kernels.ops.routing.softmax import can_fuse, route_op
from tests.oracle import assert_close
from tests.routers import take_gradients


@pytest.fixture(autouse=True)
def fused(backend, device):
    if not can_fuse(torch.empty(1, 1, device=device), 1, 1):
        assert backend not in ("triton", "hopper")
        pytest.skip("this back end has only the general path")


def step(router, run, x, mask, grad):
    ids, weights, logits, _ = run(x, mask)
    loss = aux_loss(router) + (0 if mask is None else logits.square().sum() / 1e4)
    grads = torch.autograd.grad((weights * grad).sum() + 30 * loss, [x, *router.parameters()])
    return ids, weights, loss, routing_statistics(router)[""].load, *grads


def assert_same_step(router, run, tokens, masked, device):
    x = torch.randn(tokens, router.hidden_size, device=device, requires_grad=True)
    mask = (torch.rand(tokens, 2, device=device) < 0.7)[:, 0] if masked else None
    grad = torch.randn(router.top_k, tokens, device=device).T
    got = step(router, run, x, mask, grad)
    with use_backend("reference"):
        want = step(router, router, x, mask, grad)
    for index, pair in enumerate(zip(got, want, strict=True)):
        assert_close(*pair, 1e-5, f"result {index}")


@pytest.mark.parametrize(
    ("tokens", "experts", "k", "masked", "settings"),
    [
        (150, 5, 3, True, {"scale": 2, "z_loss": 0.1, "bias": True}),
        (37, 128, 8, False, {"normalize": False, "scale": 1.5, "balance_loss": 1}),
        (19, 1000, 1, True, {"normalize": False, "z_loss": 0.1, "balance_loss": 0}),
        (3, 2, 2, False, {"balance_loss": 0}),
        (0, 5, 3, True, {"z_loss": 0.1}),
        pytest.param(100_001, 6, 2, True, {"z_loss": 0.1}, marks=pytest.mark.gpu),
    ],
)
def test_it_equals_the_general_path(device, tokens, experts, k, masked, settings):
    router = TopKRouter(16, experts, k, device=device, **settings)
    router.selection_bias.normal_(std=0.3 / experts)
    assert_same_step(router, router, tokens, masked, device)


@pytest.mark.parametrize("reentrant", [False, True])
def test_both_calls_of_a_checkpointed_router_get_the_loss_gradient(device, reentrant):
    router = TopKRouter(16, 5, 3, balance_loss=1, device=device)
    x = torch.randn(2, 9, 16, device=device, requires_grad=True)

    def gradients():
        weights = [checkpoint(lambda x: router(x).weights, part, use_reentrant=reentrant) for part in x]
        (torch.cat(weights)[:, 0].mean() + 7 * aux_loss(router)).backward()
        return take_gradients(router)

    got = gradients()
    with use_backend("reference"):
        assert_close(got, gradients())


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
def test_bfloat16_tokens(device, weight_dtype):
    router = TopKRouter(16, 5, 3, device=device, dtype=weight_dtype)
    x = torch.randn(40, 16, device=device, dtype=torch.bfloat16, requires_grad=True)
    grad = torch.randn(40, 3, device=device)
    got = step(router, router, x, None, grad)
    with use_backend("reference"):
        for pair in zip(got, step(router, router, x, None, grad), strict=True):
            assert_close(*pair, 8e-3)


def test_a_program_can_take_many_tiles(device, monkeypatch):
    monkeypatch.setattr("moe_kernels.backends.triton.routing.softmax._PROGRAMS", 2)
    router = TopKRouter(16, 100, 2, z_loss=0.1, device=device)
    assert_same_step(router, router, 70, True, device)


def test_selective_checkpointing_sees_an_op(device):
    router, seen = TopKRouter(16, 5, 3, device=device), []

    def policy(context, op, *arguments, **options):
        seen.append(op.name())
        return CheckpointPolicy.PREFER_RECOMPUTE

    def run(*arguments):
        options = {"use_reentrant": False, "context_fn": lambda: create_selective_checkpoint_contexts(policy)}
        return checkpoint(router, *arguments, **options)

    assert_same_step(router, run, 9, True, device)
    assert "moe_kernels::softmax_routing" in seen


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter
@pytest.mark.parametrize("value", [0.0, 3e38, torch.inf, -torch.inf, torch.nan])
def test_tied_huge_or_nan_logits_name_distinct_valid_experts(device, value):
    router = TopKRouter(4, 5, 3, bias=True, device=device)
    with torch.no_grad():
        router.bias[1:] = value
    (ids,) = router(torch.zeros(1, 4, device=device)).expert_ids.tolist()
    assert len(set(ids)) == 3 and set(ids) <= set(range(5))


def test_opcheck(device):
    logits, bias = torch.randn(4, 5, device=device), torch.zeros(5, device=device)
    torch.library.opcheck(
        route_op, (logits, bias, None, 3, True, 1.0, 0.1, 0.1), test_utils=["test_schema", "test_faketensor"]
    )

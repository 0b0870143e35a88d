"""The fused routing against the router's general path."""

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from moe_kernels import use_backend
from moe_kernels.modules import TopKRouter, aux_loss, routing_statistics
from moe_kernels.ops.routing.fused import can_fuse, route_op
from tests.oracle import assert_close
from tests.routers import take_gradients

DEEPSEEK = {"score": "sigmoid", "scale": 2.5, "sequence_balance_loss": 0.5}


@pytest.fixture(autouse=True)
def fused(backend, device):
    if not can_fuse(*torch.empty(2, 1, 1, device=device), 1):
        assert backend not in ("triton", "hopper")
        pytest.skip("this back end has only the general path")


def step(router, run, x, mask, grad):
    ids, weights, logits, _ = run(x, mask)
    loss = aux_loss(router) + (0 if mask is None else logits.square().sum() / 1e4)
    grads = torch.autograd.grad((weights * grad).sum() + 30 * loss, [x, *router.parameters()])
    return ids, weights, loss, *routing_statistics(router)[""], *grads


def assert_same_step(router, run, shape, masked, device):
    shape = torch.Size(shape if isinstance(shape, tuple) else [shape])
    x = torch.randn(*shape, router.hidden_size, device=device, requires_grad=True)
    mask = (torch.rand(*shape, 2, device=device) < 0.7)[..., 0] if masked else None
    if masked and len(shape) > 1:
        mask[:1] = False
    grad = torch.randn(router._slots(), *shape, device=device).movedim(0, -1)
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
        (21, 5, 1, False, {}),
        (21, 5, 1, True, {"score": "sigmoid"}),
        ((3, 11), 128, 8, False, DEEPSEEK | {"num_groups": 8, "top_groups": 4}),
        (
            (4, 70),
            15,
            4,
            True,
            DEEPSEEK | {"num_groups": 3, "top_groups": 2, "normalize": False, "z_loss": 0.1},
        ),
        ((2, 3, 1), 4, 2, False, {"sequence_balance_loss": 1, "num_groups": 4, "top_groups": 2}),
        ((3, 0), 5, 3, False, DEEPSEEK),
        ((2, 45), 5, 2, True, DEEPSEEK | {"round_to": 16, "max_slots": 3}),
        (23, 3, 1, False, {"round_to": 16, "normalize": False}),
        (0, 2, 1, False, {"round_to": 4}),
        pytest.param(
            (900, 9), 128, 8, True, DEEPSEEK | {"num_groups": 8, "top_groups": 4}, marks=pytest.mark.gpu
        ),
        pytest.param(20_001, 6, 2, True, {"round_to": 128}, marks=pytest.mark.gpu),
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
    monkeypatch.setattr("moe_kernels.backends.triton.routing.route._PROGRAMS", 2)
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
    assert "moe_kernels::route" in seen


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter
@pytest.mark.parametrize("value", [0.0, 3e38, torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("settings", [{}, DEEPSEEK | {"num_groups": 2}], ids=["softmax", "groups"])
def test_tied_huge_or_nan_logits_name_distinct_valid_experts(device, value, settings):
    router = TopKRouter(4, 6, 3, bias=True, device=device, **settings)
    with torch.no_grad():
        router.bias[1:] = value
    (ids,) = router(torch.zeros(1, 4, device=device)).expert_ids.tolist()
    assert len(set(ids)) == 3 and set(ids) <= set(range(6))


def test_rounding_moves_just_enough_of_equal_tokens(device):
    router = TopKRouter(4, 3, 1, round_to=8, device=device)
    router(
        torch.ones(2, 4, device=device).repeat(15, 1) * torch.tensor([[1]] * 13 + [[-1]] * 17, device=device)
    )
    assert sorted(routing_statistics(router)[""].load.tolist()) == [0, 16, 16]


def test_the_earliest_of_equal_tokens_move_across_blocks(device, monkeypatch):
    block = 2048 if device.type == "cuda" else 8
    monkeypatch.setattr("moe_kernels.backends.triton.routing.rounding._BLOCK", block)
    router = TopKRouter(4, 2, 1, round_to=3 * block, device=device)
    ids = router(torch.ones(5 * block + 1, 4, device=device)).expert_ids
    assert (ids[:, 0] >= 0).tolist() == [False] * (2 * block + 1) + [True] * 3 * block
    assert sorted(routing_statistics(router)[""].load.tolist()) == [0, 3 * block]


def test_opcheck(backend, device):
    logits, bias = torch.randn(4, 5, device=device), torch.zeros(5, device=device)
    config = [float(value) for value in TopKRouter(4, 5, 3)._config(torch.Size([4]))]
    torch.library.opcheck(
        route_op, (logits, bias, None, config, backend), test_utils=["test_schema", "test_faketensor"]
    )


def test_a_second_derivative_is_refused(device):
    x = torch.randn(3, 4, device=device, requires_grad=True)
    weights = TopKRouter(4, 3, 2, device=device)(x).weights
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(weights[:, 0].sum(), x, create_graph=True)

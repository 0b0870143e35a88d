"""`aux_loss` follows its one rule in any sequence of passes, however each call is run."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from moe_kernels.modules import TopKRouter, aux_loss
from tests.oracle import assert_close
from tests.routers import E, H, K, switch_loss


class Block(nn.Module):
    """Stands for a layer: its result depends on the routing weights."""

    def __init__(self):
        super().__init__()
        self.router = TopKRouter(H, E, K, balance_loss=0.5, global_balance_loss=0.3)

    def forward(self, x):
        return x + (x * self.router(x).weights[:, :1]).sin()


class ByHand:
    """Keeps each call's loss, from the routing that a plain eager call returns."""

    def __init__(self, blocks):
        self.blocks, self.seen, self.losses = blocks, {block: [] for block in blocks}, []

    def __call__(self, block, x):
        ids, weights, logits, _ = block.router(x)
        self.seen[block] += [ids] if block.training else []
        probs, pooled = logits.double().softmax(1), torch.cat(self.seen[block]) if block.training else ids
        if torch.is_grad_enabled():
            self.losses.append(0.5 * switch_loss(probs, ids) + 0.3 * switch_loss(probs, ids, pooled))
        return x + (x * weights[:, :1]).sin()


def plain(block, x):
    return block(x)


def checkpointed(run, reentrant):
    return lambda block, x: checkpoint(partial(run, block), x, use_reentrant=reentrant)


@pytest.fixture(scope="module")
def ways():
    torch.compiler.reset()
    compiled = torch.compile(plain, fullgraph=True, backend="aot_eager")
    return [
        plain,
        compiled,
        *(checkpointed(run, reentrant) for run in (plain, compiled) for reentrant in (False, True)),
        checkpointed(checkpointed(plain, False), True),
        checkpointed(checkpointed(plain, True), True),
        checkpointed(checkpointed(plain, True), False),
        torch.compile(
            lambda f, x: checkpoint(f, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
        ),
    ]


CALLS = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9)), min_size=1, max_size=5)  # block, way
# The calls; training mode; gradients; then `aux_loss` with this factor, if any; then a backward pass.
PASSES = st.tuples(CALLS, st.booleans(), st.booleans(), st.sampled_from([None, 0, 1, 7]), st.booleans())


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")  # torch's, in nested checkpoints
@settings(max_examples=80, phases=[Phase.generate])
@given(st.lists(PASSES, min_size=2, max_size=6))
def test_any_sequence_of_passes_gives_the_sum_and_its_gradient(ways, device, monkeypatch, passes):
    torch.manual_seed(0)
    monkeypatch.setattr(
        "moe_kernels.modules.routing.aux_loss.KEPT_GRAPHS", 2
    )  # so that more calls are indirect
    model = nn.ModuleList(Block() for _ in range(3)).to(device)
    by_hand = ByHand(copy.deepcopy(model))
    got = want = None
    for calls, training, with_grad, factor, backward in [*passes, ([(0, 0)], True, True, 2, True)]:
        x = y = torch.randn(6, H, device=device, requires_grad=True)
        with nullcontext() if with_grad else torch.no_grad():
            for index, way in calls:
                x = ways[way](model[index].train(training), x.clone().requires_grad_())
                y = by_hand(by_hand.blocks[index].train(training), y)
        if with_grad:
            got, want = (got or 0) + x.square().mean(), (want or 0) + y.square().mean()
        if factor is not None and by_hand.losses:
            loss, expected, by_hand.losses = aux_loss(model), sum(by_hand.losses), []
            assert_close(loss, expected, 1e-5)
            if factor:
                got, want = got + factor * loss, want + factor * expected
        if backward and got is not None:
            torch.autograd.backward([got, want])
            for mine, theirs in zip(model.parameters(), by_hand.blocks.parameters(), strict=True):
                assert (mine.grad is None) == (theirs.grad is None)
                if mine.grad is not None:
                    assert_close(mine.grad, theirs.grad, 1e-4)
            got, want, by_hand.losses = None, None, []

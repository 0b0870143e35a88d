"""`fp8_weight_cache`: what it saves, that it is never stale, and that it keeps nothing alive."""

import weakref

import pytest
import torch

from moe_kernels import backends, fp8_weight_cache, use_backend
from moe_kernels.quant import e4m3
from tests.cases import make_case, run_step
from tests.test_fp8 import assert_same_bits, fp8


@pytest.fixture
def casts(device, monkeypatch):
    """A weak reference to each cast that is made of a weight."""
    name = backends.default_backend(device, e4m3.DTYPE)[0]
    kernels = backends.get_backend(
        name, torch.empty(0, device=device).device, e4m3.DTYPE
    ).fp8  # with its index
    made, encode = [], kernels.encode

    def watched(x, *rest):
        cast = encode(x, *rest)
        if x.dim() == 3 and len(x) > 1:  # a rehearsal has one expert
            made.append(weakref.ref(cast.data))
        return cast

    monkeypatch.setattr(kernels, "encode", watched)
    with use_backend(name):
        yield made


@pytest.fixture
def case(device):
    case = make_case(device)
    return case | {name: torch.nn.Parameter(case[name].detach()) for name in ("gate_up", "down")}


def step(case, function=fp8):
    return run_step(case, torch.ones_like(case["x"]), function)


def alive(casts):
    return sum(cast() is not None for cast in casts)


@pytest.mark.parametrize("way", ["plain", "low_memory", "compiled", "views"])
def test_each_weight_is_cast_once_each_way(casts, case, way):
    function = {
        "plain": fp8,
        "low_memory": lambda **case: fp8(**case, low_memory=True),
        "compiled": torch.compile(fp8, backend="aot_eager", fullgraph=True),
        "views": lambda down, **case: fp8(**case, down=down[:]),
    }[way]
    want = step(case, function)
    assert casts and not alive(casts)
    casts.clear()
    with fp8_weight_cache():
        for _ in range(2):
            with fp8_weight_cache():
                assert_same_bits(step(case, function), want)
        assert len(casts) == alive(casts) == 4
    assert not alive(casts)


def test_only_backward_casts_a_transpose(casts, case):
    with fp8_weight_cache():
        fp8(**case)
        assert len(casts) == 2
        step(case | {"x": case["x"].detach()})
        assert len(casts) == 3


def fused_step(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], lr=0.1, fused=True).step()


CHANGES = {
    "in-place": torch.no_grad()(lambda weight: weight.neg_()),
    "new-storage": lambda weight: setattr(weight, "data", -weight.data),
    "fused-optimizer": fused_step,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_broken_promise_that_shows_is_mended(casts, case, change):
    with fp8_weight_cache():
        before = step(case)
        CHANGES[change](case["down"])
        after = step(case)
    assert not torch.equal(before["out"], after["out"])
    assert_same_bits(after, step(case))


def test_an_unseen_write_between_blocks_is_used(casts, case):
    with fp8_weight_cache():
        before = fp8(**case)
    case["down"].data.neg_()
    assert torch.equal(fp8(**case), -before)
    with fp8_weight_cache():
        assert torch.equal(fp8(**case), -before)


def test_views_of_one_buffer_have_their_own_casts(casts, case):
    both = torch.stack([case["down"], -case["down"]]).detach()
    with fp8_weight_cache():
        assert torch.equal(fp8(**case | {"down": both[0]}), -fp8(**case | {"down": both[1]}))


def test_a_cast_goes_with_its_weight(casts, case):
    with fp8_weight_cache():
        step(case)
        weight = weakref.ref(case.pop("down").untyped_storage())
        assert weight() is None and alive(casts) == 2


def test_an_error_closes_the_block(casts, case):
    with pytest.raises(ZeroDivisionError), fp8_weight_cache():
        step(case)
        raise ZeroDivisionError
    step(case)
    assert not alive(casts)

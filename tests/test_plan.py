"""The routing plan, against a stable argsort."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_kernels.backends import get_backend


def check_plan(backend, ids, experts):
    plan = get_backend(backend, ids.device).plan(ids, experts)
    routed = (ids >= 0) & (ids < experts)
    keys, order = torch.where(routed, ids, experts).flatten().sort(stable=True)
    expected = (
        order,
        torch.where(keys < experts, order // max(ids.shape[1], 1), -1),
        torch.where(routed, order.argsort().view(ids.shape), -1),
        keys.bincount(minlength=experts)[:experts].cumsum(0),
    )
    for name, found, wanted in zip(plan._fields, plan, expected, strict=True):
        assert found.is_contiguous(), name
        torch.testing.assert_close(found, wanted.int(), rtol=0, atol=0, msg=name)


@settings(max_examples=10)
@given(
    tokens=st.integers(1, 40),
    top_k=st.integers(1, 5),
    experts=st.sampled_from([1, 8, 31, 32, 256]),
    dtype=st.sampled_from([torch.int32, torch.int64]),
    transposed=st.booleans(),
)
def test_plan_is_a_stable_sort_of_any_view(backend, device, tokens, top_k, experts, dtype, transposed):
    ids = torch.randint(-1, experts + 1, (2 * tokens + 1, top_k + 1), dtype=dtype, device=device)
    ids = ids.T.contiguous().T if transposed else ids
    check_plan(backend, ids[1::2, 1:], experts)


@pytest.mark.parametrize("shape", [(0, 2), (3, 0), (0, 0)])
def test_no_slots_give_empty_groups(backend, device, shape):
    check_plan(backend, torch.zeros(shape, dtype=torch.int64, device=device), 4)


def test_ids_far_out_of_range_mean_no_expert(backend, device):
    ids = torch.tensor([[2**32 + 1, 1], [-(2**63), 2**63 - 1], [0, -(2**32)]], device=device)
    check_plan(backend, ids, 4)


@pytest.mark.parametrize("experts", [1023, 1024, 70_000])
def test_many_experts(backend, device, experts):
    ids = torch.randint(-9, experts + 9, (40, 2), device=device)
    ids[0, 0], ids[0, 1] = experts, experts - 1
    check_plan(backend, ids, experts)


@pytest.mark.parametrize("tiles", [4, 5])
def test_both_ways_of_summing_the_counts(backend, device, tiles):
    """The interpreter's tiles hold 64 slots, and it scans the counts from five tiles on."""
    check_plan(backend, torch.randint(-1, 9, (32 * tiles, 2), device=device), 8)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2048, 32_768, 32_769, 2_000_003])
@pytest.mark.parametrize("experts", [8, 256])
def test_training_sizes(backend, device, tokens, experts):
    check_plan(backend, torch.randint(-1, experts + 1, (tokens, 8), device=device), experts)


@pytest.mark.gpu
def test_every_slot_on_one_expert(backend, device):
    check_plan(backend, torch.full((1, 1), 5, device=device).expand(100_001, 3), 8)


@pytest.mark.gpu
def test_new_sizes_and_views_compile_nothing(device, monkeypatch):
    ids = torch.randint(8, (100_000, 8), device=device)
    check_plan("triton", ids[:16], 8)
    compiled = []
    monkeypatch.setattr("triton.knobs.runtime.jit_cache_hook", lambda **details: compiled.append(details))
    for view in (ids[:1], ids[:33, 1:2], ids[:50].T, ids):
        check_plan("triton", view, 8)
    assert not compiled

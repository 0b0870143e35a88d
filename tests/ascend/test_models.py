"""The CPU models are strict: a call that an NPU would refuse or misread fails here too."""

import pytest
import torch
import torch.nn.functional as F

npu = torch.ops.npu


@pytest.fixture(autouse=True)
def rules(npu_rules):
    with npu_rules():
        yield


def matmul(x=(4, 3), weight=(2, 3, 5), ends=(1, 3), group_type=0, **options):
    x, weight = (t if torch.is_tensor(t) else torch.ones(t) for t in (x, weight))
    ends = torch.as_tensor(ends)
    return npu.npu_grouped_matmul(
        [x], [weight], group_list=ends, group_type=group_type, split_item=2, **options
    )[0]


def test_rows_past_the_last_group_are_nan():
    assert matmul()[:, 0].nan_to_num(-1).tolist() == [3, 3, 3, -1]


def test_torch_gelu_is_the_approximation():
    x = torch.linspace(-3, 3, 20)
    assert F.gelu(x).tolist() == F.gelu(x, approximate="tanh").tolist() != npu.npu_gelu(x).tolist()


BAD_CALLS = {
    "1,024 groups": lambda: matmul(weight=(1025, 3, 5), ends=[0] * 1025),
    "too long": lambda: matmul(weight=(2, 3, 65536)),
    "inner sizes": lambda: matmul(x=(4, 2)),
    "share a float dtype": lambda: matmul(x=torch.ones(4, 3).half()),
    "int64": lambda: matmul(ends=torch.tensor([1, 3]).int()),
    "must not fall": lambda: matmul(ends=[3, 1]),
    "within x": lambda: matmul(ends=[1, 5]),
    "x not transposed": lambda: matmul(x=torch.ones(1, 4).mT, weight=(2, 1, 5)),
    "x transposed": lambda: matmul(weight=(3, 5), group_type=2),
    "bias has the wrong dtype": lambda: matmul(bias=[torch.ones(2, 5).bfloat16()]),
    "negative index": lambda: npu.npu_moe_token_unpermute(torch.ones(1, 2), torch.tensor([-1]).int()),
    "at most 512": lambda: npu.npu_moe_token_unpermute(
        torch.ones(1, 2), torch.zeros(513).int(), torch.ones(1, 513)
    ),
    "not empty": lambda: npu.npu_swiglu(torch.ones(0, 2)),
    "even": lambda: npu.npu_swiglu(torch.ones(1, 3)),
    "waits for the device": lambda: torch.ones(1).item(),
    "no kernel": lambda: torch.special.bessel_j0(torch.ones(1)),
}


@pytest.mark.parametrize("rule", BAD_CALLS)
def test_a_broken_rule_is_named(rule):
    with pytest.raises(AssertionError, match=rule):
        BAD_CALLS[rule]()

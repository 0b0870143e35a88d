"""The two grouped matmuls against float64 loops, on every back end."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_kernels import grouped_matmul_slice_k, grouped_matmul_slice_m
from moe_kernels.ops.grouped_matmul import slice_k_add_op, slice_k_op, slice_m_op
from tests.cases import poison_free_memory
from tests.oracle import TOLERANCE, assert_close

HALF = torch.float16


def spans(group_ends, length):
    start = 0
    for end in group_ends.tolist():
        end = min(max(start, end), length)
        yield slice(start, end)
        start = end


def loop_m(a, b, group_ends, bias=None):
    parts = [
        a[rows] @ b[g] + (0 if bias is None else bias[g]) for g, rows in enumerate(spans(group_ends, len(a)))
    ]
    out = torch.cat(parts)
    return torch.nn.functional.pad(out, (0, 0, 0, len(a) - len(out)))


def loop_k(a, b, group_ends):
    return torch.stack([a[:, rows] @ b[rows] for rows in spans(group_ends, len(b))])


def operand(device, dtype, *shape, layout="contiguous"):
    if layout == "transposed":
        return operand(device, dtype, *shape[:-2], shape[-1], shape[-2]).mT
    if layout == "inside":
        return operand(device, dtype, *shape[:-2], shape[-2] + 1, shape[-1] + 16)[..., 1:, 8:-8]
    if layout == "stepped":
        return operand(device, dtype, *shape[:-1], 2 * shape[-1] + 1)[..., 1::2]
    return torch.randn(shape, device=device).to(dtype)


def compare(function, loop, tensors, group_ends, order=1):
    """The result, and the gradients up to that order, equal the loop's."""

    def derivatives(function, tensors, group_ends):
        tensors = [t.detach().requires_grad_() for t in tensors]
        levels = [[function(*tensors[:2], group_ends, **dict(zip(["bias"], tensors[2:], strict=False)))]]
        for left in reversed(range(order)):
            generator = torch.Generator().manual_seed(1)  # eighths, which every type holds exactly
            seeds = [(torch.randint(-8, 9, t.shape, generator=generator) / 8).to(t) for t in levels[-1]]
            levels.append(torch.autograd.grad(levels[-1], tensors, seeds, create_graph=left > 0))
        return [value for level in levels for value in level]

    poison_free_memory(group_ends.device)
    got = derivatives(function, tensors, group_ends)
    for i, want in enumerate(derivatives(loop, [t.cpu().double() for t in tensors], group_ends.cpu())):
        assert_close(got[i], want, name=f"value {i}")


LAYOUTS = st.sampled_from(["contiguous", "transposed", "inside", "stepped"])
WIDTHS = st.sampled_from([1, 24, 37, 264])


@settings(max_examples=15)
@given(
    sizes=st.lists(st.sampled_from([0, 0, 1, 7, 64, 130]), min_size=1, max_size=3),
    spare=st.sampled_from([0, 5]),
    widths=st.tuples(WIDTHS, WIDTHS),
    layouts=st.tuples(LAYOUTS, LAYOUTS),
    dtype=st.sampled_from([torch.bfloat16, HALF, torch.float32]),
    index_dtype=st.sampled_from([torch.int32, torch.int64]),
    slice_m=st.booleans(),
)
def test_any_shape_layout_and_dtype(
    backend, device, sizes, spare, widths, layouts, dtype, index_dtype, slice_m
):
    ends, rows = torch.tensor(sizes).cumsum(0).to(device, index_dtype), sum(sizes) + spare
    shapes = [(rows, widths[0]), (len(sizes), *widths)] if slice_m else [(widths[0], rows), (rows, widths[1])]
    tensors = [
        operand(device, dtype, *shape, layout=layout) for shape, layout in zip(shapes, layouts, strict=True)
    ]
    compare(
        *((grouped_matmul_slice_m, loop_m) if slice_m else (grouped_matmul_slice_k, loop_k)), tensors, ends
    )


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_bias_and_zeros_past_the_last_group(backend, device, layout):
    a, b = operand(device, HALF, 300, 72), operand(device, HALF, 3, 72, 264, layout=layout)
    a[140:] = torch.nan
    ends = torch.tensor([0, 131, 140], device=device)
    compare(grouped_matmul_slice_m, loop_m, [a, b, operand(device, HALF, 3, 264)], ends)


@pytest.mark.parametrize("ends", [[9, 4, 15], [-3, 10, 2**40], [-(2**40), 30, 7]])
def test_totals_that_fall_or_overrun_are_held_in_range(backend, device, ends):
    ends, a = torch.tensor(ends, device=device), operand(device, HALF, 20, 16)
    compare(grouped_matmul_slice_m, loop_m, [a, operand(device, HALF, 3, 16, 24)], ends)
    compare(grouped_matmul_slice_k, loop_k, [a.mT, operand(device, HALF, 20, 24)], ends)


def test_many_groups_most_of_them_empty(backend, device):
    groups = 260 if backend == "triton" and device.type == "cpu" else 4096  # the interpreter is slow
    ends = (torch.rand(groups) < 0.03).cumsum(0).mul(3).to(device)
    a, b = operand(device, HALF, int(ends[-1]), 16), operand(device, HALF, groups, 16, 8)
    compare(grouped_matmul_slice_m, loop_m, [a, b], ends, order=0 if groups < 4096 else 1)


def test_groups_of_several_bands(backend, device):
    ends = torch.tensor([3, 3 + 25 * 128], device=device)
    a, b = operand(device, HALF, int(ends[-1]), 16), operand(device, HALF, 2, 16, 264)
    compare(grouped_matmul_slice_m, loop_m, [a, b], ends, order=0)
    tall, short = operand(device, HALF, 9, 33 * 128).mT, operand(device, HALF, 9, 136)
    compare(grouped_matmul_slice_k, loop_k, [tall, short], ends[1:], order=0)


def test_no_groups(backend, device):
    ends, a = torch.zeros(0, dtype=torch.int32, device=device), operand(device, HALF, 5, 8)
    assert torch.equal(grouped_matmul_slice_m(a, a.new_empty(0, 8, 8), ends), torch.zeros_like(a))
    assert grouped_matmul_slice_k(a.mT, a, ends).shape == (0, 8, 8)


def test_double_backward(backend, device):
    ends, a = torch.tensor([4, 4, 11], device=device), operand(device, torch.float32, 12, 5)
    compare(grouped_matmul_slice_m, loop_m, [a, operand(device, a.dtype, 3, 5, 6)], ends, order=2)
    compare(grouped_matmul_slice_k, loop_k, [a.mT, operand(device, a.dtype, 12, 6)], ends, order=2)


def test_float32_results_keep_the_bits_that_bfloat16_would_lose(backend, device):
    ends, (a, rows) = torch.tensor([7, 20], device=device), operand(device, torch.bfloat16, 2, 20, 32)
    b = operand(device, torch.bfloat16, 2, 32, 16)
    exact = [t.cpu().double() for t in (a, b, rows)]
    got = grouped_matmul_slice_m(a, b, ends, out_dtype=torch.float32)
    assert_close(got, loop_m(*exact[:2], ends), TOLERANCE[torch.float32])
    got = grouped_matmul_slice_k(a.mT, rows, ends, out_dtype=torch.float32)
    assert_close(got, loop_k(exact[0].mT, exact[2], ends), TOLERANCE[torch.float32])


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_slice_k_adds_into_a_float32_buffer(backend, device, layout):
    ends, (a, b) = torch.tensor([7, 7, 20], device=device), operand(device, torch.bfloat16, 2, 20, 32)
    buffer = operand(device, torch.float32, 3, 32, 32, layout=layout)
    want = buffer.cpu().double() + loop_k(a.cpu().double().mT, b.cpu().double(), ends)
    assert grouped_matmul_slice_k(a.mT, b, ends, add_to=buffer) is buffer
    assert_close(buffer, want)


def test_a_transposed_weight_gets_a_transposed_gradient(backend, device):
    weight = operand(device, HALF, 2, 24, 16).requires_grad_()
    out = grouped_matmul_slice_m(operand(device, HALF, 9, 16), weight.mT, torch.tensor([4, 9], device=device))
    assert torch.autograd.grad(out.sum(), weight)[0].is_contiguous()


def test_autocast():
    a, b = torch.randn(6, 8, requires_grad=True), torch.randn(2, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        out = grouped_matmul_slice_m(a, b, torch.tensor([2, 6]))
    assert out.dtype == torch.bfloat16
    assert_close(out, loop_m(a.double(), b.double(), torch.tensor([2, 6])))


@pytest.mark.gpu
def test_transposed_views_are_not_copied(backend, device):
    if backend == "reference":
        pytest.skip("it computes in float32")
    ends = torch.tensor([100, 2048], device=device)
    a, b = (operand(device, HALF, *shape, layout="transposed") for shape in [(2048, 1024), (2, 1024, 1024)])
    torch.cuda.reset_peak_memory_stats()
    out = grouped_matmul_slice_m(a, b, ends)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2**16
    assert_close(out, loop_m(a.double(), b.double(), ends))


def test_opcheck(backend, device):
    ends, (a, rows) = torch.tensor([3, 7], device=device), operand(device, torch.float32, 2, 8, 4)
    b, bias = operand(device, a.dtype, 2, 4, 4), operand(device, a.dtype, 2, 4)
    torch.library.opcheck(slice_k_add_op, (a.mT, rows, ends, b.clone(), backend))
    a, b, bias, rows = (t.clone().requires_grad_() for t in (a, b, bias, rows))
    torch.library.opcheck(slice_m_op, (a, b, ends, bias, a.dtype, backend))
    torch.library.opcheck(slice_k_op, (a.detach().mT.requires_grad_(), rows, ends, a.dtype, backend))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("a", torch.zeros(6), ValueError),
        ("a", torch.zeros(6, 4, dtype=torch.int32), TypeError),
        ("b", torch.zeros(2, 5, 3), ValueError),
        ("b", torch.zeros(2, 4, 3).half(), TypeError),
        ("group_ends", torch.tensor([0, 2, 6]), ValueError),
        ("group_ends", torch.tensor([2.0, 6.0]), TypeError),
        ("group_ends", torch.tensor([2, 6], device="meta"), ValueError),
        ("group_ends", [2, 6], TypeError),
        ("bias", torch.zeros(3), ValueError),
        ("out_dtype", torch.int32, TypeError),
    ],
)
def test_slice_m_errors_name_the_argument(name, value, error):
    arguments = {"a": torch.zeros(6, 4), "b": torch.zeros(2, 4, 3), "group_ends": torch.tensor([2, 6])}
    with pytest.raises(error, match=f"^{name} "):
        grouped_matmul_slice_m(**arguments | {name: value})


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("b", torch.zeros(5, 3), ValueError),
        ("group_ends", torch.tensor([[2, 6]]), ValueError),
        ("add_to", torch.zeros(3, 4, 3), ValueError),
        ("add_to", torch.zeros(2, 4, 3).bfloat16(), TypeError),
        ("add_to", torch.zeros(2, 4, 3, requires_grad=True), ValueError),
        ("add_to", torch.zeros(4, 3).expand(2, 4, 3), ValueError),
    ],
)
def test_slice_k_errors_name_the_argument(name, value, error):
    arguments = {"a": torch.zeros(4, 6), "b": torch.zeros(6, 3), "group_ends": torch.tensor([2, 6])}
    with pytest.raises(error, match=f"^{name} "):
        grouped_matmul_slice_k(**arguments | {name: value})

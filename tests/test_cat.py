"""`strided_cat`, against `torch.cat`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moe_kernels import strided_cat
from moe_kernels.ops.cat import cat_into_op, cat_op
from tests.views import DTYPES, assert_equal, random_values, views


@settings(max_examples=60)
@given(data=st.data(), shape=st.lists(st.sampled_from([1, 2, 3, 8]), min_size=1, max_size=4))
def test_equals_torch_on_any_views(backend, device, data, shape):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    dtypes = st.sampled_from(data.draw(st.lists(st.sampled_from(DTYPES), min_size=1, max_size=2)))
    tensors = []
    for length in data.draw(st.lists(st.sampled_from([1, 0, 3, 8]), min_size=1, max_size=3)):
        shape[dim] = length
        tensors.append(data.draw(views(shape, data.draw(dtypes), device)))
    expected = torch.cat(tensors, dim)
    if data.draw(st.booleans()):
        out = data.draw(views(expected.shape, expected.dtype, device, expand=False))
        assert strided_cat(tensors, dim, out=out) is out
    else:
        out = strided_cat(tensors, dim)
        assert out.is_contiguous()
    assert_equal(out, expected)


def test_negative_dim(backend, device):
    tensors = [torch.randn(4, 5, length, device=device).permute(1, 2, 0) for length in (2, 3, 1)]
    assert_equal(strided_cat(tensors, -2), torch.cat(tensors, -2))


@pytest.mark.parametrize("dim", [0, 1])
def test_inputs_of_several_tiles(backend, device, dim):
    base = torch.randn(3, 600, 600, device=device).bfloat16()
    tensors = [base[0, :24, :520].contiguous(), base[1, :520, :24].T, base[2, 1:25, 3:523]]
    assert_equal(strided_cat(tensors, dim), torch.cat(tensors, dim))


@pytest.mark.parametrize("dim", [0, 1])
def test_hundreds_of_ragged_inputs_take_a_few_launches(backend, device, dim, monkeypatch):
    launches = []
    if backend == "triton":
        from moe_kernels.backends.triton import cat

        launch = cat.launch
        monkeypatch.setattr(cat, "launch", lambda *a, **k: launches.append(launch(*a, **k)))
    tensors = [torch.randn((n, 3) if dim == 0 else (3, n), device=device) for n in range(2, 102)]
    assert_equal(strided_cat(tensors, dim), torch.cat(tensors, dim))
    assert len(launches) == (2 if backend == "triton" else 0)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize("target", [torch.int8, torch.float16, torch.bfloat16, torch.float64])
def test_out_converts_as_torch_does(backend, device, target):
    tensors = [random_values([16], dtype, device) for dtype in DTYPES if torch.can_cast(dtype, target)]
    out = strided_cat(tensors, out=torch.empty(0, dtype=target, device=device))
    assert_equal(out, torch.cat([tensor.to(target) for tensor in tensors]))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.complex64, torch.complex128])
def test_other_dtypes_keep_their_bits(backend, device, dtype):
    tensors = [torch.randn(3, 4, device=device).to(dtype).T for _ in range(2)]
    assert_equal(strided_cat(tensors).view(torch.uint8), torch.cat(tensors).contiguous().view(torch.uint8))


def test_lazy_conjugates_and_negatives_are_resolved(backend, device):
    z = torch.randn(3, dtype=torch.complex64, device=device)
    for tensors in ([z.conj(), z], [z.conj().imag, z.real], [z.real, z]):
        assert_equal(strided_cat(tensors), torch.cat(tensors))


def test_empty_vectors_are_skipped_but_promote(backend, device):
    empty, x = torch.empty(0, device=device), torch.arange(6, device=device).view(2, 3)
    assert_equal(strided_cat([empty, x, empty, x], -1), torch.cat([empty, x, empty, x], -1))
    assert_equal(strided_cat([empty, empty], 1), empty)


def test_out_may_interleave_with_an_input_and_nothing_else_is_written(backend, device):
    buffer = torch.randn(4, 9, device=device)
    expected = buffer.clone()
    expected[:, 4:8] = expected[:, [2, 3, 0, 1]]
    strided_cat([buffer[:, 2:4], buffer[:, :2]], 1, out=buffer[:, 4:8])
    assert_equal(buffer, expected)


def test_gradients_are_views_of_the_result_s(backend, device):
    tensors = [torch.randn(2, length, device=device, requires_grad=True) for length in (1, 0, 3)]
    grad = torch.randn(2, 4, device=device)
    grads = torch.autograd.grad(strided_cat(tensors, -1), tensors, grad)
    for found, expected in zip(grads, grad.split([1, 0, 3], 1), strict=True):
        assert_equal(found, expected)
        assert found.untyped_storage().data_ptr() == grad.data_ptr()


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_first_and_second_derivatives(dtype):
    def join(*tensors):
        return strided_cat([*tensors, torch.ones(2, 1, dtype=torch.int32)], 1)

    tensors = torch.randn(2, 2, dtype=dtype), torch.randn(0).double(), torch.randn(3, 2).double().T
    tensors = [tensor.requires_grad_() for tensor in tensors]
    assert torch.autograd.gradcheck(join, tensors)
    assert torch.autograd.gradgradcheck(join, tensors)


def test_opcheck(backend, device):
    a, b = torch.randn(2, 3, device=device), torch.randn(3, 4, device=device).T
    torch.library.opcheck(cat_into_op, ([a, b], 0, torch.zeros(3, 6, device=device).T, backend))
    torch.library.opcheck(cat_op, ([a.requires_grad_(), b], 0, [6, 3], torch.float32, backend))


def test_compiles_without_a_break_for_any_length(device):
    def join(a, b, dim, out):
        return strided_cat([a, b.T, a.new_empty(0)], dim), strided_cat([b, b], out=out)

    compiled = torch.compile(join, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (4, 7):
        a, b = torch.randn(length, 3, device=device), torch.randn(3, 5, device=device).half()
        out = torch.zeros(6, 5, device=device)
        assert_equal(compiled(a, b, -2, out)[0], torch.cat([a, b.T]))
        assert_equal(out, torch.cat([b, b]).float())


X = torch.zeros(4, 3)


@pytest.mark.parametrize(
    ("tensors", "options", "error", "message"),
    [
        ([], {}, ValueError, "at least one tensor"),
        (X, {}, TypeError, "tensors must be a list"),
        ([X, 3], {}, TypeError, r"tensors\[1\] must be a tensor"),
        ([None, X], {}, TypeError, r"tensors\[0\] must be a tensor"),
        ([X, X.to("meta")], {}, ValueError, r"tensors\[1\] is on meta"),
        ([X[0, 0]], {}, ValueError, r"tensors\[0\] must have at least one dimension"),
        ([X, X, X.T], {}, ValueError, r"tensors\[2\] must match .* \[4, 3\].* got \[3, 4\]"),
        ([X, X[0]], {}, ValueError, r"tensors\[1\] must match"),
        ([X, X[:0, :0]], {}, ValueError, r"tensors\[1\] must match"),
        ([X], {"dim": -3}, ValueError, "dim must be between -2 and 1"),
        ([X], {"dim": 1.0}, TypeError, "dim must be an int"),
        ([X], {"out": X.T.clone()}, ValueError, r"out must have shape \[4, 3\]"),
        ([X], {"out": X.int()}, TypeError, "out must have a dtype"),
        ([X], {"out": X.to("meta")}, ValueError, "out is on meta"),
        ([X], {"out": torch.zeros(3).expand(4, 3)}, ValueError, "overlap itself"),
        ([X], {"out": torch.zeros(6).unfold(0, 3, 1)}, ValueError, "overlap itself"),
        ([torch.ones(4, 1), X[:, 1:2]], {"dim": 1, "out": X[:, 1:]}, ValueError, r"with tensors\[1\]"),
        ([torch.ones(4, 3, requires_grad=True)], {"out": X}, ValueError, "out has no gradient"),
    ],
)
def test_bad_arguments_are_named_and_nothing_is_written(tensors, options, error, message):
    with pytest.raises(error, match=message):
        strided_cat(tensors, **options)
    assert not X.any()


@pytest.mark.gpu
def test_a_cuda_graph_replays_it(device):
    tensors = [torch.zeros(8, 3 + n % 5, device=device).T for n in range(200)]
    strided_cat(tensors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = strided_cat(tensors)
    for tensor in tensors:
        tensor.normal_()
    graph.replay()
    assert_equal(out, torch.cat(tensors))


@pytest.mark.gpu
@pytest.mark.big
@pytest.mark.parametrize("dim", [0, 1])
def test_offsets_past_int32(device, dim):
    big = torch.randint(256, (46_400, 46_400), dtype=torch.uint8, device=device)
    for first, second in zip(strided_cat([big, big.T], dim).chunk(2, dim), (big, big.T), strict=True):
        assert torch.equal(first, second)


@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x[:], lambda x: x.view(0, 2)])
def test_an_empty_out_that_is_an_input_is_refused_and_unchanged(alias):
    x = torch.zeros(0)
    with pytest.raises(ValueError, match=r"^out must not"):
        strided_cat((alias(x), torch.ones(3, 2)), out=x)
    assert x.shape == (0,)

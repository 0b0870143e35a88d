"""`radix_sort`, against `torch.sort(stable=True)` on the CPU."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from moe_kernels import radix_sort
from moe_kernels.ops.library import needs_dispatcher
from moe_kernels.ops.sort import sort_op
from tests.views import DTYPES, FLOATS, assert_equal, random_values, views


def check_sort(x, dim=-1, descending=False, **options):
    values, indices = radix_sort(x, dim, descending, **options)
    expected = torch.sort(x.cpu(), dim=dim, descending=descending, stable=True).indices
    assert values.is_contiguous() and indices.is_contiguous()
    assert_equal(indices.cpu(), expected)
    bits = x.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize]).cpu()
    assert values.dtype == x.dtype
    assert_equal(values.view(bits.dtype).cpu(), bits.gather(dim, expected))


@pytest.fixture
def tile(device):
    """The longest row that one program sorts alone. The interpreter's tiles are small."""
    return 4096 if device.type == "cuda" else 64


def awkward_values(length, dtype, device):
    """Random keys with many repeats, among them every edge of the type."""
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        edges = [0, torch.nan, torch.inf, info.max, info.tiny, info.tiny / 2, info.tiny * info.eps]
        edges = torch.tensor(edges, dtype=torch.float64).to(dtype)
        integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
        edges = torch.cat([edges.view(integer), torch.tensor([torch.iinfo(integer).max], dtype=integer)])
        edges = torch.cat([edges, edges | torch.iinfo(integer).min]).view(dtype)
    else:
        limits = [] if dtype == torch.bool else [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
        edges = torch.tensor([0, 1, -1, *limits]).to(dtype)
    pool = torch.cat([edges, edges, random_values([length - 2 * len(edges)], dtype, "cpu")])
    return pool[torch.randperm(length)].to(device)


@settings(max_examples=30)
@given(
    data=st.data(),
    shape=st.lists(st.sampled_from([3, 1, 2, 5, 0]), max_size=3),
    dtype=st.sampled_from(DTYPES),
    descending=st.booleans(),
)
def test_equals_torch_on_any_view(backend, device, data, shape, dtype, descending):
    rank = max(len(shape), 1)
    check_sort(data.draw(views(shape, dtype, device)), data.draw(st.integers(-rank, rank - 1)), descending)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_edges_of_every_dtype(backend, device, tile, dtype, descending):
    for length in (tile - 9, tile + 9):
        check_sort(awkward_values(length, dtype, device), descending=descending)


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0), (1,), (70, 1)])
def test_scalars_and_empty_tensors(backend, device, shape):
    check_sort(torch.randn(shape, device=device))


def test_a_short_row_with_repeats(backend, device):
    check_sort(torch.randint(8, (24,), device=device))


@pytest.mark.parametrize(("rows", "tiles"), [(37, 0.1), (3, 1), (2, 2), (1, 4.5), (2, 4.5)])
def test_rows_stay_apart(backend, device, tile, rows, tiles):
    check_sort(random_values([rows, int(tiles * tile)], torch.int16, device))


@pytest.mark.parametrize("key_bits", [0, 1, 8, 10, 11, 19])
def test_key_bits(backend, device, tile, key_bits):
    for length in (24, tile + 1):
        keys = torch.randint(2**key_bits, (length,), device=device)
        check_sort(keys, descending=key_bits % 2 == 1, key_bits=key_bits)


def test_keys_outside_key_bits_still_give_a_permutation(backend, device, tile):
    for length in (24, 2 * tile + 1):
        keys = random_values([length], torch.int32, device)
        values, indices = radix_sort(keys, key_bits=3)
        assert_equal(indices.sort().values, torch.arange(length, device=device))
        assert_equal(values, keys[indices])


@pytest.mark.parametrize("dim", [0, 1])
def test_gradient_equals_torch_s(backend, device, dim):
    x = torch.randint(3, (4, 5), device=device).float().requires_grad_()
    grad = torch.randn_like(x)
    expected = torch.autograd.grad(torch.sort(x, dim=dim, descending=True, stable=True).values, x, grad)
    assert_equal(torch.autograd.grad(radix_sort(x, dim, True)[0], x, grad), expected)


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_first_and_second_derivatives(shape):
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: radix_sort(x, 0)[0], x)
    assert torch.autograd.gradgradcheck(lambda x: radix_sort(x, 0)[0], x)


def test_the_values_may_be_changed_in_place(backend, device):
    x = torch.randn(5, device=device, requires_grad=True)
    radix_sort(x)[0].mul_(2).sum().backward()
    assert_equal(x.grad, torch.full_like(x, 2))


def test_tracers_and_special_tensors_go_through_the_op(backend, device):
    x = torch.randn(5, device=device)
    assert not needs_dispatcher(x.cpu())
    assert sort_op in [node.target for node in make_fx(lambda x: radix_sort(x))(x).graph.nodes]
    assert radix_sort(x.to("meta"))[1].shape == x.shape
    lazy_negative = torch.complex(x[:1], x[:1]).conj().imag
    assert_equal(radix_sort(lazy_negative)[0], -x[:1])


def test_opcheck(backend, device):
    x = torch.randn(4, 3, device=device).T.requires_grad_()
    torch.library.opcheck(sort_op, (x, True, None, backend))


def test_compiles_without_a_break_for_any_length(device):
    compiled = torch.compile(
        lambda x: radix_sort(x, 0, key_bits=4), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for length in (5, 9):
        x = torch.randint(16, (length, 3), device=device)
        assert_equal(compiled(x), tuple(torch.sort(x, dim=0, stable=True)))


X = torch.zeros(2, 3, dtype=torch.int16)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        ([1, 2], {}, TypeError, "x must be a tensor"),
        (X.cfloat(), {}, TypeError, "x must have dtype"),
        (X, {"dim": 2}, ValueError, "dim must be between -2 and 1"),
        (X, {"dim": True}, TypeError, "dim must be an int"),
        (X, {"descending": "no"}, TypeError, "descending must be a bool"),
        (X, {"key_bits": 17}, ValueError, "key_bits must be between 0 and 16"),
        (X, {"key_bits": -1}, ValueError, "key_bits must be between 0 and 16"),
        (X, {"key_bits": 8.0}, TypeError, "key_bits must be an int"),
        (X.float(), {"key_bits": 8}, TypeError, "key_bits needs integer keys"),
        (X[:1].expand(2**30, 3), {"dim": 0}, ValueError, r"fewer than 2\^30 elements along dim 0"),
    ],
)
def test_bad_arguments_are_named(x, options, error, message):
    with pytest.raises(error, match=message):
        radix_sort(x, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(5_000_011,), (3, 600_000), (5000, 100), (300, 1000)])
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_training_sizes(device, shape, dtype):
    check_sort(random_values(shape, dtype, device))


@pytest.mark.gpu
def test_a_cuda_graph_replays_it(device):
    x = torch.zeros(1_000_000, device=device)
    radix_sort(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = radix_sort(x)
    x.normal_()
    graph.replay()
    assert_equal(result, tuple(torch.sort(x, stable=True)))


@pytest.mark.gpu
@pytest.mark.big
@pytest.mark.parametrize("length", [1000, 1_000_000])
def test_offsets_past_int32(device, length):
    x = torch.randint(2**15, (2**31 // length + 3, length), dtype=torch.int16, device=device)
    values, indices = radix_sort(x)
    for rows in (slice(2), slice(-4, None)):
        assert_equal((values[rows], indices[rows]), tuple(torch.sort(x[rows], stable=True)))

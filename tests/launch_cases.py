"""The launcher over a stub of the CUDA driver. `test_launch` runs these in a process of their own."""

import errno
import warnings
import weakref
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from moe_kernels import backends, expert_ffn, use_backend
from moe_kernels.backends import hopper
from moe_kernels.backends.hopper import fallback, matmuls
from moe_kernels.backends.protocol import Product
from moe_kernels.backends.triton import launch, replay
from moe_kernels.backends.triton.gemm.scheduler import make_table
from moe_kernels.backends.triton.views import Matrix, view
from tests import stub_cuda

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("error:TRITON_DEFAULT_FP_FUSION")


@pytest.fixture(autouse=True)
def ordinary(stub, monkeypatch):
    """A spy on Triton's ordinary path, in a launcher that has seen no kernel."""
    backends.warn_once.cache_clear()
    monkeypatch.setattr(launch, "_loaded", {})
    monkeypatch.setattr(fallback, "_uncompilable", False)
    monkeypatch.setattr(launch, "_launch_slowly", spy := mock.Mock(wraps=launch._launch_slowly))
    return spy


@triton.jit
def fill(out: Matrix, unused, count, VALUE: tl.constexpr):
    tl.store(out.pointer + count * out.row_stride, VALUE)


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def matmul(rows=300):
    """A slice-M launch with descriptors, unused ones, named tuples and constants."""
    tokens, table = torch.zeros(rows, dtype=torch.int32), torch.zeros(9, 8, dtype=torch.int32)
    product = Product(empty(50, 64), empty(2, 64, 128), tokens, None, empty(rows, 8), empty(2, 8, 128))
    out = empty(rows, 128)
    return lambda: matmuls.slice_m(product, table, out)


def filling(rows=300):
    out = torch.empty(rows, 16)
    return lambda: launch.launch(fill, CPU, rows, (view(out), None, rows), (3,), num_warps=2)


@pytest.mark.skipif(not launch._SHORT_PATH, reason="this Triton always takes the ordinary path")
@pytest.mark.parametrize("make", [filling, matmul])
def test_the_short_path_hands_the_driver_the_same_bytes(stub, ordinary, make):
    first, run = make(), make(rows=301)
    first()
    (loaded,) = launch._loaded.values()
    with stub_cuda.recording(stub, loaded.compiled.asm["ptx"]) as launches:
        run(), run(), first()
        assert ordinary.call_count == 1
        launch._loaded.clear()
        run()
    assert ordinary.call_count == 2
    assert launches[0] == launches[1] == launches[3] != launches[2]


@pytest.mark.skipif(not launch._SHORT_PATH, reason="this Triton always takes the ordinary path")
def test_compiling_ahead_launches_nothing_and_leaves_nothing_to_compile(stub, monkeypatch):
    def work():
        known()
        for value in (11, 12):
            launch.launch(fill, CPU, 1, (view(out), None, 5), (value,))

    known, out = filling(), torch.empty(20, 16)
    known()
    with stub_cuda.recording(stub, "") as launches:
        launch.compile_ahead(work)
        assert launches == []
        monkeypatch.setattr(triton.JITFunction, "_do_compile", lambda *_: pytest.fail("it compiles"))
        work()
    assert len(launches) == 3


def test_whatever_triton_specialises_on_takes_the_ordinary_path(ordinary):
    out = torch.empty(20, 16)
    variants = [(out, 5, 3), (out, 1, 3), (out, 32, 3), (out, 2**40, 3), (out, 5, 4)]
    variants += [(other, 5, 3) for other in (out.half(), out[:, 1:], out.T)]
    for tensor, count, value in variants:
        launch.launch(fill, CPU, 1, (view(tensor), None, count), (value,))
    launch.launch(fill, CPU, 1, (view(out), None, 5), (3,), num_warps=8)
    assert ordinary.call_count == len(variants) + 1


def test_another_current_card_takes_the_ordinary_path(ordinary, monkeypatch):
    filling()()
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 1)
    filling()()
    assert ordinary.call_count == 2


def test_no_tensor_is_kept_alive(ordinary):
    weight, table = empty(2, 64, 128), make_table(torch.zeros(2, dtype=torch.int32), 9)
    for _ in range(2):
        matmuls.slice_m(Product(empty(9, 64), weight), table, empty(9, 128))
    ordinary.reset_mock()
    reference = weakref.ref(weight)
    del weight
    assert reference() is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left on device"), RuntimeError("Failed to find C compiler")]
)
def test_a_fault_of_the_machine_is_raised_as_it_is_and_turns_nothing_off(ordinary, error):
    ordinary.side_effect = error
    with pytest.raises(type(error)) as caught:
        matmul()()
    assert caught.value is error
    ordinary.side_effect = None
    matmul()()
    assert ordinary.call_args.args[0] is matmuls.matmul_kernel


def test_a_kernel_that_triton_refuses_gives_way_to_the_portable_one(ordinary, monkeypatch):
    monkeypatch.setattr(matmuls.producers, "slice_m", fill)  # which takes other arguments
    with pytest.warns(UserWarning, match="do not compile under Triton") as caught:
        matmul()(), matmul(rows=301)()
    assert len(caught) == 1
    assert ordinary.call_args.args[0].__name__ == "_slice_m_kernel"


def test_no_tape_goes_on_with_the_gluon_kernel_after_a_refusal(ordinary, monkeypatch):
    @replay.replayed
    def work(a, b, table, out):
        matmuls.slice_m(Product(a, b), table, out)

    tensors = empty(9, 64), empty(2, 64, 128), torch.zeros(9, 8, dtype=torch.int32), empty(9, 128)
    for _ in range(4):
        work(*tensors)
    monkeypatch.setattr(matmuls.producers, "slice_m", fill)
    with pytest.warns(UserWarning, match="do not compile under Triton"):
        matmul()()
    ordinary.reset_mock()
    work(*tensors)
    assert ordinary.call_args.args[0].__name__ == "_slice_m_kernel"


@pytest.mark.parametrize("options", [{}, {"low_memory": True}, {"bias": True}, {"precision": "fp8"}], ids=str)
@pytest.mark.parametrize("name", ["hopper", "triton"])
def test_no_token_count_compiles_after_a_warm_up(monkeypatch, name, options):
    def step(tokens):
        x, weights = empty(tokens, 256).requires_grad_(), torch.empty(tokens, 2, requires_grad=True)
        ids = torch.zeros(tokens, 2, dtype=torch.int64)
        out = expert_ffn(x, *matrices, ids, weights, **biases, **settings)
        out.backward(torch.empty_like(out))

    variants, matrices = set(), [empty(4, *shape).requires_grad_() for shape in ((256, 256), (256, 128))]
    settings = {key: value for key, value in options.items() if key != "bias"}
    names = ("gate_up_bias", "down_bias") if "bias" in options else ()
    biases = {bias: empty(4, 256).requires_grad_() for bias in names}
    monkeypatch.setattr(launch, "_SHORT_PATH", False)
    monkeypatch.setattr(triton.JITFunction, "_do_compile", lambda fn, key, *_: variants.add((fn, key)))
    monkeypatch.setattr(hopper.portable, "unsupported_reason", lambda device, dtype: None)
    with use_backend(name), warnings.catch_warnings(action="error"):
        step(1000)
        warm = set(variants)
        for tokens in (0, 1, 2, 3, 7, 8, 16, 17, 52, 129, 512, 4096, 4097):
            step(tokens)
            assert variants == warm, tokens
    assert len(warm) > 10

"""Tapes over a stub of the CUDA driver. `test_launch` runs these in a process of their own."""

import ctypes
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from moe_kernels import fp8_weight_cache, pack, use_backend
from moe_kernels.backends import hopper
from moe_kernels.backends.hopper import matmuls
from moe_kernels.backends.multiprocessors import spare_multiprocessors
from moe_kernels.backends.protocol import Product
from moe_kernels.backends.triton import launch
from moe_kernels.backends.triton.replay import replay
from moe_kernels.backends.triton.views import view
from moe_kernels.experts import Experts, GradientSink, LowRank, Projection
from moe_kernels.experts.activations import resolve_activation
from tests import stub_cuda
from tests.launch_cases import CPU, empty, fill

pytestmark = [
    pytest.mark.skipif(not launch._SHORT_PATH, reason="this Triton always takes the ordinary path"),
    pytest.mark.usefixtures("stub"),
]


def warmed(work, *arguments):
    """A spy on `work`, which has been called until it could be recorded. It holds none of its arguments."""
    calls = []

    def counted(*given):
        calls.append(None)
        return work(*given)

    for _ in range(3):
        replay(counted, *[dict(x) if isinstance(x, dict) else x for x in arguments])
    calls.clear()
    return counted, calls


def arithmetic(tensors, factor):
    x, total = tensors["x"], tensors["total"]
    joined = torch.cat([x.T.reshape(-1)[3:], x[1] * factor])
    total[1:].add_(joined[:4])
    out = x.new_empty(2, 3).copy_(x[:2, 1:])
    return {"part": joined[2::3], "both": (out.resize_(3, 2), total), "width": 5}


def test_torch_ops_and_views_are_played_on_other_tensors():
    work, calls = warmed(arithmetic, {"x": torch.randn(3, 4), "total": torch.zeros(5)}, 2.0)
    x, total = torch.randn(7, 4)[4:], torch.randn(5)
    want = arithmetic({"x": x, "total": total.clone()}, 2.0)
    with torch.autocast("cpu"):
        got = replay(work, {"x": x, "total": total}, 2.0)
    assert not calls
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert got["both"][1] is total
    assert got["both"][0]._base is None


@pytest.mark.parametrize(
    "other",
    [
        lambda x: (x[:2], 2),
        lambda x: (x.T.contiguous().T, 2),
        lambda x: (x.double(), 2),
        lambda x: (torch.randn(13)[1:].view(3, 4), 2),
        lambda x: (x, 3),
    ],
    ids=["shape", "strides", "dtype", "alignment", "setting"],
)
def test_another_layout_or_setting_is_not_played(other):
    work, calls = warmed(torch.mul, x := torch.randn(3, 4), 2)
    replay(work, *other(x))
    assert calls


def test_fewer_multiprocessors_tf32_or_another_card_is_not_played():
    work, calls = warmed(torch.neg, x := torch.randn(3))
    with spare_multiprocessors(1):
        replay(work, x)
    with mock.patch.object(torch._C, "_cuda_getDevice", lambda: 1):
        replay(work, x)
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    replay(work, x)
    torch.backends.cuda.matmul.fp32_precision = before
    assert len(calls) == 3


def test_tensors_that_shared_memory_are_not_confused_later():
    x, y = torch.randn(2, 4)
    work, _ = warmed(torch.sub, x, x)
    assert torch.equal(replay(work, x, y), x - y)


OUTSIDE = torch.ones(20, 16)


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x + OUTSIDE,
        lambda x: launch.launch(fill, CPU, 1, (view(OUTSIDE), None, 5), (3,)),
        lambda x: x * x.sum().item(),
        lambda x: x.view(torch.int32) + 1,
        lambda x: x[:0] + 1,
    ],
    ids=["outside tensor", "outside launch", "value on the host", "other dtype", "empty"],
)
def test_what_a_tape_cannot_hold_runs_every_time(work):
    work, calls = warmed(work, x := torch.randn(20, 16))
    replay(work, x), replay(work, x)
    assert len(calls) == 2


def test_a_tensor_from_outside_is_not_taken_for_a_freed_buffer_at_its_address():
    def work(x):
        freed = x.neg()
        memory = (ctypes.c_float * 4).from_address(freed.data_ptr())
        del freed
        return x + torch.frombuffer(memory, dtype=torch.float32)  # as `torch.tensor`, unseen by a mode

    work, calls = warmed(work, x := torch.randn(4))
    replay(work, x)
    assert calls


def test_a_mode_sees_the_ops_of_the_call_itself():
    work, calls = warmed(torch.neg, x := torch.randn(3))
    with Trace([x]):
        replay(work, x)
    assert calls


def test_a_tensor_is_freed_after_its_last_use_and_the_tape_keeps_none():
    def twice(tensors):
        return tensors.pop("x").neg().exp()

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            alive[str(function)] = reference() is not None
            return function(*args, **kwargs or {})

    work, calls = warmed(twice, {"x": (x := torch.randn(3))})
    tensors, reference, alive = {"x": x}, weakref.ref(x), {}
    del x
    with Watch():
        replay(work, tensors)
    assert not calls
    assert (alive["aten.neg.default"], alive["aten.exp.default"]) == (True, False)


def test_a_played_launch_hands_the_driver_the_same_bytes_for_other_addresses(stub, monkeypatch):
    def run(a, b, tokens, table, out):
        matmuls.slice_m(Product(a, b, tokens), table, out[8:])

    monkeypatch.setattr(launch, "_loaded", {})
    tokens, table = torch.zeros(300, dtype=torch.int32), torch.zeros(9, 8, dtype=torch.int32)
    tensors = empty(50, 64), empty(2, 64, 128), tokens, table, empty(308, 128)
    (work, calls), others = warmed(run, *tensors), [tensor.clone() for tensor in tensors]
    (loaded,) = launch._loaded.values()
    with stub_cuda.recording(stub, loaded.compiled.asm["ptx"]) as launches:
        replay(work, *others), run(*others), run(*tensors)
    assert not calls
    assert launches[0] == launches[1] != launches[2]


class Trace(TorchDispatchMode):
    """What a block launches, computes and returns. It frees nothing, so a storage has a number of its own."""

    def __init__(self, given):
        super().__init__()
        self.storages, self.events = [tensor.untyped_storage() for tensor in given], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if is_new := not isinstance(self.place(result.untyped_storage().data_ptr()), list):
            self.storages.append(result.untyped_storage())
        if op._schema.is_mutable or (is_new and "empty" not in str(op)):
            self.note(op, args)
        return result

    def note(self, what, arguments):
        def described(x):
            return (self.place(x), x.shape, x.stride()) if isinstance(x, torch.Tensor) else x

        self.events.append((what, tree_map(described, arguments)))

    def place(self, x):
        address = x.data_ptr() if isinstance(x, torch.Tensor | launch.Descriptor) else x
        for number, storage in enumerate(self.storages):
            if isinstance(address, int) and 0 <= address - storage.data_ptr() < storage.nbytes():
                return [number, address - storage.data_ptr(), storage.nbytes()]
        return x


@pytest.fixture
def traces(monkeypatch):
    """Kernels that are not compiled, and tell the last `Trace` in this list of their launches."""

    class Loaded(mock.Mock):
        def words(self, *given):
            found[-1].events.append((self, tree_map(found[-1].place, given)))
            return ()

    def allocate(shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype)

    found, compiled = [Trace([])], mock.Mock(**{"run.global_scratch_size": 0, "run.profile_scratch_size": 0})
    monkeypatch.setattr(launch, "_loaded", {})
    monkeypatch.setattr(launch, "_compile", lambda *_: None)
    monkeypatch.setattr(launch, "_launch_slowly", lambda *_: compiled)
    monkeypatch.setattr(launch, "_LoadedKernel", lambda _: Loaded())
    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cpu", allocate)
    monkeypatch.setattr(torch._C, "_len_torch_dispatch_stack", lambda: launch.listener.get() is not None)
    monkeypatch.setattr(hopper.portable, "unsupported_reason", lambda device, dtype: None)
    return found


@pytest.mark.parametrize("name", ["hopper", "triton"])
@pytest.mark.parametrize("kind", ["plain", "low memory", "buffer", "defer", "fp8", "packed"])
def test_a_played_step_does_what_its_python_does(monkeypatch, traces, name, kind):
    def trained(*shape):
        return empty(*shape).zero_().requires_grad_()

    def projection(*shape):
        if kind == "packed":
            adapter = LowRank(trained(4, 8, shape[2]), trained(4, shape[1], 8))
            return Projection(pack(empty(*shape).zero_(), "nf4"), None, adapter)
        sinks = {"buffer": GradientSink(empty(*shape), add=True), "defer": GradientSink(defer=lambda _: None)}
        return Projection(trained(*shape), sink=sinks.get(kind))

    def noted(work, tensors, *settings):
        passes.append((work, dict(tensors), *settings))
        return work(tensors, *settings)

    monkeypatch.setattr(hopper.portable.TritonBackend, "replay", staticmethod(noted))
    options = resolve_activation("swiglu"), None, kind == "low memory", "fp8" if kind == "fp8" else None
    experts, passes = Experts(projection(4, 256, 256), projection(4, 256, 128), *options), []
    with use_backend(name), fp8_weight_cache():
        out = experts.routed(trained(2, 9, 256), torch.zeros(2, 9, 2, dtype=torch.int64), trained(2, 9, 2))
        out.backward(torch.empty_like(out))
    assert len(passes) == 2
    for run, tensors, *settings in passes:
        with torch.no_grad():
            work, calls = warmed(run, tensors, *settings)
            for way in (run, partial(replay, work)):
                traces.append(Trace(tensors.values()))
                with traces[-1]:
                    result = way(dict(tensors), *settings)
                traces[-1].note("result", result)
        plain, played = traces.pop(-2).events, traces.pop().events
        assert not calls
        assert played == plain
        assert len(plain) > 5

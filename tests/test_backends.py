"""The choice of back end, its warnings, and the self-check."""

import pytest
import torch

from moe_kernels import __main__ as self_check
from moe_kernels import backends, expert_ffn, use_backend
from moe_kernels.backends.reference import ReferenceBackend
from tests.cases import check_step, make_case

GPU = torch.device("cuda", 0)


@pytest.fixture
def fresh():
    """Forget which back ends were chosen and which warnings were given."""
    backends.get_backend.cache_clear()
    backends.warn_once.cache_clear()
    yield
    backends.get_backend.cache_clear()


def pretend(monkeypatch, capability, **reasons):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(backends, "unsupported_reason", lambda name, device, dtype: reasons.get(name))


@pytest.mark.parametrize(
    ("capability", "reasons", "wanted"),
    [
        ((9, 0), {}, ("hopper", None)),
        ((8, 0), {}, ("triton", None)),
        ((12, 0), {}, ("triton", None)),
        ((9, 0), {"hopper": "new Gluon"}, ("triton", "new Gluon")),
        ((7, 5), {"triton": "too old"}, ("reference", "too old")),
    ],
)
def test_a_gpu_gets_the_fastest_back_end_that_works(monkeypatch, capability, reasons, wanted):
    pretend(monkeypatch, capability, **reasons)
    assert backends.default_backend(GPU, torch.bfloat16) == wanted


def test_falling_back_warns_once_with_the_reason(monkeypatch, fresh):
    pretend(monkeypatch, (8, 0), triton="Triton is not installed")
    with pytest.warns(UserWarning, match="slower reference back end.*not installed") as caught:
        for dtype in (torch.float16, torch.bfloat16, torch.float16):
            assert isinstance(backends.get_backend(backends.AUTOMATIC, GPU, dtype), ReferenceBackend)
    assert len(caught) == 1


def test_use_backend_nests_and_survives_an_error():
    with use_backend("triton"):
        with pytest.raises(KeyError), use_backend("reference"):
            assert backends.requested_backend() == "reference"
            raise KeyError
        assert backends.requested_backend() == "triton"
    assert backends.requested_backend() == backends.AUTOMATIC


def test_a_back_end_that_cannot_run_is_refused():
    with pytest.raises(ValueError, match=r"^name must be one of"), use_backend("cuda"):
        pass
    with pytest.raises(ValueError, match="hopper back end cannot run on cpu"), use_backend("hopper"):
        expert_ffn(**make_case("cpu"))


@pytest.mark.parametrize("low_memory", [False, True])
def test_backward_runs_on_the_back_end_of_its_forward(low_memory):
    case = make_case("cpu", low_memory=low_memory)
    out = expert_ffn(**case)
    with use_backend("hopper"):  # which cannot run on a CPU
        out.sum().backward()
    assert case["x"].grad.any()


@pytest.mark.gpu
@pytest.mark.parametrize(("ffn", "cause"), [(32, "multiples of 8"), (5, "multiple of 32")])
def test_sizes_that_the_hopper_kernel_cannot_take_give_one_warning(fresh, device, ffn, cause):
    if reason := backends.unsupported_reason("hopper", device, torch.float16):
        pytest.skip(reason)
    with pytest.warns(UserWarning, match=cause) as caught:
        check_step(make_case(device, torch.float16, hidden=37, ffn=ffn), tolerance=2e-3)
    assert len([warning for warning in caught if "moe_kernels" in str(warning.message)]) == 1


def test_the_self_check_passes(capsys):
    assert self_check.main() == 0
    report = capsys.readouterr().out
    assert f"torch: {torch.__version__.split('+')[0]}" in report
    assert "reference back end" in report and "self-check passed" in report


def test_the_self_check_names_a_missing_compiler(monkeypatch, capsys):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(self_check, "_devices", dict)
    self_check.main()
    assert "C compiler, which Triton needs on a GPU: none found" in capsys.readouterr().out


def test_the_self_check_can_fail(monkeypatch, capsys):
    def spoiled(x, *rest):
        return expert_ffn(x, *rest) * (1 if x.dtype == torch.float64 else torch.nan)

    monkeypatch.setattr(self_check, "expert_ffn", spoiled)
    assert self_check.main() == 1
    assert "FAILED" in capsys.readouterr().out

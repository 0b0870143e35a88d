"""FP8 through transformers, and its benchmark."""

import pytest
import torch

from benchmarks import fp8_step
from tests.hf_models import causal_lm, experts_of, token_ids
from tests.oracle import assert_close

from moe_kernels.modules import hf  # isort: skip  (after the import that skips without transformers)

ON_A_CPU = pytest.mark.filterwarnings("ignore:.*FP8 kernels need an NVIDIA GPU")


@ON_A_CPU
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_transformers_has_the_implementation(family, device):
    hf.register()
    model = causal_lm(family, experts_implementation="moe_kernels_fp8").to(device)
    model(ids := token_ids(device), labels=ids).loss.backward()
    assert all(weight.grad.isfinite().all() for weight in experts_of(model)[0].parameters())

    experts, x = experts_of(model)[0], torch.randn(200, 32, device=device)
    routing = torch.rand(200, 4, device=device).argsort()[:, :2], torch.rand(200, 2, device=device)
    rounded = experts(x, *routing)
    model.set_experts_implementation("moe_kernels")
    assert not torch.allclose(rounded, experts(x, *routing), 1e-3, 0)
    assert_close(rounded, experts(x, *routing), 0.08)


@ON_A_CPU
def test_the_benchmark_checks_and_times_each_contender(capsys):
    fp8_step.main(["--shapes", "tokens=2048,hidden=256,ffn=128,experts=4,top_k=2", "--seconds", "0.01"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[3:]]
    assert [float(row[4]) > 0.03 for row in rows] == [False, True, True]

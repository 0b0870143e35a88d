"""The manual's benchmark commands run. Without an accelerator they take tiny sizes."""

import pytest
import torch

from benchmarks import packed_step
from moe_kernels import PackedWeight

pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="they would run at full size")
QUICK = ["--formats", "int4", "--rounds", "1", "--seconds", "1e-4"]


def test_the_step_is_timed_only_if_it_gives_the_decoded_values(capsys, monkeypatch):
    packed_step.main(QUICK)
    assert "| int4 |" in capsys.readouterr().out
    decode = PackedWeight.dequantize
    monkeypatch.setattr(PackedWeight, "dequantize", lambda weight: decode(weight) * 1.02)
    with pytest.raises(SystemExit, match="int4 differs"):
        packed_step.main(QUICK)


@pytest.mark.filterwarnings("error:.*decoded whole")
def test_packed_and_expanded_models_start_from_the_same_loss(capsys):
    pytest.importorskip("peft")
    from benchmarks import packed_model

    first = []
    for format in ("mxfp4", "expanded"):
        packed_model.main(["gpt-oss-20b", "--format", format, "--steps", "1"])
        first.append(float(capsys.readouterr().out.partition("losses:")[2].split()[0]))
    assert first[0] == pytest.approx(first[1], abs=5e-3)

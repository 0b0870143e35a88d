"""Every family that uses transformers' experts interface, against its own eager code."""

import re
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.hf_models import FAMILIES, assert_same, experts_of, results, strengthen, tiny_model, token_ids

from moe_kernels.modules.integrations.transformers import experts as hf  # isort: skip

UNFUSED = {"inkling2", "inkling2_loop"}
PAGE = Path(__file__).parents[1] / "docs" / "transformers.md"


@pytest.mark.filterwarnings("ignore:moe_kernels.*runs unfused")
@pytest.mark.parametrize("family", FAMILIES)
def test_family_matches_eager(family, device):
    hf.register()
    model, ids = strengthen(tiny_model(family)).to(device).eval(), token_ids(device)

    def run(implementation):
        model.set_experts_implementation(implementation)
        assert {experts.config._experts_implementation for experts in experts_of(model)} == {implementation}
        return results(model, model(input_ids=ids, use_cache=False)[0])

    want, got = run("eager"), run("moe_kernels")
    for name in [name for name in want if max(want[name].norm(), got[name].norm()) < 1e-3]:
        del want[name], got[name]  # gradients that cancel, and leave only rounding
    assert any(name.endswith("down_proj") for name in want)
    assert_same(got, want)
    assert any(hf.fused_activation(experts) for experts in experts_of(model)) == (family not in UNFUSED)


def test_the_docs_list_every_family():
    page, release = PAGE.read_text(), ".".join(version("transformers").split(".")[:2])
    counts = {named: int(count) for count, named in re.findall(r"(\d+) (?:families )?in (\d+\.\d+)", page)}
    assert counts
    if release not in counts:
        pytest.skip(f"the docs list the families of transformers {' and '.join(counts)}, not {release}")
    assert len(FAMILIES) == counts[release]
    assert set(FAMILIES) <= set(re.findall(r"\w+", page))

"""What release 0.1.0 stored still opens and gives what it gave, and the examples of its manual still run."""

import copy
import json
import pickle
import sys
import types

import pytest
import torch

from moe_kernels import unpermute
from moe_kernels.modules import GroupedExpertFFN, Routing, lora, routing_statistics, update_balance
from tests.oracle import assert_close
from tests.release.write import FILES, layers, step

RESULTS = torch.load(FILES / "results.pt")
EXAMPLES = json.loads((FILES / "examples.json").read_text("utf-8"))


def assert_gives(layer, name):
    for part, value in step(layer, RESULTS["x"]).items():
        assert_close(value, RESULTS[name][part], name=part)


def from_state_dict(name):
    layer = layers()[name]
    layer.load_state_dict(torch.load(FILES / "state_dicts.pt")[name])
    return layer


@pytest.mark.parametrize("name", layers())
def test_a_state_dict(name):
    layer = from_state_dict(name)
    assert_close(step(layer, RESULTS["x"])["out"], RESULTS[name]["out"])
    layer.router.straight_through = False  # for the same gradients with one expert a token
    assert_gives(layer, name)


@pytest.mark.parametrize("name", [*layers(), "adapted"])
def test_a_pickled_layer(name):
    layer = torch.load(FILES / "layers.pt", weights_only=False)[name]
    assert type(layer.experts) is GroupedExpertFFN and repr(layer)
    (statistics,) = routing_statistics(layer).values()
    assert statistics.load.sum() == 2 * 6 * layer.top_k  # of the two steps before it was stored
    assert_gives(pickle.loads(pickle.dumps(copy.deepcopy(layer))), name)
    assert_gives(layer, name)
    update_balance(layer)


def test_a_pickled_layer_has_the_attributes_of_a_new_one():
    stored = torch.load(FILES / "layers.pt", weights_only=False)
    new = layers() | {"adapted": layers()["plain"]}
    lora.attach(new["adapted"], rank=2)
    for name, layer in new.items():
        for old, module in zip(stored[name].modules(), layer.modules(), strict=True):
            assert isinstance(module, type(old))
            assert [key for key in vars(module) if not hasattr(old, key)] == []


def test_pickled_adapters_save_and_merge(tmp_path):
    layer, base = torch.load(FILES / "layers.pt", weights_only=False)["adapted"], from_state_dict("plain")
    lora.save(layer, tmp_path / "again.pt")
    lora.load(base, tmp_path / "again.pt")
    lora.merge(layer)
    assert_gives(layer, "adapted")
    assert_gives(base, "adapted")


def test_an_adapter_file():
    layer = from_state_dict("plain")
    lora.load(layer, FILES / "adapters.pt")
    assert_gives(layer, "adapted")


def test_a_pickled_permuter_routing_and_plan():
    permuter, routing, plan = pickle.loads((FILES / "parts.pickle").read_bytes())
    assert isinstance(routing, Routing)
    rows, _ = permuter(RESULTS["x"], routing.expert_ids)
    assert_close(unpermute(rows, plan, routing.weights), RESULTS["x"])


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_of_its_manual(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(compile("\n".join(EXAMPLES[page]), page, "exec"), vars(module))

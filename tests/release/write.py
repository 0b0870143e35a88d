"""Write `files/` with a release: in its checkout, run `python PATH/TO/tests/release/write.py`."""

import copy
import json
import pickle
import re
import sys
import textwrap
from pathlib import Path

import torch
from torch import nn

from moe_kernels import ClampedSwiGLU
from moe_kernels.modules import MoELayer, Routing, TokenPermuter, TopKRouter, aux_loss, lora, update_balance

FILES = Path(__file__).parent / "files"


class OwnRouter(nn.Linear):
    def forward(self, x):
        logits = super().forward(x)
        weights, ids = logits.softmax(-1).topk(2)
        return Routing(ids, weights, loss=logits.square().mean())


def layers():
    """As a user's script builds them, under any release."""
    grouped = TopKRouter(8, 4, 2, score="sigmoid", num_groups=2, bias=True, bias_step=0.01, z_loss=0.1)
    clamped = ClampedSwiGLU(limit=0.5, alpha=1.7, up_offset=1.0)
    return {
        "plain": MoELayer(8, 4, 4, 2),
        "top-1": MoELayer(8, 4, 4, 1),
        "every part": MoELayer(
            8, 4, 4, 2, activation=clamped, bias=True, shared_ffn_size=4, shared_gate=True, router=grouped
        ),
        "own router": MoELayer(8, 4, 4, 2, router=OwnRouter(8, 4), low_memory=True),
    }


def step(layer, x):
    """A training step's result, its router loss, and the gradient of `x`."""
    x = x.clone().requires_grad_()
    out, loss = layer(x), aux_loss(layer)
    (out.square().sum() + loss).backward()
    layer.zero_grad()
    return {"out": out.detach(), "loss": loss.detach(), "x": x.grad}


def write_layers():
    x, models = torch.randn(6, 8), layers()
    for layer in models.values():
        step(layer, x)
        update_balance(layer)
    torch.save({name: layer.state_dict() for name, layer in models.items()}, FILES / "state_dicts.pt")
    adapted = models["adapted"] = copy.deepcopy(models["plain"])
    lora.attach(adapted, rank=2, alpha=3)
    for parameter in filter(lambda parameter: parameter.requires_grad, adapted.parameters()):
        nn.init.normal_(parameter)
    lora.save(adapted, FILES / "adapters.pt")
    results = {name: step(layer, x) for name, layer in models.items()}
    torch.save({"x": x, **results}, FILES / "results.pt")
    torch.save(models, FILES / "layers.pt")  # between `update_balance`s, so with counts
    with torch.no_grad():
        routing = models["plain"].router(x)
    parts = TokenPermuter(4), routing, TokenPermuter(4)(x, routing.expert_ids)[1]
    (FILES / "parts.pickle").write_bytes(pickle.dumps(parts))


def write_examples():
    pages = {}
    for page in [Path("README.md"), *sorted(Path("docs").glob("*.md"))]:
        if blocks := re.findall(r"^ *```python\n(.*?)^ *```$", page.read_text("utf-8"), re.M | re.S):
            pages[page.name] = "\n".join(map(textwrap.dedent, blocks)).splitlines()
    (FILES / "examples.json").write_text(json.dumps(pages, indent=0) + "\n", "utf-8")


if __name__ == "__main__":
    OwnRouter.__module__ = "tests.release.write"
    sys.modules["tests.release.write"] = sys.modules["__main__"]
    torch.manual_seed(0)
    write_layers()
    write_examples()

"""Recipe files and run folders open forever: formats/ holds what format 1 wrote, and is never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
from torch.distributed.checkpoint import FileSystemReader

from tests.recipes.runs import column, command, recipe, records

pytestmark = pytest.mark.usefixtures("no_picture")

FORMATS = Path(__file__).with_name("formats")


def test_a_silent_recipe_means_what_it_always_did():
    Path("empty.toml").touch()
    assert recipe("empty.toml") == recipe(FORMATS / "defaults.toml")


def test_a_run_in_format_1_resumes_with_the_losses_it_had(capsys):
    """Its checkpoint is of step 2, and its log goes on to step 5."""
    out = shutil.copytree(FORMATS / "run", Path("out"))
    assert command("--resume", "--out", out, "--data", FORMATS / "tokens.bin") == 0
    assert "from step 3" in capsys.readouterr().out
    for key in ("loss", "aux_loss", "grad_norm", "learning_rate", "held_out_loss"):
        assert column(records(out), key) == pytest.approx(column(records(FORMATS / "run"), key), rel=1e-4)


def test_what_is_written_today_is_still_format_1():
    def layout(run):
        tensors = FileSystemReader(run / "checkpoints/step-2").read_metadata().state_dict_metadata
        request = json.loads((run / "run.json").read_text())
        return (
            {name: (tensor.size, tensor.properties.dtype) for name, tensor in tensors.items()},
            json.loads((run / "checkpoints/step-2/checkpoint.json").read_text()),
            (list(request), request["format"], request["data"]),
        )

    assert command(FORMATS / "recipe.toml", "--out", "out", "--stop-after", 2) == 0
    assert layout(Path("out")) == layout(FORMATS / "run")

"""Recipe files and run folders open forever: formats/ holds what format 1 wrote, and is never regenerated."""

import json
import pickle
import shutil
from io import BytesIO
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint import BytesStorageMetadata

from moe_kernels.recipes.config.request import resumed_request
from moe_kernels.recipes.io.checkpoint import read_manifest
from tests.recipes.runs import column, command, recipe, records

pytestmark = pytest.mark.usefixtures("no_picture")

FORMATS = Path(__file__).with_name("formats")
DATA = ("--data", FORMATS / "tokens.bin")


def test_a_silent_recipe_means_what_it_always_did():
    Path("empty.toml").write_text("format = 1")
    assert recipe("empty.toml") == recipe(FORMATS / "defaults.toml")


def test_only_a_recipe_that_names_format_1_reads_data_as_that_did():
    for head, as_format_1 in [("format = 1", True), ("format = 2", False), ("", False)]:
        Path("mine.toml").write_text(f'{head}\ndata.paths = ["corpus"]')
        assert recipe("mine.toml").data.as_format_1 == as_format_1


def test_a_run_in_format_1_resumes_with_the_losses_it_had(capsys):
    """Its checkpoint is of step 2, and its log goes on to step 5."""
    out = shutil.copytree(FORMATS / "run", Path("out"))
    assert command("--resume", "--out", out, "--data", FORMATS / "tokens.bin") == 0
    assert "from step 3" in capsys.readouterr().out
    for key in ("loss", "aux_loss", "grad_norm", "learning_rate", "held_out_loss"):
        assert column(records(out), key) == pytest.approx(column(records(FORMATS / "run"), key), rel=1e-4)


def test_a_run_on_a_folder_of_text_with_one_expert_a_token_gives_the_losses_it_had():
    """Format 1 left out blank lines, trained on every file, and gave such a router no gradient."""
    mine, wanted = FORMATS / "text.toml", records(FORMATS / "text-run")
    resumed = shutil.copytree(FORMATS / "text-run", Path("resumed"))
    assert command("--resume", "--out", resumed, "--data", FORMATS / "text", "--stop-after", 1) == 0
    assert command(mine, "--resume", "--out", resumed) == 0
    assert command(mine, "--out", "anew") == 0
    for out in (resumed, Path("anew")):
        for key in ("loss", "aux_loss", "grad_norm", "held_out_loss"):
            assert column(records(out), key) == pytest.approx(column(wanted, key), rel=1e-4)
    assert not recipe(mine, data__paths=("other",)).data.as_format_1


def test_a_run_of_a_shipped_recipe_keeps_the_coefficients_it_had():
    stored = json.loads((FORMATS / "run/run.json").read_text()) | {"name": "mixtral-8x7b"}
    Path("run.json").write_text(json.dumps(stored))
    router = resumed_request(Path(), "mixtral-8x7b", None, {}).recipe.router
    assert (router.balance_loss, router.layer_losses) == (0.01, "sum")


def test_a_run_in_format_1_goes_on_in_its_data_at_another_batch_size():
    out = shutil.copytree(FORMATS / "run", Path("out"))
    for _ in range(2):  # the second time, run.json has the new size
        assert command("--resume", "--out", out, *DATA, "--train.batch_size", 3, "--stop-after", 1) == 0
        assert read_manifest(out / "checkpoints/step-3").position == 2 * 4 + 3
        shutil.rmtree(out / "checkpoints/step-3")


class Touch:
    def __reduce__(self):
        return open, ("ran", "w")


def test_a_checkpoint_in_format_1_runs_no_code_and_its_damage_is_noticed(refusal):
    out = shutil.copytree(FORMATS / "run", Path("out"))
    index, tensors = (out / "checkpoints/step-2" / name for name in (".metadata", "__0_0.distcp"))
    with_bytes = pickle.loads(index.read_bytes())
    with_bytes.state_dict_metadata["model.norm.weight"] = BytesStorageMetadata()  # which torch would unpickle
    stored = tensors.read_bytes()
    weight = torch.load(BytesIO(stored[: stored.index(b"PK\x05\x06") + 22])).numpy().tobytes()
    for path, content, message in [
        (index, pickle.dumps(Touch()), "which no index needs"),
        (index, pickle.dumps(with_bytes), "which no index needs"),
        (tensors, stored.replace(weight, bytes(len(weight))), "does not match its checksum"),
        (tensors, stored[:8192] + bytes(4096) + stored[12288:], "cannot trust"),
    ]:
        good = path.read_bytes()
        path.write_bytes(content)
        assert message in refusal("--resume", "--out", out, *DATA)
        path.write_bytes(good)
    assert not Path("ran").exists()
    Path("other.bin").write_bytes(bytes(400))
    assert "the data has changed" in refusal("--resume", "--out", out, "--data", "other.bin")


def test_runs_in_format_1_generate(printed):
    assert printed("--out", FORMATS / "run", "--generate", "1 2", "--log.sample_length", 0) == "1 2\n"
    assert printed("--out", FORMATS / "text-run", "--generate", "ab", "--log.sample_length", 0) == "ab\n"

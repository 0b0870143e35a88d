import os

import pytest

from moe_kernels.recipes.train import run
from tests.recipes.runs import command


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.setattr(os, "fsync", lambda file: None)  # no test pulls the plug


@pytest.fixture
def no_picture(monkeypatch):
    """Drawing takes longer than a whole micro run."""
    monkeypatch.setattr(run, "draw", lambda folder: None)


@pytest.fixture
def refusal(capsys):
    """The one-line message with which a command is refused."""

    def refused(*words):
        capsys.readouterr()
        try:
            status = command(*words)
        except SystemExit as leaving:  # argparse's own refusals
            status = leaving.code
        assert status == 2
        return capsys.readouterr().err.splitlines()[-1]

    return refused


@pytest.fixture
def printed(capsys):
    """What a command that succeeds writes to standard output."""

    def output(*words):
        capsys.readouterr()
        assert command(*words) == 0
        return capsys.readouterr().out

    return output


@pytest.fixture(scope="session")
def small_tokenizer(tmp_path_factory):
    """The folder of a BPE with 300 tokens, which needs no download and keeps models small."""
    from pydoc_data.topics import topics

    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    bpe, folder = ByteLevelBPETokenizer(), tmp_path_factory.mktemp("tokenizer")
    bpe.train_from_iterator([topics["class"]], 300, special_tokens=["<end>"], show_progress=False)
    bpe.save(str(folder / "tokenizer.json"))
    wrapped = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), eos_token="<end>")
    wrapped.save_pretrained(folder)
    return str(folder)

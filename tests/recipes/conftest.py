import pytest

from moe_kernels.recipes.train import run
from tests.recipes.runs import command


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_picture(monkeypatch):
    """Drawing takes longer than a whole micro run."""
    monkeypatch.setattr(run, "draw", lambda folder: None)


@pytest.fixture
def refusal(capsys):
    """The one-line message with which a command is refused."""

    def refused(*words):
        capsys.readouterr()
        assert command(*words) == 2
        return capsys.readouterr().err.splitlines()[-1]

    return refused

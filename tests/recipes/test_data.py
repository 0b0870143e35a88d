"""Data files → tokens → batches."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

from moe_kernels.recipes.config.recipe import DataConfig
from moe_kernels.recipes.config.settings import read_options
from moe_kernels.recipes.data.batches import split
from moe_kernels.recipes.data.corpus import open_corpus
from tests.recipes.runs import MICRO, recipe

LINES = ["  naïve café", "雪\u2028 and 😀", 'a "quoted" word']
BYTES = list("".join(f"{line}\n" for line in LINES).encode())


def tokens(*paths, vocab_size=256, **options):
    with open_corpus(DataConfig(paths=paths, **options), vocab_size) as corpus:
        return corpus.read(0, len(corpus)).tolist()


@pytest.mark.parametrize("name", ["a.txt", "A.TXT", "notes", "a.jsonl", "A.JSONL"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_how_text_was_saved_changes_nothing(name, encoding):
    lines = (
        LINES if "json" not in name.lower() else [json.dumps({"text": t}, ensure_ascii=False) for t in LINES]
    )
    for text in (
        "\n".join(lines),
        "\r\n".join([*lines, ""]),
        "\r".join(lines),
        "\n \n".join(["", *lines, ""]),
    ):
        Path(name).write_bytes(text.encode(encoding))
        assert tokens(name) == BYTES


def test_a_line_longer_than_a_read_is_kept_whole():
    Path("a.txt").write_text(text := "x" * 2**16 + "\n" + "y" * 2**16 + " " * 2**16 + "z\n")
    assert bytes(tokens("a.txt")).decode() == text


def test_a_folder_is_read_in_name_order_without_hidden_or_foreign_files(caplog):
    files = {
        "a.txt": "1",
        "B.MD": "2",
        "c/d.jsonl": '{"body": "3"}',
        ".git/e.txt": "?",
        "._a.txt": "?",
        "f.png": "?",
    }
    for name, text in files.items():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text(text)
    assert bytes(tokens("data", text_key="body")) == b"1\n2\n3\n"
    assert "f.png" in caplog.text


def test_a_link_is_read_by_its_own_suffix():
    """Download caches link `train.jsonl` to a file that is named by its hash."""
    Path("3f9a").write_text('{"text": "a"}')
    Path("train.jsonl").symlink_to("3f9a")
    assert bytes(tokens(*read_options({"data.paths": ["train.jsonl"]})["data.paths"])) == b"a\n"


def test_token_files_are_joined_end_to_end():
    np.save("a.npy", np.arange(300, 306, dtype=">i4").reshape(2, 3))
    Path("empty.bin").touch()
    np.array([65535, 7], "<u2").tofile("B.BIN")
    found = tokens("a.npy", "empty.bin", "B.BIN", vocab_size=2**16, token_dtype="uint16")
    assert found == [*range(300, 306), 65535, 7]


@pytest.mark.parametrize(
    ("name", "content", "words", "message"),
    [
        ("a.txt", b"too short", "", "too short: it has 10 tokens, and train.seq_len = 16"),
        ("a.txt", b"", "", "too short: it has 0 tokens"),
        ("a.txt", "café au lait".encode("cp1252"), "", "a.txt is not Unicode text"),
        ("a.txt", b"text\0\1\2", "", "a.txt is not text"),
        ("a.txt", b"text", "--model.vocab_size 100", "must be 256 or more"),
        ("a.txt", b"text", "missing.txt", "missing.txt is neither a file nor a folder"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', "", "a.jsonl, line 3 is not one JSON record"),
        ("a.jsonl", b'{"text": "\\ud800"}', "", "line 1 is not one JSON record of valid text"),
        ("a.jsonl", b'{"id": 1, "body": "a"}', "", "data.text_key = 'text'; it has the keys id, body"),
        ("a.bin", bytes(100), "", "set data.token_dtype"),
        ("a.bin", bytes(101), "--data.token_dtype uint16", "not a whole number of uint16 tokens"),
        ("a.bin", bytes(100), str(MICRO), "give one kind only"),
        ("a.npy", b"not an array", "", "a.npy is not a NumPy array"),
        ("a.npy", b"", "", "a.npy is not a NumPy array"),
        ("a.npy", np.zeros(99), "", "must hold integer tokens, got float64"),
        ("a.npy", np.zeros((9, 9), int).T, "", "stored by columns"),
        ("a.npy", np.arange(257), "", "holds token 256, but model.vocab_size = 256"),
        ("a.npy", np.arange(-1, 99), "", "holds token -1"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " in value else "",
)
def test_bad_data_is_refused_with_its_cause(refusal, name, content, words, message):
    Path(name).write_bytes(content) if isinstance(content, bytes) else np.save(name, content)
    assert message in refusal(MICRO, "--data", name, *words.split())
    assert not Path("runs").exists()


@pytest.mark.parametrize("name", ["big.txt", "big.bin"])
def test_memory_does_not_grow_with_the_corpus(name):
    Path(name).write_bytes(b"word " * 4_000_000)
    chosen = recipe(data__paths=(name,), data__token_dtype="uint8")
    tracemalloc.start()
    with open_corpus(chosen.data, 256) as corpus:
        corpus.fingerprint()
        assert split(corpus, chosen)[0][10**6].shape == (6, 17)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4_000_000


@pytest.mark.parametrize("windows", [1, 2, 12, 30, 97])
def test_an_epoch_visits_every_window_once_and_never_the_held_out_end(windows):
    np.save("a.npy", np.arange(windows * 4 + 6))
    chosen = recipe(data__paths=("a.npy",), data__held_out=0, train__seq_len=4, train__batch_size=windows)
    with open_corpus(chosen.data, 1000) as corpus:
        batches, held_out = split(corpus, chosen)
        first, second = batches[0], batches[1]
    for batch in (first, second):
        assert torch.equal(batch.sort(0).values, torch.arange(windows * 4 + 1).unfold(0, 5, 4))
    assert windows < 3 or not torch.equal(first, second)
    assert held_out[0].min() > first.max()

"""Data files → tokens → batches."""

import bz2
import gzip
import json
import lzma
import tracemalloc
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from tokenizers import normalizers

from moe_kernels.recipes.config.recipe import DataConfig
from moe_kernels.recipes.config.settings import with_absolute_paths
from moe_kernels.recipes.data import documents
from moe_kernels.recipes.data.batches import open_data
from moe_kernels.recipes.data.corpus import open_corpus
from moe_kernels.recipes.data.splits import find_files
from moe_kernels.recipes.data.tokenizer import Tokenizer, load_tokenizer
from tests.recipes.runs import MICRO, recipe

LINES = ["  naïve café", "雪\u2028 and 😀", "", 'a "quoted" word', "2024-01-02"]
BYTES = list("".join(f"{line}\n" for line in LINES).encode())
RECORDS = [{"id": n, "text": text} for n, text in enumerate([*LINES[:2], None, *LINES[2:]])]
COMPRESS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
COMPRESS[".zst"] = lambda data: pa.compress(data, "zstd", asbytes=True)


def tokens(*paths, vocab_size=256, tokenizer=None, **options):
    config = DataConfig(paths=paths, **options)
    with ExitStack() as held:
        corpus = open_corpus(find_files(config).training, config, vocab_size, tokenizer, held)
        return corpus.read(0, len(corpus)).tolist()


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def published(suffix):
    table, sink = pa.Table.from_pylist(RECORDS), pa.BufferOutputStream()
    if suffix == ".parquet":
        pyarrow.parquet.write_table(table, sink, row_group_size=2)
    elif suffix in (".arrow", ".feather"):
        with (pa.ipc.new_stream if suffix == ".arrow" else pa.ipc.new_file)(sink, table.schema) as writer:
            writer.write_table(table, max_chunksize=2)
    else:
        lines = "\n".join(map(json.dumps, RECORDS))
        return {".txt": "\n".join(LINES), ".json": json.dumps(RECORDS, indent=1), ".jsonl": lines}[
            suffix
        ].encode()
    return sink.getvalue().to_pybytes()


def llmc(values, magic=20240520, version=1, dtype="<u2"):
    return (
        np.pad([magic, version, len(values)], (0, 253)).astype("<i4").tobytes()
        + np.array(values, dtype).tobytes()
    )


@pytest.mark.parametrize("suffix", [".txt", ".jsonl", ".json", ".parquet", ".arrow", ".feather"])
def test_every_format_and_compression_gives_the_same_text(suffix):
    for ending, compress in COMPRESS.items():
        Path(name := f"a[1]{suffix}{ending}".upper()).write_bytes(compress(published(suffix)))
        assert tokens(name) == BYTES, name


@pytest.mark.parametrize("name", ["a.txt", "notes", "a.jsonl", "a.json"])
def test_how_text_was_saved_changes_nothing(name):
    records = [
        json.dumps({"text": t, "score": [1, "x"][n % 2]}, ensure_ascii=False) for n, t in enumerate(LINES)
    ]
    lines = {"a.jsonl": ["", *records, " "], "a.json": ["", "[", ",".join(records), "]"]}.get(name, LINES)
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
        for text in ("\n".join(lines), "\r\n".join([*lines, ""]), "\r".join(lines)):
            Path(name).write_bytes(text.encode(encoding))
            assert tokens(name) == BYTES, encoding


def test_blank_lines_are_trained_on_and_long_lines_kept_whole():
    Path("a.txt").write_text(text := "\n\na\n \n\n" + "y" * 2**18 + " " * 2**18 + "z\n\n")
    Path("a.jsonl").write_text(json.dumps({"text": text, "score": float("nan"), "id": 10**40}))
    assert bytes(tokens("a.txt")).decode() == bytes(tokens("a.jsonl")).decode() == text


def test_a_folder_is_read_once_in_name_order_without_hidden_or_foreign_files(caplog):
    write({"data/a.txt": "1", "data/B.MD": "2", "data/c/d.jsonl": '{"body": "3"}', "elsewhere/e.txt": "4"})
    write({"data/.git/e.txt": "?", "data/._a.txt": "?", "data/f.png": "?", "data/README.md": "?"})
    Path("data/linked").symlink_to("../elsewhere")
    Path("data/c/up").symlink_to("..")
    assert bytes(tokens("data", "data/a.txt", text_key="body")) == b"1\n2\n3\n4\n"
    assert "f.png" in caplog.text


@pytest.mark.parametrize(
    ("paths", "named", "files", "training", "held_out"),
    [
        (
            "d",
            "",
            "d/README.md d/train.jsonl d/test.jsonl d/dataset_infos.json",
            "d/train.jsonl",
            "d/test.jsonl",
        ),
        ("d", "", "d/train.bin d/val.bin d/test.bin", "d/train.bin", "d/val.bin"),
        ("d", "", "d/fw_val_000.bin d/fw_train_001.bin", "d/fw_train_001.bin", "d/fw_val_000.bin"),
        (
            "d",
            "",
            "d/Validation/0.arrow d/train/0.arrow d/train/state.json",
            "d/train/0.arrow",
            "d/Validation/0.arrow",
        ),
        (
            "d",
            "",
            "d/latest.txt d/devices.txt d/held-out.txt",
            "d/devices.txt d/latest.txt",
            "d/held-out.txt",
        ),
        ("README.md train.bin val.bin", "", "README.md train.bin val.bin", "train.bin", "val.bin"),
        ("a b/dev", "", "a/0.txt b/dev/0.txt", "a/0.txt", "b/dev/0.txt"),
        (
            "d",
            "",
            "d/train_devSet.txt d/dev_train.txt d/test/train.txt",
            "d/dev_train.txt",
            "d/train_devSet.txt",
        ),
        (
            "d",
            "",
            "d/LICENSE d/README.zh-CN.md d/notice_1.txt d/testset.txt",
            "d/notice_1.txt",
            "d/testset.txt",
        ),
        ("d/test/0.txt d/train/0.txt", "", "d/test/0.txt d/train/0.txt", "d/train/0.txt", "d/test/0.txt"),
        ("dev/a.txt b/c.txt", "", "dev/a.txt b/c.txt", "dev/a.txt b/c.txt", ""),
        ("test.txt", "", "test.txt", "test.txt", ""),
        ("README.md", "", "README.md", "README.md", ""),
        ("d", "d/b.txt", "d/a.txt d/b.txt d/test.txt", "d/a.txt", "d/b.txt"),
        ("d", "d", "d/train.txt d/test.txt", "d/train.txt", "d/test.txt"),
    ],
)
def test_held_out_splits_and_data_cards_are_never_trained_on(paths, named, files, training, held_out):
    write(dict.fromkeys(files.split(), ""))
    found = find_files(DataConfig(paths=paths.split(), held_out_paths=named.split()))
    assert [" ".join(file.as_posix() for file in part) for part in found] == [training, held_out]


def test_held_out_files_leave_all_the_rest_to_train_on():
    np.save("a.npy", np.arange(33))
    np.save("b.npy", np.arange(100, 120))
    with ExitStack() as held:
        data = open_data(recipe(data__paths=("a.npy",), data__held_out_paths=("b.npy",)), None, held)
        assert data.training.batch(0, 2).unique().tolist() == list(range(33))
        assert torch.cat([b[:, 1:].flatten() for b in data.held_out.once(4)]).tolist() == list(
            range(101, 120)
        )


def test_records_without_text_are_counted(caplog):
    write({"a.jsonl": '{"text": "a"}\n{"text": null}\n{"body": "b"}'})
    assert bytes(tokens("a.jsonl")) == b"a\n"
    assert "leaving out 2 of 3 records" in caplog.text


def test_a_link_is_read_by_its_own_suffix():
    """Download caches link `train.jsonl` to a file that is named by its hash."""
    Path("3f9a").write_text('{"text": "a"}')
    Path("train.jsonl").symlink_to("3f9a")
    assert (
        bytes(tokens(*with_absolute_paths({"data.paths": ["train.jsonl"]}, Path())["data.paths"])) == b"a\n"
    )


def test_token_files_are_joined_end_to_end():
    np.save("a.npy", np.arange(300, 306, dtype=">i4").reshape(2, 3))
    Path("empty.bin").touch()
    np.array([65535, 7], "<u2").tofile("B.BIN")
    Path("gpt2.bin").write_bytes(llmc([50256, 1]))
    Path("llama.bin").write_bytes(llmc([128000], 20240801, 7, "<u4"))
    found = tokens(
        "a.npy", "empty.bin", "B.BIN", "gpt2.bin", "llama.bin", vocab_size=2**17, token_dtype="uint16"
    )
    assert found == [*range(300, 306), 65535, 7, 50256, 1, 128000]


@pytest.mark.parametrize(
    ("name", "content", "words", "message"),
    [
        ("a.txt", b"too short", "", "too short: it has 0 tokens to train on and 10 to hold out"),
        ("a.txt", b"", "", "too short: it has 0 tokens"),
        ("a.txt", "café au lait".encode("cp1252"), "", "a.txt: this is not Unicode text"),
        ("a.txt", b"text\0\1\2", "", "a.txt: this is not text"),
        ("a.txt", b"text", "--model.vocab_size 100", "needs a tokenizer"),
        ("a.jsonl", b'{"text": "a"}', "--model.vocab_size 50257", "set data.tokenizer"),
        ("a.txt", b"text", "missing.txt", "missing.txt is neither a file nor a folder"),
        ("a.txt", b"text", "--data.held_out_paths a.txt", "a.txt is held out"),
        ("a.txt.gz", gzip.compress(b"text" * 99)[:-9], "", "a.txt.gz: Compressed file ended"),
        ("a.jsonl.zst", COMPRESS[".zst"](b"{}\n" * 99)[:-3], "", "a.jsonl.zst: Compressed file ended"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', "", "a.jsonl: line 3 is not one JSON record"),
        ("a.jsonl", b'{"text": "\\ud800"}', "", "a.jsonl: record 1 is not valid text"),
        ("a.jsonl", b'{"text": "a"}\n{"text": 5}', "", "record 2 has 5 under 'text'"),
        ("a.jsonl", b'{"a": ' + b"[" * 5000, "", "record: it is nested too deeply"),
        ("a.jsonl", b'{"id": 1, "body": "a"}', "", "no record has text under data.text_key = 'text'"),
        ("a.jsonl", b'{"text": "' + b"a" * 2**20, "", "a.jsonl: a record is longer than the limit"),
        ("a.json", b'[{"text": "' + b"a" * 2**20, "", "a.json: a record is longer than the limit"),
        ("a.json", b'[{"text": "a"}, {"text": ["b"]}]', "", "record 2 has ['b'] under 'text'"),
        ("a.json", b'[{"text": "a"}, ', "", "a.json: parse error"),
        ("a.json", b"[" * 5000 + b"]" * 5000, "", "a.json: it is nested too deeply"),
        ("a.parquet", published(".parquet"), "--data.text_key body", "not among its columns, id, text"),
        ("a.parquet", published(".parquet")[:-20], "", "a.parquet: Parquet magic bytes not found"),
        ("a.bin", bytes(100), "", "set data.token_dtype"),
        ("a.bin", bytes(101), "--data.token_dtype uint16", "not a whole number of uint16 tokens"),
        ("a.bin", bytes(100), str(MICRO), "give one kind only"),
        ("a.bin", llmc([1] * 99)[:-2], "", "its header counts 99 tokens"),
        ("a.bin", llmc([1] * 99, 20240522), "--data.token_dtype uint8", "llm.c's, but not of tokens"),
        ("a.bin.gz", gzip.compress(bytes(100)), "", "must be decompressed"),
        ("a.npy", b"not an array", "", "a.npy is not a NumPy array"),
        ("a.npy", b"", "", "a.npy is not a NumPy array"),
        ("a.npy", np.zeros(99), "", "must hold integer tokens, got float64"),
        ("a.npy", np.zeros((9, 9), int).T, "", "stored by columns"),
        ("a.npy", np.arange(257), "", "holds token 256, but model.vocab_size = 256"),
        ("a.npy", np.arange(-1, 99), "", "holds token -1"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " in value else "",
)
def test_bad_data_is_refused_with_its_cause(refusal, monkeypatch, name, content, words, message):
    monkeypatch.setattr(documents, "LONGEST_RECORD", 2**19)
    Path(name).write_bytes(content) if isinstance(content, bytes) else np.save(name, content)
    assert message in refusal(MICRO, "--data", name, *words.split())
    assert not Path("runs").exists()


@pytest.mark.parametrize("name", ["big.txt", "big.bin", "big.json", "big.jsonl"])
def test_memory_does_not_grow_with_the_corpus(name):
    records = [json.dumps({"text": "word " * 1000})] * 4000
    Path(name).write_text(f"[{','.join(records)}]" if name != "big.jsonl" else "\n".join(records))
    chosen = recipe(data__paths=(name,), data__token_dtype="uint8")
    tracemalloc.start()
    with ExitStack() as held:
        assert open_data(chosen, None, held).training.batch(10**6, 6).shape == (6, 17)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6_000_000


@pytest.mark.parametrize("windows", [1, 2, 12, 30, 97])
def test_an_epoch_visits_every_window_once_and_never_the_held_out_end(windows):
    np.save("a.npy", np.arange(windows * 4 + 6))
    chosen = recipe(data__paths=("a.npy",), data__held_out=0, train__seq_len=4, model__vocab_size=1000)
    with ExitStack() as held:
        data = open_data(chosen, None, held)
        first, second = data.training.batch(0, windows), data.training.batch(windows, windows)
        assert data.held_out.batch(0, 3).min() > first.max()
    for batch in (first, second):
        assert torch.equal(batch.sort(0).values, torch.arange(windows * 4 + 1).unfold(0, 5, 4))
    assert windows < 3 or not torch.equal(first, second)


def test_gpt2_gives_its_own_tokens_with_an_end_after_each_document(device):
    if device.type != "cpu":
        pytest.skip("needs the Hub, and no accelerator")
    gpt2 = load_tokenizer("openai-community/gpt2")
    texts = ["Hello world", "a <|endoftext|> b", "It's  long,\n\n  isn't it? 雪 1234 " * 2000]
    Path("a.json").write_text(json.dumps(texts))
    wanted = [gpt2.pretrained(text, split_special_tokens=True).input_ids for text in texts]
    found = tokens("a.json", vocab_size=gpt2.size, tokenizer=gpt2)
    assert found == [token for ids in wanted for token in (*ids, 50256)]
    assert (found[:3], found.count(50256)) == ([15496, 995, 50256], 3)
    assert recipe("mixtral-8x7b", data__tokenizer="openai-community/gpt2").model.vocab_size == 50257


@pytest.mark.parametrize("space", [" ", "\n"])
def test_a_tokenizer_that_starts_each_input_with_a_space_adds_none_in_a_long_document(space, small_tokenizer):
    tokenizer, text = Tokenizer(small_tokenizer), f"class{space}" * 9000
    tokenizer.backend.normalizer = normalizers.Prepend(" ")  # as Llama 2's does
    found = np.frombuffer(b"".join(tokenizer.stream([[text]])), tokenizer.dtype)
    assert found.tolist() == [*tokenizer.encode(text), tokenizer.end_of_text]


def test_text_is_tokenised_once_unless_it_or_the_cache_has_changed(small_tokenizer, monkeypatch):
    calls, stream = [], Tokenizer.stream
    monkeypatch.setattr(Tokenizer, "stream", lambda *given: calls.append(1) or stream(*given))
    tokenizer = load_tokenizer(small_tokenizer)

    def text():
        return tokenizer.decode(tokens("a.txt", vocab_size=300, tokenizer=tokenizer))

    Path("a.txt").write_text("the class")
    assert (text(), text(), len(calls)) == ("the class<end>", "the class<end>", 1)
    (cached,) = Path(".cache/moe_kernels").glob("*.bin")
    cached.write_bytes(bytes(cached.stat().st_size))
    assert (text(), len(calls)) == ("the class<end>", 2)
    Path("a.txt").write_text("the glass")
    assert (text(), len(calls)) == ("the glass<end>", 3)


def test_the_vocabulary_follows_the_tokenizer_and_may_be_padded(small_tokenizer, refusal):
    assert recipe("deepseek-v3", data__tokenizer=small_tokenizer).model.vocab_size == 300
    assert recipe(data__tokenizer=small_tokenizer, model__vocab_size=320).model.vocab_size == 320
    assert "at least the tokenizer's 300" in refusal(
        MICRO, "--data.tokenizer", small_tokenizer, "--model.vocab_size", 299
    )
    Path("empty").mkdir()
    assert "is no tokenizer's name or folder" in refusal(MICRO, "--data.tokenizer", "empty")

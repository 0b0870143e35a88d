"""The benchmark command: what it measures, what it refuses to time, and what it writes."""

import json
import sys
import time

import pytest
import torch

from benchmarks import experts, routing
from benchmarks.__main__ import main
from benchmarks.measure import Work, measure, relative_error
from benchmarks.shapes import SHAPES, Shape, parse_shape
from benchmarks.timing import best_device, interleaved

TINY = "tokens=32,hidden=16,ffn=8,experts=2,top_k=2"
CONTENDERS = ["ours", "ours-low-memory", "torch-eager", "dense-bound"]
ABSENT = "hopper" if best_device().type == "npu" else "ascend"


@pytest.fixture
def run(tmp_path):
    def run(*arguments):
        out = tmp_path / "run.json"
        main(
            [
                *arguments,
                "--contenders",
                *CONTENDERS,
                "frozen",
                "--rounds=1",
                "--seconds=1e-4",
                f"--out={out}",
            ]
        )
        return json.loads(out.read_text())

    return run


def test_every_suite_is_checked_and_timed(run):
    record = run("--shapes", TINY, "--shrink=4096")
    groups = {result["group"].split()[0] for result in record["results"]}
    assert groups == {
        "plan",
        "sort",
        "sort-8-bits",
        "cat",
        "slice-m",
        "slice-k",
        "experts",
        "layer",
        "sweep",
        "adapters",
    }
    for result in record["results"]:
        assert all(row["ms"] > 0 for row in result["rows"].values()), result
        assert result["rows"]["ours"]["repeatable"]
    last = record["results"][-2]
    assert (last["shape"]["experts"], set(last["rows"])) == (20, set(CONTENDERS))
    assert record["environment"]["torch"] == torch.__version__


@pytest.mark.parametrize("suite", ["experts", "layer", "adapters"])
def test_biases_dtypes_and_inference_agree_with_the_reference(run, suite):
    variants = ["bias=true,clamped=true", "dtype=float32,skew=0.5", "dtype=float16,backward=false"]
    variants += ["autocast=true,bias=true,rank=3"]
    results = run(suite, "--shapes", *(f"{TINY},{variant}" for variant in variants))["results"]
    assert len(results) == len(variants)
    checked = "ours" if suite == "adapters" else "torch-eager"
    assert all(result["rows"][checked]["error"] < 2e-2 for result in results)


def test_a_layer_with_one_expert_a_token_agrees_with_the_reference(run):
    assert run("layer", "--shapes", f"{TINY},top_k=1")["results"][0]["rows"]["ours"]["error"] < 2e-2


def test_a_saved_run_is_printed_and_drawn_again(run, tmp_path, capsys):
    assert run("experts", "--shapes", TINY, "--profile")["results"][0]["rows"]["ours"]["kernels"]
    printed, picture = capsys.readouterr().out, (tmp_path / "run.png").read_bytes()
    (tmp_path / "run.png").unlink()
    main(["--redraw", str(tmp_path / "run.json")])
    assert (capsys.readouterr().out, (tmp_path / "run.png").read_bytes()) == (printed, picture)


@pytest.mark.parametrize("factor", [0.0, 1.1, float("nan")])
def test_a_wrong_gradient_of_ours_stops_the_run(run, monkeypatch, factor):
    def faulty(x, *arguments, **options):
        x = x.clone()
        x.register_hook(lambda grad: grad * factor)
        return right(x, *arguments, **options)

    right = experts.expert_ffn
    monkeypatch.setattr(experts, "expert_ffn", faulty)
    with pytest.raises(SystemExit, match="our result is wrong"):
        run("experts", "--shapes", TINY)


def test_a_peer_that_is_wrong_or_fails_is_not_timed():
    x = torch.arange(4)
    contenders = {"ours": lambda: x + 0, "wrong": lambda: x + 1, "broken": lambda: x[9]}
    rows = measure(Work(contenders=contenders, reference=lambda: x), list(contenders), 1, 1e-4)
    assert [name for name, row in rows.items() if "ms" in row] == ["ours"]
    assert "the error is inf" in rows["wrong"]["failed"] and "IndexError" in rows["broken"]["failed"]


def test_a_peer_that_is_asked_for_but_not_installed_is_named(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "sonicmoe", None)
    main(["experts", "--shapes", TINY, "--contenders", "sonic", f"--out={tmp_path / 'run.json'}"])
    assert "not timed: ModuleNotFoundError" in capsys.readouterr().out


def test_the_error_is_a_relative_norm():
    want = torch.randn(37, 3)
    assert relative_error(1.25 * want, want) == pytest.approx(0.25)


def test_times_are_milliseconds_a_call(monkeypatch):
    spent = []
    monkeypatch.setattr(time, "perf_counter", lambda: sum(spent))
    runs = {"slow": lambda: spent.append(0.5), "fast": lambda: spent.append(0.002)}
    assert interleaved(runs, 3, 0.3) == pytest.approx({"slow": 500, "fast": 2})


def test_only_the_sizes_of_a_named_shape_shrink():
    assert parse_shape("olmoe") == SHAPES["olmoe"]
    assert parse_shape("olmoe, tokens=100", shrink=32) == Shape(100, 64, 32, 64, 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--shapes olmo", "must be one of fine-grained, olmoe"),
        ("--shapes olmoe,token=3", "keys are tokens"),
        ("--shapes olmoe,tokens=many", "tokens must be of type int"),
        ("--shapes olmoe,top_k=65", "top_k must be at most"),
        ("--shapes tokens=3,hidden=4", "lacks ffn, experts, top_k"),
        ("--only nothing", "no case's name"),
        ("--rounds 0", "--rounds must be positive"),
        (f"--backend {ABSENT}", f"--backend {ABSENT} cannot run on"),
        ("--out run.png", "must name a .json file"),
        ("--redraw missing.json", "No such file"),
        ("--redraw other.json", "not a run saved by this command"),
    ],
)
def test_bad_arguments_are_named(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.json").write_text("[]")
    with pytest.raises(SystemExit):
        main(arguments.split())
    assert message in capsys.readouterr().err


def test_the_routing_benchmark_times_every_router(capsys):
    routing.main(["--shapes", f"{TINY},experts=16", "--rounds=1", "--seconds=1e-4"])
    printed = capsys.readouterr().out
    assert all(f"layer, {name}" in printed for name in routing.ROUTERS)
    with pytest.raises(SystemExit):
        routing.main(["--shapes", TINY, "--rounds=0"])

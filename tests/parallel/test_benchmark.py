"""The benchmark behind the manual's figures."""

from unittest import mock

import torch
import torch.distributed as dist

from benchmarks import expert_parallel as benchmark
from benchmarks.shapes import Shape
from moe_kernels.modules import GroupedExpertFFN, expert_parallel
from tests.parallel.ranks import LOOPBACK
from tests.parallel.test_dispatch import recorded_transfers, world


def check_bytes():
    ids = torch.rand(50, 16).topk(8).indices
    experts = expert_parallel(GroupedExpertFFN(32, 8, 16, dtype=torch.bfloat16), world())
    x = torch.randn(50, 32, dtype=torch.bfloat16, requires_grad=True)
    with recorded_transfers() as sent:
        experts(x, ids, torch.rand(50, 8)).sum().backward()
    real = torch.tensor(sum(rows.nbytes for rows, splits in sent if splits))
    dist.all_reduce(real)
    with mock.patch.object(benchmark.Model, "route", lambda _: ids):
        counted, per_slot = benchmark.bytes_to_ranks(benchmark.Model(Shape(50, 32, 8, 16, 8)), 4)
    assert real == 4 * counted.sum()
    assert per_slot.sum() == 4 * 50 * 8 * x[0].nbytes


def test_the_bytes_counted_are_the_bytes_sent(ranks):
    ranks(4, check_bytes)


def test_the_table_has_a_row_for_each_layer(capsys):
    with mock.patch.dict("os.environ", LOOPBACK):
        benchmark.main(["--devices", "8", "--shrink", "256", "--seconds", "0.001"])
    _, _, *lines = capsys.readouterr().out.splitlines()
    rows, times = lines[:2], lines[2:]
    assert [row.split(" | ")[:3] for row in rows] == [[f"| {name}", "8", "8"] for name in benchmark.MODELS]
    assert [line.split(":")[0] for line in times[:2]] == ["unsharded", "one rank"]
    assert all(float(line.split(": ")[1].split()[0]) > 0 for line in times)

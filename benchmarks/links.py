"""A stand-in for the links between GPUs: each all-to-all is a slow copy on a stream of its own.

Like NCCL's, its kernel holds whole multiprocessors for as long as the transfer lasts, and cannot start before
they are free. The stream has high priority, as NCCL's has under `TORCH_NCCL_HIGH_PRIORITY=1`. The other ranks
mirror this one: each sends what it is sent.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers the "fake" process group
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer

from benchmarks.shapes import Shape
from benchmarks.timing import Run


@triton.jit(do_not_specialize=["blocks", "nanoseconds"])
def _slow_copy(
    source: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    blocks: tl.tensor,
    nanoseconds: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    began = globaltimer()
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        offsets = block * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + offsets, tl.load(source + offsets, offsets < size), offsets < size)
    now = globaltimer()
    while now - began < nanoseconds:
        now = globaltimer()


class Transfer(NamedTuple):
    """Keeps its tensors until it is waited for, as NCCL's handle does."""

    done: torch.cuda.Event
    tensors: tuple[Tensor, Tensor]

    def wait(self) -> None:
        self.done.wait()


@dataclass
class Links:
    """Rank 0's, at `gbs` GB/s, on `held` multiprocessors."""

    shape: Shape
    ranks: int
    gbs: float
    held: int
    blocking: bool = False
    fp8: bool = False
    nanoseconds: int = 0  # of all transfers so far
    stream: torch.cuda.Stream = field(default_factory=lambda: torch.cuda.Stream(priority=-1))
    first_experts: dict[tuple[int, ...], Tensor] = field(default_factory=dict)

    def all_to_all(
        self, out: Tensor, rows: Tensor, _: Any = None, sent: Any = None, *rest: Any, **more: Any
    ) -> Any:
        if sent is None:  # the row counts
            return out.copy_(rows)
        if rows.dtype == torch.int32:  # tokens with their routing: a mirror rank asks for our experts
            rows.narrow(1, self.ids_column, self.shape.top_k).sub_(self._first_experts(sent))
        nanoseconds = int(rows.nbytes * sum(sent[1:]) / sum(sent) / self.gbs)
        self.nanoseconds += nanoseconds
        # A program of this size takes most of a multiprocessor's registers, so no two share one.
        source, target, block = rows.view(torch.int32), out.view(torch.int32), 2**15
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            size = source.numel()
            _slow_copy[(self.held,)](
                source, target, size, -(-size // block), nanoseconds, block, num_warps=32
            )
        transfer = Transfer(self.stream.record_event(), (rows, out))
        if self.blocking:
            transfer.wait()
        return transfer

    @contextmanager
    def in_series(self) -> Iterator[None]:
        """In the block, nothing runs beside a transfer."""
        self.blocking = True
        yield
        self.blocking = False

    def delay(self, run: Run) -> float:
        """The milliseconds that the transfers of one call take."""
        before = self.nanoseconds
        run()
        return (self.nanoseconds - before) / 1e6

    @property
    def ids_column(self) -> int:
        """In a row of `Cargo.to_words`, the ids follow the token, any scale, and the routing weights."""
        return (self.shape.hidden // 4 + 4 if self.fp8 else self.shape.hidden // 2) + self.shape.top_k

    def _first_experts(self, sent: list[int]) -> Tensor:
        """For each row, the first expert of the rank that it goes to."""
        if (key := tuple(sent)) not in self.first_experts:
            firsts = torch.arange(self.ranks) * (self.shape.experts // self.ranks)
            self.first_experts[key] = firsts.repeat_interleave(torch.tensor(sent))[:, None].int().cuda()
        return self.first_experts[key]


@contextmanager
def simulated_links(*settings: Any) -> Iterator[Links]:
    """`Links(*settings)` in place of torch's all-to-all."""
    links = Links(*settings)
    with mock.patch.object(dist, "all_to_all_single", links.all_to_all):
        yield links

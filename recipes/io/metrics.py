"""`metrics.jsonl`, with one record a step, and its copy for TensorBoard."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

Record = dict[str, Any]


class MetricsLog:
    """Appends to the log in `folder`, after dropping the records past `step`: those steps will run again."""

    def __init__(self, folder: Path, step: int, tensorboard: bool) -> None:
        self.file = (folder / "metrics.jsonl").open("a+b")
        self.file.seek(0)
        self.file.truncate(_end_of_step(self.file, step))
        self.board = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1)

    def write(self, record: Record) -> None:
        """Add a step's record."""
        self.file.write(json.dumps(record).encode() + b"\n")
        self.file.flush()
        if self.board is not None:
            scalars = {name: value for name, value in record.items() if isinstance(value, float)}
            scalars |= {f"max_load/layer_{layer}": value for layer, value in enumerate(record["max_load"])}
            for name, value in scalars.items():
                self.board.add_scalar(name, value, record["step"])

    def sync(self) -> None:
        """Wait for the disk, so that no checkpoint is ever ahead of the log."""
        os.fsync(self.file.fileno())

    def close(self) -> None:
        """Finish both files."""
        self.file.close()
        if self.board is not None:
            self.board.close()


def _end_of_step(lines: Iterable[bytes], step: int) -> int:
    """The offset after the last whole record up to `step`."""
    end = offset = 0
    for line in lines:
        offset += len(line)
        with suppress(ValueError):  # a kill may have torn the line
            if line.endswith(b"\n") and json.loads(line)["step"] <= step:
                end = offset
    return end


def read_metrics(folder: Path) -> Iterator[Record]:
    """The records of the run in `folder`."""
    with (folder / "metrics.jsonl").open("rb") as file:
        yield from map(json.loads, file)

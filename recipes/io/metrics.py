"""`metrics.jsonl`, with one record a step, and its copy for TensorBoard."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from moe_kernels.recipes.errors import explained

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

    def write(self, records: list[Record]) -> None:
        """Add the records of some steps."""
        with explained(f"cannot write {self.file.name}", OSError):
            self.file.writelines(json.dumps(record).encode() + b"\n" for record in records)
            self.file.flush()
        if self.board is None:
            return
        for record in records:
            scalars = {name: value for name, value in record.items() if isinstance(value, float)}
            scalars |= {
                f"max_load/layer_{layer}": value for layer, value in enumerate(record.get("max_load", []))
            }
            for name, value in scalars.items():
                self.board.add_scalar(name, value, record["step"])

    def sync(self) -> None:
        """Wait for the disk, so that no checkpoint is ever ahead of the log."""
        os.fsync(self.file.fileno())

    def close(self) -> None:
        """Finish both files."""
        with suppress(OSError):  # `write` has reported it
            self.file.close()
        if self.board is not None:
            self.board.close()


def _end_of_step(lines: Iterable[bytes], step: int) -> int:
    """The offset after the last whole record up to `step`."""
    end = offset = 0
    for line in lines:
        offset += len(line)
        with suppress(ValueError, LookupError, TypeError):  # a kill may have torn the line
            if line.endswith(b"\n") and json.loads(line)["step"] <= step:
                end = offset
    return end


def read_metrics(folder: Path) -> Iterator[Record]:
    """The whole records of the run in `folder`, which may be writing one."""
    with (folder / "metrics.jsonl").open("rb") as file, explained(file.name, ValueError):
        yield from (json.loads(line) for line in file if line.endswith(b"\n"))

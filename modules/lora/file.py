"""The file of adapters: plain tensors and numbers from `torch.save`, read without running any code.

{"format": "moe_kernels.lora", "version": 1, "adapters": {name: {"a": ..., "b": ..., "alpha": ...}}}

Version 2 adds "state": {name: tensor}, the rest of what training changed. Without any, version 1 is written.
"""

import os
import pickle
import uuid
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from moe_kernels.modules.lora.adapter import Factors
from moe_kernels.modules.settings import check_factors, check_sizes
from moe_kernels.ops.checks import FLOATS, check_dtype, check_shapes

FORMAT, VERSIONS = "moe_kernels.lora", (1, 2)


class Content(NamedTuple):
    """What a file holds, under the plain model's names."""

    adapters: dict[str, Factors]
    state: dict[str, Tensor]


def write(content: Content, path: str | os.PathLike) -> None:
    """Replace the file in one step, so that a failed write leaves the last one whole."""
    adapters = {name: factors._asdict() for name, factors in content.adapters.items()}
    entries: dict = {"format": FORMAT, "version": 1, "adapters": adapters}
    if content.state:
        entries |= {"version": 2, "state": content.state}
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        torch.save(entries, partial)
        with partial.open("r+b") as file:  # or the new name could reach the disk before the contents
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: str | os.PathLike) -> Content:
    """The file's content, checked."""
    with open(path, "rb") as file:
        try:
            entries = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError, ValueError) as error:
            raise ValueError(f"{path} is damaged, or was not written by lora.save") from error
    if not isinstance(entries, dict) or entries.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by lora.save")
    if entries.get("version") not in VERSIONS:
        raise ValueError(f"{path} has format version {entries.get('version')}; this release reads 1 and 2")
    try:
        state = entries["state"] if entries["version"] == 2 else {}
        return Content(
            {_renamed(name): _checked(**entry) for name, entry in entries["adapters"].items()},
            {name: tensor.detach() for name, tensor in state.items()},
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def _renamed(name: str) -> str:
    """A file of version 1 may have the prefix of a `PeftModel`."""
    return name.removeprefix("base_model.model.")


def _checked(a: Tensor, b: Tensor, alpha: float) -> Factors:
    check_shapes(a=(a, "E R K"), b=(b, "E N R"))
    check_dtype("a", a.dtype, FLOATS)
    check_sizes(rank=a.shape[1])
    check_factors(alpha=alpha, positive=True)
    return Factors(a, b, alpha)

"""A checkpoint's weights by name, each read only when it is asked for, and packed if it is stored so."""

import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file
from transformers.utils.hub import get_checkpoint_shard_files

from moe_kernels.modules.integrations.transformers.schemes import Scheme

# Scales for serving with quantised activations or a quantised cache. Training keeps both in 16 bits.
_SERVING_ONLY = (
    "activation_scale",
    ".input_scale",
    ".input_global_scale",
    ".output_scale",
    ".k_scale",
    ".v_scale",
)


class Stored(NamedTuple):
    """A weight that has not been read yet."""

    format: str | None  # None if it is a single tensor
    read: Callable[[], Tensor]


class Checkpoint:
    """The safetensors files of a folder or a hub repository. `hub` holds the options for downloading."""

    def __init__(self, path: str | os.PathLike, hub: dict[str, Any]) -> None:
        self.path, self.hub = os.fspath(path), hub
        self._open: dict[str, Any] = {}

    def find(self, name: str) -> str | None:
        """The local path of one of its files, if it has that file."""
        return cached_file(self.path, name, _raise_exceptions_for_missing_entries=False, **self.hub)

    def read_json(self, name: str) -> Any:
        """The contents of one of its files, or None."""
        file = self.find(name)
        return None if file is None else json.loads(Path(file).read_bytes())

    def close(self) -> None:
        """Unmap the files, so that the pages read so far leave the process. Reading opens them again."""
        self._open.clear()

    def weights(self, schemes: list[Scheme]) -> dict[str, Stored]:
        """Everything in it, with a packed weight's tensors under the name that a dense one would have."""
        files = {key: file for file in self._files() for key in self._handle(file).keys()}  # noqa: SIM118
        rest, packed = set(files), {}
        for scheme in schemes:
            for stem in [key.removesuffix(scheme.needs[0]) for key in rest if key.endswith(scheme.needs[0])]:
                if all(stem + suffix in rest for suffix in scheme.needs):
                    rest -= {stem + suffix for suffix in scheme.needs + scheme.may_have}
                    packed[stem + scheme.weight] = Stored(
                        scheme.format, partial(self._unite, files, scheme, stem)
                    )
        if schemes:
            rest = {key for key in rest if not key.endswith(_SERVING_ONLY)}
        for key in sorted(rest):
            module, _, name = key.rpartition(".")
            if name != "bias" and (f"{module}.weight" in packed or module in packed):
                raise ValueError(f"{key} belongs to a quantisation scheme that is not supported")
        return packed | {key: Stored(None, partial(self._read, files, key)) for key in rest}

    def _files(self) -> list[str]:
        if single := self.find(SAFE_WEIGHTS_NAME):
            return [single]
        if index := self.find(SAFE_WEIGHTS_INDEX_NAME):
            return get_checkpoint_shard_files(self.path, index, **self.hub)[0]
        raise FileNotFoundError(f"{self.path} has neither {SAFE_WEIGHTS_NAME} nor {SAFE_WEIGHTS_INDEX_NAME}")

    def _handle(self, file: str) -> Any:
        if file not in self._open:
            self._open[file] = safe_open(file, "pt")
        return self._open[file]

    def _read(self, files: dict[str, str], key: str) -> Tensor:
        return self._handle(files[key]).get_tensor(key)

    def _unite(self, files: dict[str, str], scheme: Scheme, stem: str) -> Tensor:
        try:
            return scheme.read(lambda suffix: self._read(files, stem + suffix))
        except (ValueError, KeyError) as error:
            raise ValueError(f"cannot read {stem + scheme.weight} as {scheme.format}: {error}") from None

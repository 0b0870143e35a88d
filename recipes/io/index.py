"""The index of a `torch.distributed.checkpoint` folder is a pickle. This reads it and runs no code."""

import pickle
from dataclasses import is_dataclass
from pathlib import Path, PurePath
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemReader, Metadata, filesystem, metadata

# torch's records that describe tensors. Entries of bytes are left out, since torch unpickles those too.
_RECORDS = {
    name: kind
    for name, kind in vars(metadata).items()
    if isinstance(kind, type) and is_dataclass(kind) and kind is not metadata.BytesStorageMetadata
}
_ALLOWED: dict[tuple[str, str], Any] = {
    **{(metadata.__name__, name): kind for name, kind in _RECORDS.items()},
    **{("torch", name): kind for name, kind in vars(torch).items() if isinstance(kind, torch.dtype)},
    **{
        (home, name): PurePath
        for home in ("pathlib", "pathlib._local")
        for name in ("PosixPath", "WindowsPath")
    },
    (metadata.__name__, "_MEM_FORMAT_ENCODING"): metadata._MEM_FORMAT_ENCODING,
    (filesystem.__name__, "_StorageInfo"): filesystem._StorageInfo,
    ("torch.serialization", "_get_layout"): lambda name: torch.strided,
    ("torch", "Size"): torch.Size,
}


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"its index calls {module}.{name}, which no index needs")
        return _ALLOWED[module, name]


class SafeReader(FileSystemReader):
    """torch's reader, with an index that holds only descriptions of tensors in the checkpoint's own files."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with (path / ".metadata").open("rb") as file:
            self.index = _IndexUnpickler(file).load()
        if not isinstance(self.index, Metadata):
            raise ValueError("its .metadata is no index")
        self.places = list(self.index.storage_data.values())
        if any(PurePath(place.relative_path).name != place.relative_path for place in self.places):
            raise ValueError("its index names a file in another folder")
        for name, entry in self.index.state_dict_metadata.items():
            assert isinstance(entry, metadata.TensorStorageMetadata), f"{name} is no tensor"
            if sum(chunk.sizes.numel() for chunk in entry.chunks) != entry.size.numel():
                raise ValueError(f"its index lacks a part of {name}")

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        return self.index

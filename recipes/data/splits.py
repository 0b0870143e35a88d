"""Which files are trained on, which are held out, and which are no data at all."""

import logging
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from moe_kernels.recipes import format_1
from moe_kernels.recipes.config.recipe import DataConfig
from moe_kernels.recipes.data.documents import SUFFIXES, suffix
from moe_kernels.recipes.data.token_files import TOKEN_SUFFIXES
from moe_kernels.recipes.errors import InputError

log = logging.getLogger(__name__)

_KNOWN = (*SUFFIXES, *TOKEN_SUFFIXES)
_SPLITS = {  # the words by which datasets name their splits
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "heldout", "holdout"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_CARD = re.compile(  # what datasets keep beside their data
    r"((readme|licen[cs]e)([-_.][a-z-]+)?|copying|notice|citation|changelog|data(set)?[-_]?card)"
    r"(\.(md|te?xt|rst))?"
    r"|(dataset_infos?|dataset_dict|state|meta|metadata|croissant|tokenizer(_config)?)\.json"
    r"|cache-[0-9a-f]{16}.*\.arrow",
    re.IGNORECASE,
)


class Files(NamedTuple):
    """Without `held_out` files, the end of `training` is held out."""

    training: list[Path]
    held_out: list[Path]


def find_files(config: DataConfig) -> Files:
    """The files that a recipe names."""
    paths, named = [Path(path) for path in config.paths], evaluation_files(config.held_out_paths)
    found = {"train": [*chain(*map(_as_format_1, paths))]} if config.as_format_1 else _by_split(paths)
    taken = {file.resolve() for file in named}
    training = [file for file in found["train"] if file.resolve() not in taken]
    if paths and not training:
        raise InputError(
            f"data: all of {paths[0]} is held out. To train on a file all the same, name it alone"
        )
    held_out = named or found.get("validation") or found.get("test", [])
    if spared := [*found.get("validation", []), *found.get("test", [])]:
        log.info(f"not training on {len(spared)} file(s) named as a held-out split, such as {spared[0]}")
    return Files(training, held_out)


def evaluation_files(paths: Sequence[str]) -> list[Path]:
    """Each file that is named; and of a folder its validation split, else its test split, else all."""
    splits = (_by_split([Path(path)]) for path in paths)
    return [file for found in splits for file in found["validation"] or found["test"] or found["train"]]


def _by_split(paths: list[Path]) -> dict[str, list[Path]]:
    """A path's own name counts only beside a path to train on: `--data test.txt` means what it says."""
    listed = _without_cards(paths) if len(paths) > 1 else paths
    beside_train = {path.parent.parent for path in listed if _SPLITS.get(path.parent.name.lower()) == "train"}
    # The shell's */*.parquet gives files whose split only their folder tells.
    names = {path: [path.parent.name * (path.parent.parent in beside_train), path.name] for path in listed}
    names_count = any(_split_of(own) == "train" for own in names.values())
    splits: dict[Path, tuple[Path, str]] = {}
    for path in listed:
        for file in _files(path):
            split = _split_of([*(names[path] if names_count else []), *file.relative_to(path).parts])
            if file.resolve() not in splits or split != "train":  # a second copy could be held out
                splits[file.resolve()] = file, split
    return {
        name: [file for file, split in splits.values() if split == name] for name in set(_SPLITS.values())
    }


def _split_of(names: Sequence[str]) -> str:
    """A name's last word for a split is its split. A held-out folder holds out all that is in it."""
    for name in reversed(names):
        spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
        words = re.findall("[a-z]+", re.sub("(?<=h[eo]ld)[-_ ]", "", spaced))
        splits = [_SPLITS[stem] for word in words if (stem := word.removesuffix("set")) in _SPLITS]
        if splits and splits[-1] != "train":
            return splits[-1]
    return "train"


def _without_cards(files: list[Path]) -> list[Path]:
    if cards := {file for file in files if _CARD.fullmatch(file.name) and not file.is_dir()}:
        log.info(f"skipping {len(cards)} file(s) that describe the data, such as {min(cards)}")
    return [file for file in files if file not in cards]


def _files(path: Path) -> list[Path]:
    """A file, or the data files under a folder."""
    if path.is_file():
        return [path]
    visible = _without_cards(_in_order(_visible(path, ())))
    skipped = [file for file in visible if suffix(file) not in _KNOWN]
    if len(skipped) == len(visible):
        raise InputError(f"data: {path} holds no data file that ends in {', '.join(_KNOWN)}")
    if skipped:
        log.warning(f"skipping {len(skipped)} file(s) without a known suffix, such as {skipped[0]}")
    return [file for file in visible if suffix(file) in _KNOWN]


def _visible(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """The files under `folder`, but for hidden ones and what runs and exports have written."""
    if not folder.is_dir():
        raise InputError(f"data: {folder} is neither a file nor a folder")
    above = (*above, folder.resolve())
    for path in folder.iterdir():
        if path.name.startswith(".") or path.name in ("lost+found", "__MACOSX"):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in above and not _holds_a_model(path):  # a link may lead back up
            yield from _visible(path, above)


def _holds_a_model(folder: Path) -> bool:
    run, export = ("run.json", "metrics.jsonl"), ("config.json", "generation_config.json")
    return any(all((folder / name).exists() for name in names) for names in (run, export))


def _as_format_1(path: Path) -> list[Path]:
    if not (files := _in_order(format_1.files_under(path)) if path.is_dir() else _files(path)):
        raise InputError(f"data: {path} holds no file that format 1 read: write format = 2 in the recipe")
    return files


def _in_order(files: Iterator[Path]) -> list[Path]:
    """An order that no system or letter case changes."""
    return sorted(files, key=lambda file: (file.as_posix().lower(), file.as_posix()))

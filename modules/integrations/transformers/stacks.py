"""A stack of expert matrices, put together from a checkpoint by transformers' own rules for its family."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from moe_kernels.modules.integrations.transformers.checkpoint import Stored
from moe_kernels.modules.packing import expert_weights
from moe_kernels.quant.layout import Layout, read_layout, record_size, split_records
from moe_kernels.quant.packed import DTYPES, PackedWeight, from_parts, pack


@dataclass
class Stack:
    """One of the model's expert weights, and the stored weights that make it."""

    model: Any
    name: str
    shape: torch.Size
    transposed: bool
    format: str | None  # for what is stored dense; None leaves that dense
    converter: Any = None
    sources: dict[str | None, list[Stored]] = field(default_factory=dict)  # by the converter's pattern

    @property
    def by_expert(self) -> bool:
        """Whether the checkpoint has a matrix for each expert."""
        return self.converter is not None and isinstance(self.converter.operations[0], MergeModulelist)

    def check(self) -> None:
        """Raise unless the sources are all there, and in one format."""
        found = sum(map(len, self.sources.values()))
        wanted = self.shape[0] * len(self.converter.source_patterns) if self.by_expert else max(found, 1)
        if found != wanted:
            raise ValueError(f"{self.name} is made of {wanted} stored weights, and {found} were found")
        if self.converter and len(self.converter.target_patterns) > 1:
            raise ValueError(f"{self.name} is stored together with other weights, which is not supported")
        if len(formats := {s.format or "dense" for stored in self.sources.values() for s in stored}) > 1:
            raise ValueError(f"{self.name} is stored in a mix of {' and '.join(sorted(formats))}")

    def stored_format(self) -> str | None:
        """The format that the checkpoint has it in, or None if it is dense."""
        first = next(iter(self.sources.values()))[0]
        if first.format is not None or self.by_expert:
            return first.format
        tensor = first.read()
        return read_layout(tensor).format if _is_records(tensor) else None

    def element_size(self) -> float | None:
        """The bytes that each of its numbers will take, if it will be packed."""
        format, (_, rows, columns) = self.stored_format() or self.format, self.shape
        layout = format and (
            Layout(format, columns, rows) if self.transposed else Layout(format, rows, columns)
        )
        return record_size(layout) / (rows * columns) if layout else None

    def read(self, experts: range, device: torch.device | str | int) -> Tensor:
        """These experts' matrices on `device`. Dense ones reach it only a few at a time."""
        if not self.by_expert:
            return self._place(self._convert(0, self.shape[0])[experts.start : experts.stop], device)
        return torch.cat([self._place(self._convert(expert, 1), device) for expert in experts])

    def _convert(self, index: int, count: int) -> Tensor:
        tensors: dict = {pattern: [stored[index].read()] for pattern, stored in self.sources.items()}
        weight = next(iter(tensors.values()))[0]
        if _is_records(weight) and not self.by_expert:  # written by `save_pretrained` on a packed model
            weight = PackedWeight(weight, read_layout(weight), torch.float32, self.transposed)
        elif weight.dtype not in DTYPES:
            raise ValueError(f"{self.name} is stored as {weight.dtype}, in a layout that is not supported")
        elif (converter := self.converter) is not None:
            patterns = {
                "source_patterns": converter.source_patterns,
                "target_patterns": converter.target_patterns,
            }
            about = {"full_layer_name": self.name, "model": self.model, "config": self.model.config}
            for operation in converter.operations:
                try:
                    tensors = operation.convert(tensors, **patterns, **about)
                except (TypeError, RuntimeError, ValueError) as error:
                    raise ValueError(
                        f"{self.name} is not supported: {operation!r} fails with: {error}"
                    ) from error
            (weight,) = tensors.values()
        if weight.shape != (count, *self.shape[1:]):
            raise ValueError(f"{self.name} needs matrices {list(self.shape[1:])}, not {list(weight.shape)}")
        return weight

    def _place(self, weight: Tensor, device: Any) -> Tensor:
        if isinstance(weight, PackedWeight):
            return (weight if weight.transposed == self.transposed else self._turn(weight)).to(
                device, copy=True
            )
        if self.format is None:
            return weight.to(device, copy=True)
        try:
            return (
                pack(weight.mT, self.format, device).mT
                if self.transposed
                else pack(weight, self.format, device)
            )
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None

    def _turn(self, weight: PackedWeight) -> Tensor:
        """The same numbers, for a weight that was packed as `[in, out]`. Only square blocks allow that."""
        layout = weight.packing
        if (layout.format, layout.variant) != ("fp8", 0):
            raise ValueError(
                f"{self.name} is packed along its outputs, which is not supported for {layout.format}"
            )
        parts = tuple(part.mT for part in split_records(weight.records, layout))
        turned = from_parts(parts, "fp8", layout.columns, layout.rows, weight.dtype)
        return turned.mT if self.transposed else turned


def _is_records(tensor: Tensor) -> bool:
    return tensor.dtype == torch.uint8 and tensor.dim() == 2


def take_stacks(
    model: nn.Module, weights: dict[str, Stored], format: str | None, key_mapping: dict | None
) -> dict[str, Stack]:
    """Remove from `weights` those that make the model's experts, and return these by name."""
    stacks = {
        path: Stack(model, path, getattr(experts, name).shape, bool(experts.is_transposed), format)
        for path, experts, name in expert_weights(model)
    }
    rules, expected = get_model_conversion_mapping(model, key_mapping), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    for key in sorted(weights, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        if name not in expected and key in expected:
            name, pattern = key, None
        if name in stacks:
            stacks[name].converter = by_pattern.get(pattern)
            stacks[name].sources.setdefault(pattern, []).append(weights.pop(key))
    for stack in stacks.values():
        stack.check()
    return stacks

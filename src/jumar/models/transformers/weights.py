"""A checkpoint as the model's modules name and shape it, by transformers' own rules."""

import copy
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.pytorch_utils import Conv1D

from jumar.errors import ModelError
from jumar.layers import Weights
from jumar.loading.weights import Checkpoint

_EXPERT_PARTS = {
    ("gate_up_proj", "MergeModulelist(0)", "Concatenate(1)"): ("gate_proj", "up_proj"),
    ("down_proj", "MergeModulelist(0)"): ("down_proj",),
}
"""The conversions that only stack experts' matrices, and our names for what they stack."""


def is_under(paths: tuple[str, ...], name: str, base: str) -> bool:
    """Whether the tensor is at or below one of the paths. Its name may lack the model's `base` prefix."""
    return any(
        f"{spelling}.".startswith(f"{path}.") for spelling in (name, f"{base}.{name}") for path in paths
    )


@dataclass(frozen=True)
class WeightLayout:
    """What loading must know of the model as transformers built it, before any module was replaced."""

    config: Any
    rules: list[Any]
    base: str
    tensors: dict[str, Any]
    ties: list[list[str]]
    transposed: frozenset[str]
    computed: frozenset[str]
    """Buffers that the model makes itself. Old checkpoints hold some, rounded."""
    towers: tuple[str, ...]
    """The paths of a wrapper's parts that are not loaded."""

    @classmethod
    def of(cls, model: Any, towers: tuple[str, ...]) -> "WeightLayout":
        tensors, names = model.state_dict(keep_vars=True), defaultdict(list)
        for name, tensor in tensors.items():
            names[id(tensor)].append(name)
        return cls(
            model.config,
            get_model_conversion_mapping(model),
            model.base_model_prefix,
            tensors,
            [group for group in names.values() if len(group) > 1],
            frozenset(f"{path}.weight" for path, module in model.named_modules() if type(module) is Conv1D),
            frozenset(name for name, _ in model.named_buffers() if name not in tensors),
            towers,
        )

    def get_parameter(self, name: str) -> Tensor:
        """With `config`, what a conversion asks of its model."""
        return self.tensors[name]


class StoredWeights(Weights):
    """Most tensors are only renamed, and still stream. One that transformers rearranges is held while it loads."""

    def __init__(self, checkpoint: Checkpoint, layout: WeightLayout, experts: Collection[str]) -> None:
        """`experts` are the paths of our own expert layers, which read each expert's matrices where they lie."""
        self._checkpoint = checkpoint
        self._layout = layout
        self._stored: dict[str, str] = {}
        self._conversions: dict[str, tuple[str, Any, list[tuple[str, str]]]] = {}
        """By the tensor made: the rule's first target, the rule, and its inputs with the patterns they matched."""
        self._converted: dict[str, Any] = {}
        self.copies: list[tuple[str, str]] = []
        """Pairs of stored tensors that the model ties. Only the first of each is read."""
        rules = copy.deepcopy(layout.rules)  # some keep state
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        for stored in sorted(checkpoint.unread(), key=dot_natural_key):
            name, pattern = rename_source_key(stored, renamings, converters, layout.base, layout.tensors)
            if name not in layout.tensors and stored in layout.tensors:
                name, pattern = stored, None
            if layout.computed & {name, f"{layout.base}.{name}"} or is_under(
                layout.towers, name, layout.base
            ):
                checkpoint.discard(stored)
            elif pattern is None:
                self._stored[name] = stored
            else:
                self._add_converted(name, by_pattern[pattern], stored, pattern, experts)
        for group in layout.ties:
            self._tie(group)

    def _add_converted(
        self, name: str, rule: Any, stored: str, pattern: str, experts: Collection[str]
    ) -> None:
        path, _, last = name.rpartition(".")
        steps = (f"{type(step).__name__}({getattr(step, 'dim', '')})" for step in rule.operations)
        parts, index = _EXPERT_PARTS.get((last, *steps), ()), re.findall(r"\.(\d+)\.", stored)
        if path in experts and index and len(parts) == len(rule.source_patterns):
            self._stored[f"{path}.{index[-1]}.{parts[rule.source_patterns.index(pattern)]}.weight"] = stored
            return
        conversion = self._conversions.setdefault(name, (name, rule, []))
        conversion[2].append((stored, pattern))
        for target in rule.target_patterns[1:]:
            self._conversions[name.replace(rule.target_patterns[0], target)] = conversion

    def _tie(self, names: list[str]) -> None:
        if not (present := [name for name in names if name in self._stored]):
            return
        for name in present[1:]:
            self.copies.append((self._stored[present[0]], self._stored[name]))
            self.discard(name)
        self._stored |= dict.fromkeys(names, self._stored[present[0]])

    def _convert(self, name: str) -> Tensor:
        if name not in self._converted:
            first, rule, inputs = self._conversions[name]
            rule = copy.deepcopy(rule)
            for stored, pattern in inputs:
                rule.add_tensor(first, stored, pattern, partial(self._checkpoint.read, stored))
            self._converted = rule.convert(first, model=self._layout, config=self._layout.config)
        value = self._converted[name]
        return value[0] if isinstance(value, list) else value

    def has(self, name: str) -> bool:
        return name in self._stored or name in self._conversions

    def is_float(self, name: str) -> bool:
        return name in self._conversions or self._checkpoint.is_float(self._stored.get(name, name))

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        if name not in self._conversions:
            return self._checkpoint.read(self._stored.get(name, name), shape)
        tensor = self._convert(name)
        if shape is not None and tensor.shape != shape:
            raise ModelError(
                f"Tensor {name!r} has shape {tuple(tensor.shape)}, but the config implies {shape}. Check that "
                "config.json and the weights belong together."
            )
        return tensor

    def row_chunks(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: range,
        columns: range,
        stored_as: torch.dtype | None = None,
    ) -> Iterator[Tensor]:
        if name in self._layout.transposed:
            whole = self.read(name, shape[::-1]).T
        elif name in self._conversions:
            whole = self.read(name, shape).flatten(0, -2)
        else:
            return self._checkpoint.row_chunks(self._stored.get(name, name), shape, rows, columns, stored_as)
        return iter([whole[rows.start : rows.stop, columns.start : columns.stop].contiguous()])

    def discard(self, name: str) -> None:
        self._checkpoint.discard(self._stored.get(name, name))

    def discard_under(self, prefix: str) -> None:
        for name in self._stored:
            if name.startswith(prefix):
                self.discard(name)

"""The chips that `jumar check` can plan for on any machine."""

import torch

from jumar.backends.ascend.chips import A2, A3, P310, Chip, ChipProperties
from jumar.ops.operators import Operators
from jumar.ops.planned import PlannedDevice
from jumar.ops.types import CacheSpec


class _Sizes(Operators):
    def __init__(self, chip: Chip, dtype: torch.dtype) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self._chip = chip

    def cache_bytes_per_token(self, spec: CacheSpec, dtype: torch.dtype) -> int:
        return self._chip.cache_bytes_per_token(spec, dtype)


class _PlannedChip(ChipProperties, PlannedDevice):
    def operators(self, dtype: torch.dtype) -> Operators:
        self.require_dtype(dtype, "dtype")
        return _Sizes(self.chip, dtype)


class PlannedA2(_PlannedChip):
    name, chip, memory_bytes = "Ascend A2", A2, 64 << 30


class PlannedA3(_PlannedChip):
    name, chip, memory_bytes = "Ascend A3", A3, 64 << 30


class Planned310P(_PlannedChip):
    name, chip, memory_bytes = "Ascend 310P", P310, 21 << 30

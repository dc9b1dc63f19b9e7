"""Which layers of a model are in int8, and how."""

import re
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal


class Scheme(Enum):
    FLOAT = "float"
    STATIC = "static W8A8"
    """Inputs are quantized with one calibrated scale and offset."""
    DYNAMIC = "dynamic W8A8"
    """Inputs are quantized row by row."""
    WEIGHTS = "W8A16"
    """Inputs stay floats."""
    CONVERTED = "converted to int8"
    """Stored as floats, and quantized by output channel while loading. Inputs keep 10 to 16 bits."""


@dataclass(frozen=True)
class Quantization:
    format: Literal["ascend", "compressed-tensors", "int8"] | None = None
    layers: dict[str, Scheme] = field(default_factory=dict)
    patterns: tuple[tuple[str, Scheme], ...] = ()
    """For layers that are not listed: the first regular expression that matches the name's start."""

    def scheme(self, layer: str) -> Scheme:
        matches = (scheme for pattern, scheme in self.patterns if re.match(pattern, layer))
        return self.layers.get(layer) or next(matches, Scheme.FLOAT)

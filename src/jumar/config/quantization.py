"""How a model's layers are quantized, as plain data. `jumar.quantization` makes it and acts on it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum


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
    format: str | None = None
    """The name of a `WeightFormat`, or None for floats."""
    layers: dict[str, Scheme] = field(default_factory=dict)
    patterns: tuple[tuple[str, Scheme], ...] = ()
    """For layers that are not listed: the first regular expression that matches the name's start."""
    namings: tuple[Callable[[str], str], ...] = (str,)
    """Each turns a layer's name into one under which the quantizer may have described it."""

"""Graph modes, and what a device can capture."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal


class GraphMode(Enum):
    """Which graphs are captured, in the order in which start-up steps down."""

    FULL = "FULL"
    FULL_AND_PIECEWISE = "FULL_AND_PIECEWISE"
    FULL_DECODE_ONLY = "FULL_DECODE_ONLY"
    PIECEWISE = "PIECEWISE"
    NONE = "NONE"


class GraphKind(Enum):
    """Which batches one graph serves."""

    WHOLE = "whole"
    """For any batch, with attention inside."""
    DECODE = "decode"
    """For batches of one row a sequence, with attention inside."""
    PIECEWISE = "piecewise"
    """For any batch, with attention between the runs."""


@dataclass(frozen=True)
class GraphSupport:
    """What a back end declares about its graphs."""

    attention: Literal["any", "decode", "none"] = "none"
    """The batches whose attention can be captured."""
    default_mode: GraphMode = GraphMode.FULL
    """Where stepping down starts when the user names no mode."""
    refresh_host_arguments: bool = False
    """Captured attention takes lengths from the host, so `Run.refresh` must precede each replay."""
    max_runs: int | None = None
    """How many captured runs the device's streams and memory can hold at once."""
    max_default_sizes: int | None = None
    """How many sizes are worth capturing when the user lists none."""
    skips_padding: bool = False
    """Operators honour `live_rows`, so the largest graph serves every batch at no extra cost."""
    warmups: int = 1
    """Eager passes before each capture. What a model first makes under capture would hold no values yet."""
    verify_every_size: bool = True
    verify_cache_at_every_size: bool = True
    """Where reading the cache is slow, only each kind's smallest roomy graph and its largest have it read."""
    tolerance: float = 0.0
    """How far a replay may lie from eager execution at the same shape, relative to the largest value."""

"""A step's inputs as plain host values, which the runner and the proposers hand to a `ModelRunner`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

DeviceArray = Any
"""Values on the device. The runner never looks inside one, and only hands it back to the parts it was given."""


class Segment(NamedTuple):
    """One sequence's rows in a step."""

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]
    """From one step to the next, the same object may only have grown."""


class Sample(NamedTuple):
    """One row that samples a token, and how. The defaults are greedy."""

    row: int
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    key: int = 0


class Carried(NamedTuple):
    """Row rows[i] takes its token from sampled[samples[i]], which the device may not have computed yet."""

    sampled: DeviceArray
    rows: list[int]
    samples: list[int]

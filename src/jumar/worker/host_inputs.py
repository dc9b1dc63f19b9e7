"""Sequences and a step's inputs as plain host values, which the runner and the proposers hand to a `ModelRunner`."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from jumar.steps import HybridSlots, SamplingSpec
from jumar.worker.masks import Masker

DeviceArray = Any
"""Values on the device. The runner never looks inside one, and only hands it back to the parts it was given."""


@dataclass(slots=True)
class SequenceState:
    """A sequence, as a worker knows it."""

    seq_id: int
    tokens: list[int]
    """Those that have reached the host."""
    prompt_len: int
    sampling: SamplingSpec
    penalized_until: float
    """The first position whose logits take no bias, penalty or ban."""
    counts_tokens: bool
    """Whether it has a repetition, presence or frequency penalty."""
    bans_stops: bool
    """Whether `min_tokens` rules out the stop tokens. A mask does that itself, as it knows what else is left."""
    masker: Masker | None = None
    settings: bytes = b""
    """If its logits are edited: how it samples, packed so that a step's rows join into one array."""
    blocks: array[int] = field(default_factory=partial(array, "i"))


class Edits(NamedTuple):
    """The samples whose logits are first changed by biases, penalties or a mask, outside the graph."""

    sequences: list[SequenceState]
    samples: list[int]
    """Among the step's."""
    rows: list[int]
    """Among its inputs."""
    positions: list[int]
    """Of the tokens that they sample."""


class Segment(NamedTuple):
    """One sequence's rows in a step."""

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]
    """From one step to the next, the same object may only have grown."""
    hybrid: HybridSlots | None = None
    adapter_slot: int = -1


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

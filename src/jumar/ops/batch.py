"""Where a step's tokens sit in their sequences and in the cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from jumar.ops.types import CacheSpec, ReadRows

if TYPE_CHECKING:
    from torch import Tensor

host_value_observer: ContextVar[Callable[[str], None] | None] = ContextVar(
    "host_value_observer", default=None
)
"""Told of each read of a `HostLengths` field. That is how the audit finds numbers a graph would freeze."""


class HostLengths:
    """The current step's lengths as Python numbers, one a sequence. The object stays; its contents change."""

    def __init__(self, query_lengths: Sequence[int] = (), lengths: Sequence[int] = ()) -> None:
        self.current = list(query_lengths), list(lengths)
        """Only for the step to assign. Readers use the properties, so that the audit sees them."""

    @property
    def query_lengths(self) -> list[int]:
        return self._read(0, "query_lengths")

    @property
    def lengths(self) -> list[int]:
        return self._read(1, "lengths")

    def _read(self, index: int, name: str) -> list[int]:
        if observer := host_value_observer.get():
            observer(f"batch.host.{name}")
        return self.current[index]


class StateSlots(NamedTuple):
    """Where recurrent layers find and leave their state. No slot is both read and written in a step."""

    reads: Tensor  # [sequences]: the state before the sequence's first row; -1 is all zeros
    writes: Tensor  # [rows]: where the state after the row goes; -1 is nowhere


class Deepstack(NamedTuple):
    """What a vision tower adds to the outputs of a model's first layers."""

    rows: Tensor  # [rows]: not 0 where the row is an image's
    features: tuple[Tensor, ...]  # for each layer, [rows, hidden_size]; the other rows hold anything


@dataclass(frozen=True)
class Batch:
    """Int32 views of buffers that never move, so a graph reads each step's values where it read the last's.

    Rows past the last sequence are padding, and so are sequences of length 0.
    """

    positions: Tensor  # [rows], or [axes, rows]
    slots: Tensor  # [rows]: where each row's key and value go; -1 for padding
    query_starts: Tensor  # [sequences + 1]: sequence s has rows query_starts[s] to query_starts[s + 1]
    lengths: Tensor  # [sequences]: positions in the cache, this step's included
    block_tables: Tensor  # [sequences, blocks]
    host: HostLengths
    one_row_each: bool
    """A promise that no sequence has more than one row. That row may still be a whole prompt."""
    tokens: Tensor | None = None  # [rows]: the ids, for layers that look them up again
    states: StateSlots | None = None
    """For a model with recurrent layers."""
    windowed: Batch | None = None
    """The same rows in the sliding-window layers' own blocks, if they have some."""
    deepstack: Deepstack | None = None
    read_rows: ReadRows | None = None

    def for_cache(self, spec: CacheSpec) -> Batch:
        """The batch whose slots and block tables address such a cache."""
        return self.windowed if spec.frees_blocks and self.windowed else self

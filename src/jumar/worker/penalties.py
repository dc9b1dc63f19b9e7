"""Keeps each sequence's token counts and biases in a table on the device, and adds its new tokens step by step.

The table holds only tokens that the host knows to be final, so nothing is ever taken out of it. What comes after
those, a token carried over on the device or the drafts before a row, `penalize` reads among the step's inputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from jumar.ops.operators import Operators
from jumar.ops.penalties import GENERATED, IN_PROMPT, STOP
from jumar.ops.transfers import Transfers
from jumar.ops.types import PenaltyInputs
from jumar.steps import HUGE, LogitBias, StepPlan
from jumar.worker.runner import EditedSample, SequenceState

ROWS_PER_SEQUENCE = 2
"""Its marks and its biases."""


@dataclass(slots=True)
class _Entry:
    """One sequence's part of the table. Row 0 stands for a row that it has no use for."""

    mark_row: int
    bias_row: int
    bias: LogitBias | None
    amounts: tuple[float, float, float]
    bans_until: int
    """The first position that may hold a stop token."""
    counted: int | None
    """How many of its tokens are in the table, if it has a penalty."""


@lru_cache(maxsize=1)  # a request's choices come one after another
def _as_array(tokens: frozenset[int]) -> NDArray[np.int32]:
    return np.fromiter(tokens, np.int32, len(tokens))


class Penalties:
    """A runner makes this for the first sequence that needs it. None of it waits for the device."""

    def __init__(
        self, ops: Operators, transfers: Transfers, inputs: Tensor, max_num_seqs: int, vocab_size: int
    ) -> None:
        """`inputs` is the buffer of a step's input tokens."""
        self._inputs = inputs
        self._ops = ops
        self._transfers = transfers
        self._vocab_size = vocab_size
        self._table = ops.new_table(1 + ROWS_PER_SEQUENCE * max_num_seqs, vocab_size)
        ops.clear_row(self._table, 0)
        self._entries: dict[int, _Entry] = {}

    def follow(self, plan: StepPlan) -> None:
        """A sequence that is admitted again starts afresh, from its tokens."""
        for seq_id in [*plan.released, *(new.seq_id for new in plan.admitted)]:
            self._entries.pop(seq_id, None)

    def apply(self, logits: Tensor, edits: Sequence[EditedSample]) -> Tensor:
        """Penalize one row of `logits` for each edit, perhaps in place."""
        entries = self._entries
        layout: list[int] = []
        amounts: list[float] = []
        new_rows: list[int] = []
        new_tokens: list[int] = []
        for _, seq_id, sequence, position, row in edits:
            entry = entries.get(seq_id) or self._open(seq_id, sequence)
            recent = 0
            if entry.counted is not None:
                for token in sequence.tokens[entry.counted :]:
                    new_rows.append(entry.mark_row)
                    new_tokens.append(token)
                entry.counted = counted = len(sequence.tokens)
                recent = position - counted if position > counted else 0
            layout += entry.mark_row, entry.bias_row, position < entry.bans_until, row + 1 - recent, recent
            amounts += entry.amounts

        columns = np.array(layout, np.int32).reshape(-1, 5).T.copy()
        factors = np.array(amounts, self._ops.widest_float).reshape(-1, 3).T.copy()
        news = np.array(new_rows, np.int32), np.array(new_tokens, np.int32)
        placed = self._transfers.upload_all(
            *columns, *factors, *news, np.full(len(new_rows), GENERATED, np.float32)
        )
        if new_rows:
            self._ops.add_at(self._table, *placed[8:])
        inputs = PenaltyInputs._make(
            [*placed[:3], *placed[5:8], self._inputs, *placed[3:5], int(columns[4].max())]
        )
        return self._ops.penalize(logits, self._table, inputs)

    def _open(self, seq_id: int, sequence: SequenceState) -> _Entry:
        spec, prompt_len = sequence.sampling, sequence.prompt_len
        amounts = min(spec.repetition_penalty, HUGE), spec.presence_penalty, spec.frequency_penalty
        counted = len(sequence.tokens) if spec.has_penalties else None
        bans_until = prompt_len + spec.min_tokens if spec.bans_stops else 0
        self._entries[seq_id] = entry = _Entry(0, 0, None, amounts, bans_until, counted)

        marks: list[tuple[Any, int]] = []
        if spec.repetition_penalty != 1:
            marks.append((np.unique(np.array(sequence.tokens[:prompt_len], np.int32)), IN_PROMPT))
        if spec.has_penalties:
            marks.append((np.array(sequence.tokens[prompt_len:], np.int32), GENERATED))
        if spec.bans_stops:
            marks.append((_as_array(spec.stop_token_ids), STOP))
        if marks:
            tokens, kinds = zip(*marks, strict=True)
            entry.mark_row = self._new_row(np.concatenate(tokens), np.repeat(kinds, list(map(len, tokens))))
        if bias := spec.logit_bias:
            shared = (other.bias_row for other in self._entries.values() if other.bias is bias)  # by choices
            entry.bias_row, entry.bias = next(shared, 0) or self._new_row(*bias), bias
        return entry

    def _new_row(self, tokens: ArrayLike, amounts: ArrayLike) -> int:
        """Fill the lowest free row, so that on a CPU the rest of the table takes no memory."""
        used = {row for entry in self._entries.values() for row in (entry.mark_row, entry.bias_row)}
        row = next(row for row in count(1) if row not in used)
        columns, values = np.asarray(tokens, np.int32), np.asarray(amounts, np.float32)
        known = (columns >= 0) & (columns < self._vocab_size)  # a config's end-of-sequence id may not be
        self._ops.clear_row(self._table, row)
        if size := int(known.sum()):
            places = np.full(size, row, np.int32), columns[known]
            self._ops.add_at(self._table, *self._transfers.upload_all(*places, values[known]))
        return row

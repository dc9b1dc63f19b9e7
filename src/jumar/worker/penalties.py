"""Keeps each sequence's token counts and biases in a table on the device, and adds its new tokens step by step.

The table holds only tokens that the host knows to be final, so nothing is ever taken out of it. What comes after
those, a token carried over on the device or the drafts before a row, `penalize` reads among the step's inputs.
"""

from __future__ import annotations

from functools import lru_cache
from itertools import chain, count
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from jumar.ops.types import GENERATED, IN_PROMPT, STOP, PenaltyInputs
from jumar.steps import HUGE, LogitBias, StepPlan
from jumar.worker.host_inputs import Edits, SequenceState

if TYPE_CHECKING:
    from torch import Tensor

    from jumar.ops.operators import Operators
    from jumar.ops.transfers import Transfers

ROWS_PER_SEQUENCE = 2
"""Its marks and its biases."""

_RECORD = np.dtype([("rows", np.int32, 2), ("bans_until", np.int64), ("amounts", np.float64, 3)])
_UNCOUNTED = 2**31 - 1


class _Entry(NamedTuple):
    """One sequence's part of the table. Row 0 stands for a row that it has no use for."""

    mark_row: int
    bias_row: int
    bias: LogitBias | None
    record: bytes
    """A `_RECORD`, so that a step's rows join into one array."""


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
        self._counted = np.full(len(self._table), _UNCOUNTED, np.int32)
        """How many of its sequence's tokens each row of marks holds."""

    def follow(self, plan: StepPlan) -> None:
        """A sequence that is admitted again starts afresh, from its tokens."""
        for seq_id in [*plan.released, *(new.seq_id for new in plan.admitted)]:
            self._entries.pop(seq_id, None)

    def apply(self, logits: Tensor, edits: Edits) -> Tensor:
        """Penalize one row of `logits` for each edit, perhaps in place."""
        entries, sequences = self._entries, edits.sequences
        packed = bytearray().join([(entries.get(own.seq_id) or self._open(own)).record for own in sequences])
        records = np.frombuffer(packed, _RECORD)
        mark_rows, bias_rows = records["rows"].T
        lengths = [len(own.tokens) for own in sequences]
        known, positions, rows = np.array([lengths, edits.positions, edits.rows], np.int32)

        counted = self._counted[mark_rows]
        self._counted[mark_rows] = final = np.maximum(counted, known)
        counted[1:][mark_rows[1:] == mark_rows[:-1]] = _UNCOUNTED  # a draft's rows have the same sequence
        new_rows = mark_rows.repeat(np.maximum(known - counted, 0))
        new = [own.tokens[first:] for own, first in zip(sequences, counted.tolist(), strict=True)]
        recent = np.maximum(positions - final, 0)

        *columns, starts, counts, new_places, new_tokens, amounts = self._transfers.upload_all(
            *(mark_rows, bias_rows, (positions < records["bans_until"]).astype(np.int32)),
            *records["amounts"].T.astype(self._ops.widest_float),
            *(rows + 1 - recent, recent),
            new_rows,
            np.fromiter(chain.from_iterable(new), np.int32, len(new_rows)),
            np.full(len(new_rows), GENERATED, np.float32),
        )
        if len(new_rows):
            self._ops.add_at(self._table, new_places, new_tokens, amounts)
        inputs = PenaltyInputs._make([*columns, self._inputs, starts, counts, int(recent.max())])
        return self._ops.penalize(logits, self._table, inputs)

    def _open(self, sequence: SequenceState) -> _Entry:
        spec, prompt_len = sequence.sampling, sequence.prompt_len
        mark_row = bias_row = 0
        marks: list[tuple[Any, int]] = []
        if spec.repetition_penalty != 1:
            marks.append((np.unique(np.array(sequence.tokens[:prompt_len], np.int32)), IN_PROMPT))
        if sequence.counts_tokens:
            marks.append((np.array(sequence.tokens[prompt_len:], np.int32), GENERATED))
        if sequence.bans_stops:
            marks.append((_as_array(spec.stop_token_ids), STOP))
        if marks:
            tokens, kinds = zip(*marks, strict=True)
            mark_row = self._new_row(np.concatenate(tokens), np.repeat(kinds, list(map(len, tokens))))
            self._counted[mark_row] = len(sequence.tokens) if sequence.counts_tokens else _UNCOUNTED
        if bias := spec.logit_bias:
            shared = (other.bias_row for other in self._entries.values() if other.bias is bias)  # by choices
            bias_row = next(shared, 0) or self._new_row(*bias, taken=mark_row)
        amounts = min(spec.repetition_penalty, HUGE), spec.presence_penalty, spec.frequency_penalty
        record = np.array(((mark_row, bias_row), prompt_len + spec.min_tokens, amounts), _RECORD).tobytes()
        self._entries[sequence.seq_id] = entry = _Entry(mark_row, bias_row, bias, record)
        return entry

    def _new_row(self, tokens: ArrayLike, amounts: ArrayLike, taken: int = 0) -> int:
        """Fill the lowest free row, so that on a CPU the rest of the table takes no memory."""
        used = {row for entry in self._entries.values() for row in (entry.mark_row, entry.bias_row)}
        row = next(row for row in count(1) if row not in used and row != taken)
        columns, values = np.asarray(tokens, np.int32), np.asarray(amounts, np.float32)
        known = (columns >= 0) & (columns < self._vocab_size)  # a config's end-of-sequence id may not be
        self._ops.clear_row(self._table, row)
        if size := int(known.sum()):
            places = np.full(size, row, np.int32), columns[known]
            self._ops.add_at(self._table, *self._transfers.upload_all(*places, values[known]))
        return row

"""The step's inputs that only hybrid models have: the window layers' block tables, and the state slots."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jumar.steps import Capacity, HybridSlots
from jumar.worker.host_inputs import Segment

Upload = Callable[[str, Any], None]
"""Copies a part of one of the `arrays` to the device."""


class HybridBuffers:
    """Part of `HostBuffers`. Each chunk brings all that goes here, so a worker remembers none of it."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        rows, sequences = capacity.max_num_batched_tokens, capacity.max_num_seqs
        columns = -(-capacity.max_model_len // capacity.block_size) if capacity.window else 0
        self._words = np.full(2 * rows + sequences, -1, np.int32)
        self._tables = np.zeros((sequences, columns), np.int32)
        self._slots, self._writes, self._reads = np.split(self._words, [rows, 2 * rows])
        self.arrays = {"hybrid_words": self._words, "window_tables": self._tables}
        self._windows: list[tuple[int, array[int]] | None] = [
            None
        ] * sequences  # what each row of tables holds

    def fill(self, segments: Sequence[Segment], upload: Upload | None) -> None:
        self._words[:] = -1
        size, row = self._capacity.block_size, 0
        for index, (tokens, start, blocks, hybrid, _) in enumerate(segments):
            # A step that only measures memory has no slots of its own.
            first, window, self._reads[index], writes = hybrid or HybridSlots(0, array("i", blocks), -1, {})
            for position, slot in writes.items():
                self._writes[row + position - 1 - start] = slot
            if self._capacity.window:
                span = range(start, start + len(tokens))
                self._slots[row : row + len(span)] = [
                    window[p // size - first] * size + p % size for p in span
                ]
                self._write_table(index, first, window, upload)
            row += len(tokens)
        if upload:
            upload("hybrid_words", ...)

    def _write_table(self, index: int, first: int, window: "array[int]", upload: Upload | None) -> None:
        """Entries before `first` go on naming blocks that are another's by now. Attention never reads them."""
        if self._windows[index] != (first, window):
            self._windows[index] = None  # in case of an interrupt
            entries = index, slice(first, first + len(window))
            self._tables[entries] = window
            if upload:
                upload("window_tables", entries)
            self._windows[index] = first, window

"""The step's inputs that only hybrid models have: the window layers' block tables, and the state slots."""

from array import array
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from jumar.ops.batch import Batch, StateSlots
from jumar.ops.transfers import Transfers
from jumar.steps import Capacity, HybridSlots
from jumar.worker.host_inputs import Segment


class HybridBuffers:
    """Part of `InputBuffers`. Each chunk brings all that goes here, so a worker remembers none of it."""

    def __init__(self, device: torch.device, transfers: Transfers, capacity: Capacity) -> None:
        self._transfers = transfers
        self._capacity = capacity
        rows, sequences = capacity.max_num_batched_tokens, capacity.max_num_seqs
        columns = -(-capacity.max_model_len // capacity.block_size) if capacity.window else 0
        self._words = np.full(2 * rows + sequences, -1, np.int32)
        self._tables = np.zeros((sequences, columns), np.int32)
        self._slots, self._writes, self._reads = np.split(self._words, [rows, 2 * rows])
        self._placed = [torch.from_numpy(part).to(device) for part in (self._words, self._tables)]
        self._shares_memory = self._placed[0].data_ptr() == self._words.ctypes.data  # as on a CPU
        self._windows: list[tuple[int, array[int]] | None] = [
            None
        ] * sequences  # what each row of tables holds

    def fill(self, segments: Sequence[Segment]) -> None:
        self._words[:] = -1
        size, row = self._capacity.block_size, 0
        for index, (tokens, start, blocks, hybrid) in enumerate(segments):
            # A step that only measures memory has no slots of its own.
            first, window, self._reads[index], writes = hybrid or HybridSlots(0, array("i", blocks), -1, {})
            for position, slot in writes.items():
                self._writes[row + position - 1 - start] = slot
            if self._capacity.window:
                span = range(start, start + len(tokens))
                self._slots[row : row + len(span)] = [
                    window[p // size - first] * size + p % size for p in span
                ]
                self._write_table(index, first, window)
            row += len(tokens)
        if not self._shares_memory:
            self._transfers.upload_into(self._placed[0], self._words)

    def _write_table(self, index: int, first: int, window: "array[int]") -> None:
        """Entries before `first` go on naming blocks that are another's by now. Attention never reads them."""
        if self._windows[index] != (first, window):
            self._windows[index] = None  # in case of an interrupt
            entries = index, slice(first, first + len(window))
            self._tables[entries] = window
            if not self._shares_memory:
                self._transfers.upload_into(self._placed[1][entries], self._tables[entries])
            self._windows[index] = first, window

    def add_to(self, batch: Batch) -> Batch:
        rows, sequences, most = len(batch.slots), len(batch.lengths), self._capacity.max_num_batched_tokens
        slots, writes, reads = self._placed[0].split([most, most, self._capacity.max_num_seqs])
        if self._capacity.num_states:
            batch = replace(batch, states=StateSlots(reads[:sequences], writes[:rows]))
        if self._capacity.window:
            windowed = replace(batch, slots=slots[:rows], block_tables=self._placed[1][:sequences])
            batch = replace(batch, windowed=windowed)
        return batch

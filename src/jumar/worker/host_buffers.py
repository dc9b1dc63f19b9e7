"""A step's inputs as arrays on the host, which is where a CPU's graphs read them. No torch."""

from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from jumar.ops.batch import HostLengths
from jumar.steps import Capacity
from jumar.worker.host_inputs import Sample, Segment
from jumar.worker.hybrid_buffers import HybridBuffers, Upload

FLOAT_FIELDS = "temperature", "top_p", "min_p"
_ROW_FIELDS = "tokens", "positions", "slots", "lengths"
_SAMPLE_FIELDS = "sample_rows", "temperature", "top_k", "top_p", "min_p", "keys"


class HostBuffers:
    """All small inputs lie in one array of 32-bit words, so that one copy takes them to the device.

    The host writes through memoryviews, and only what has changed. A step leaves the processor's caches cold,
    and then each call into numpy costs as much as a dozen such writes.
    """

    def __init__(self, capacity: Capacity, position_axes: int) -> None:
        self._capacity = capacity
        self._axes = position_axes
        rows, sequences, samples = (
            capacity.max_num_batched_tokens,
            capacity.max_num_seqs,
            capacity.max_samples,
        )
        self._sizes = sizes = {
            "keys": 2 * samples,  # first, as its words pair up into aligned 64-bit numbers
            "live": 3,  # rows, samples, and rows that are read
            "positions": position_axes * rows,
            "query_starts": sequences + 1,
            "lengths": sequences,
            **dict.fromkeys(("tokens", "replaced", "slots", "read_rows"), rows),
            "adapter_slots": rows if capacity.max_loras else 0,
            **dict.fromkeys(("sample_rows", "temperature", "top_k", "top_p", "min_p"), samples),
        }
        self._words = np.zeros(sum(sizes.values()), np.int32)
        self._tables = np.zeros((sequences, -(-capacity.max_model_len // capacity.block_size)), np.int32)
        host: dict[str, Any] = dict(
            zip(sizes, np.split(self._words, np.cumsum(list(sizes.values()))[:-1]), strict=True)
        )
        for name in FLOAT_FIELDS:
            host[name] = host[name].view(np.float32)
        host["keys"] = host["keys"].view(np.uint64)
        host["slots"][:] = host["adapter_slots"][:] = -1
        host["top_p"][:] = 1
        host["read_rows"][:] = np.arange(rows)
        self._blank = self._words.copy()
        self._host: dict[str, Any] = {name: part.data for name, part in host.items()}
        self._row_fields = [self._host[name] for name in _ROW_FIELDS]
        self._sample_fields = [self._host[name] for name in _SAMPLE_FIELDS]
        self._table_rows: list[Any] = [row.data for row in self._tables]
        self._hybrid = HybridBuffers(capacity) if capacity.is_hybrid else None
        self.arrays = {"words": self._words, "tables": self._tables} | (
            self._hybrid.arrays if self._hybrid else {}
        )
        self.input_tokens = host["tokens"]
        self._lengths = HostLengths()
        self._upload: Upload | None = None

        # What the buffers hold now.
        self._layout: tuple[list[int], int] | None = None  # each sequence's rows, and the number of samples
        self._samples: Sequence[Sample] = ()
        self._table_sources: list[Sequence[int]] = [()] * sequences
        self._table_lengths = [0] * sequences

    def fill(self, segments: Sequence[Segment], samples: Sequence[Sample], reads_all: bool = True) -> None:
        """Write a step's inputs. Everything past the given rows becomes padding.

        Unless it `reads_all`, the step's hidden states are right only in the rows that are sampled.
        """
        counts = [len(segment[0]) for segment in segments]
        if (counts, len(samples)) != self._layout:
            self._lay_out(counts, len(samples))
        size, sources, written = self._capacity.block_size, self._table_sources, self._table_lengths
        tokens, positions, slots, device_lengths = self._row_fields
        lengths = []
        row = stale_rows = stale_columns = 0
        for index, (own, start, blocks, _, _) in enumerate(segments):
            count = counts[index]
            end = start + count
            if count == 1:
                tokens[row] = own[0]
                positions[row] = start
                slots[row] = blocks[start // size] * size + start % size
            else:
                span = range(start, end)
                tokens[row : row + count] = array("i", own)
                positions[row : row + count] = array("i", span)
                slots[row : row + count] = array("i", [blocks[p // size] * size + p % size for p in span])
            row += count
            device_lengths[index] = end
            lengths.append(end)
            if sources[index] is not blocks or written[index] * size < end:
                used = -(-end // size)
                written[index] = 0  # in case of an interrupt
                self._table_rows[index][:used] = array("i", blocks[:used])
                sources[index], written[index] = blocks, used
                stale_rows, stale_columns = index + 1, max(stale_columns, used)
        for axis in range(1, self._axes):
            first = axis * len(tokens)
            positions[first : first + row] = positions[:row]
        if samples != self._samples:
            self._write_samples(samples)
        self._lengths.current = counts, lengths
        if self._capacity.max_loras:
            by_row = array("i", [segment.adapter_slot for segment in segments for _ in segment.tokens])
            self._host["adapter_slots"][:row] = by_row
        elif len(samples) < row and not reads_all:  # an adapter's slots are by row, so there no row may move
            self._layout = None  # so that the next step starts from blank
            self._host["read_rows"][: len(samples)] = array("i", [sample.row for sample in samples])
            self._host["live"][2] = len(samples)
        if self._hybrid:
            self._hybrid.fill(segments, self._upload)
        if self._upload:
            self._upload("words", ...)
            if stale_rows:
                self._upload("tables", (slice(stale_rows), slice(stale_columns)))

    def _lay_out(self, counts: list[int], samples: int) -> None:
        self._layout, self._samples = None, ()
        self._words[:] = self._blank
        starts = array("i", accumulate(counts, initial=0))
        self._host["query_starts"][:] = starts + starts[-1:] * (self._capacity.max_num_seqs - len(counts))
        self._host["live"][:] = array("i", [starts[-1], samples, starts[-1]])
        self._layout = counts, samples

    def _write_samples(self, samples: Sequence[Sample]) -> None:
        self._samples = ()
        rows, temperature, top_k, top_p, min_p, keys = self._sample_fields
        for i, sample in enumerate(samples):
            rows[i], temperature[i], top_k[i], top_p[i], min_p[i], keys[i] = sample
        self._samples = list(samples)

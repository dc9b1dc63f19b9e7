"""The one set of input buffers that eager steps and all graphs read."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jumar.ops.batch import Batch, Deepstack, HostLengths
from jumar.ops.operators import Operators
from jumar.ops.transfers import Transfers
from jumar.ops.types import SamplingInputs
from jumar.steps import Capacity
from jumar.worker.host_inputs import Carried, Sample, Segment
from jumar.worker.hybrid_buffers import HybridBuffers

_ROW_FIELDS = "tokens", "positions", "slots", "lengths"
_SAMPLE_FIELDS = "sample_rows", "temperature", "top_k", "top_p", "min_p", "keys"


@dataclass(frozen=True)
class StepInputs:
    """Views of the buffers, cut to one padded size."""

    tokens: Tensor
    replaced: Tensor  # rows that take `replacements` in place of their token's embedding
    replacements: Tensor
    batch: Batch
    sample_rows: Tensor
    sampling: SamplingInputs
    live_rows: Tensor
    live_samples: Tensor
    received: tuple[Tensor, ...] = ()  # from the stage before, in place of `tokens`: x and the residual


class InputBuffers:
    """All small inputs lie in one array of 32-bit words, so that one copy takes them to the device.

    The host writes through memoryviews, and only what has changed. A step leaves the processor's caches cold,
    and then each call into numpy costs as much as a dozen such writes.
    """

    def __init__(
        self,
        ops: Operators,
        transfers: Transfers,
        capacity: Capacity,
        hidden_size: int,
        position_axes: int,
        receives: bool = False,
        deepstack_layers: int = 0,
    ) -> None:
        self._transfers = transfers
        self._capacity = capacity
        self._axes = position_axes
        rows, sequences, samples = (
            capacity.max_num_batched_tokens,
            capacity.max_num_seqs,
            capacity.max_samples,
        )
        sizes = {
            "keys": 2 * samples,  # first, as its words pair up into aligned 64-bit numbers
            "live": 2,
            "positions": position_axes * rows,
            "query_starts": sequences + 1,
            "lengths": sequences,
            **dict.fromkeys(("tokens", "replaced", "slots"), rows),
            **dict.fromkeys(("sample_rows", "temperature", "top_k", "top_p", "min_p"), samples),
        }
        self._words = np.zeros(sum(sizes.values()), np.int32)
        self._tables = np.zeros((sequences, -(-capacity.max_model_len // capacity.block_size)), np.int32)
        staged = [torch.from_numpy(part) for part in (self._words, self._tables)]
        self._placed = [tensor.to(ops.device) for tensor in staged]
        self._shares_memory = self._placed[0] is staged[0]  # as on a CPU
        host: dict[str, Any] = dict(
            zip(sizes, np.split(self._words, np.cumsum(list(sizes.values()))[:-1]), strict=True)
        )
        self._device = dict(zip(sizes, self._placed[0].split(list(sizes.values())), strict=True))
        for name in ("temperature", "top_p", "min_p"):
            host[name] = host[name].view(np.float32)
            self._device[name] = self._device[name].view(torch.float32)
        host["keys"] = host["keys"].view(np.uint64)
        host["slots"][:] = -1
        host["top_p"][:] = 1
        self._blank = self._words.copy()
        self._host: dict[str, Any] = {name: part.data for name, part in host.items()}
        self._row_fields = [self._host[name] for name in _ROW_FIELDS]
        self._sample_fields = [self._host[name] for name in _SAMPLE_FIELDS]
        self._table_rows: list[Any] = [row.data for row in self._tables]
        self.replacement_width = width = (1 + deepstack_layers) * hidden_size
        self._replaced_rows = torch.empty(rows, width, dtype=ops.activation_dtype, device=ops.device)
        self._replacements, *self._features = self._replaced_rows.split(hidden_size, 1)
        self.received = tuple(torch.zeros_like(self._replacements) for _ in range(2 if receives else 0))
        self.tokens = self._device["tokens"]
        self._lengths = HostLengths()
        self._hybrid = HybridBuffers(ops.device, transfers, capacity) if capacity.is_hybrid else None

        # What the buffers hold now.
        self._layout: tuple[list[int], int] | None = None  # each sequence's rows, and the number of samples
        self._samples: Sequence[Sample] = ()
        self._table_sources: list[Sequence[int]] = [()] * sequences
        self._table_lengths = [0] * sequences

    def fill(self, segments: Sequence[Segment], samples: Sequence[Sample]) -> None:
        """Write a step's inputs. Everything past the given rows becomes padding."""
        counts = [len(segment[0]) for segment in segments]
        if (counts, len(samples)) != self._layout:
            self._lay_out(counts, len(samples))
        size, sources, written = self._capacity.block_size, self._table_sources, self._table_lengths
        tokens, positions, slots, device_lengths = self._row_fields
        lengths = []
        row = stale_rows = stale_columns = 0
        for index, (own, start, blocks, _) in enumerate(segments):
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
        if self._hybrid:
            self._hybrid.fill(segments)
        if not self._shares_memory:
            self._transfers.upload_into(self._placed[0], self._words)
            if stale_rows:
                stale = slice(stale_rows), slice(stale_columns)
                self._transfers.upload_into(self._placed[1][stale], self._tables[stale])

    def carry(self, carried: Carried) -> None:
        """After `fill` and any replacements: take some tokens from an earlier step's samples, on the device."""
        rows, samples = self._transfers.upload(np.array([carried.rows, carried.samples], np.int64))
        tokens = carried.sampled.index_select(0, samples).clamp(min=0)  # no embedding has a row for NO_TOKEN
        self.tokens.index_copy_(0, rows, tokens)

    def replace_embeddings(self, first_row: int, embeddings: Tensor) -> None:
        """After `fill`: feed these rows to the model in place of their tokens, with any deepstack features."""
        rows = slice(first_row, first_row + len(embeddings))
        self._layout = None  # so that the next step starts from blank
        self._replaced_rows[rows].copy_(embeddings)
        self._host["replaced"][rows] = array("i", [1]) * len(embeddings)
        if not self._shares_memory:
            self._transfers.upload_into(self._placed[0], self._words)

    def replace_positions(self, moved: Sequence[tuple[int, Sequence[Sequence[int]]]]) -> None:
        """After `fill`: for each (first row, positions by axis), rotate those rows as if they stood there."""
        positions, rows = self._host["positions"], self._capacity.max_num_batched_tokens
        for first_row, by_axis in moved:
            for axis, values in enumerate(by_axis):
                first = axis * rows + first_row
                positions[first : first + len(values)] = array("i", values)
        if not self._shares_memory:
            self._transfers.upload_into(self._placed[0], self._words)

    def _lay_out(self, counts: list[int], samples: int) -> None:
        self._layout, self._samples = None, ()
        self._words[:] = self._blank
        starts = array("i", accumulate(counts, initial=0))
        self._host["query_starts"][:] = starts + starts[-1:] * (self._capacity.max_num_seqs - len(counts))
        self._host["live"][:] = array("i", [starts[-1], samples])
        self._layout = counts, samples

    def _write_samples(self, samples: Sequence[Sample]) -> None:
        self._samples = ()
        rows, temperature, top_k, top_p, min_p, keys = self._sample_fields
        for i, sample in enumerate(samples):
            rows[i], temperature[i], top_k[i], top_p[i], min_p[i], keys[i] = sample
        self._samples = list(samples)

    def cut(self, rows: int, sequences: int, samples: int, one_row_each: bool) -> StepInputs:
        device = self._device
        positions = device["positions"].view(self._axes, -1)[:, :rows]
        features = tuple(each[:rows] for each in self._features)
        batch = Batch(
            positions if self._axes > 1 else positions[0],
            device["slots"][:rows],
            device["query_starts"][: sequences + 1],
            device["lengths"][:sequences],
            self._placed[1][:sequences],
            self._lengths,
            one_row_each,
            device["tokens"][:rows],
            deepstack=Deepstack(device["replaced"][:rows], features) if features else None,
        )
        settings = (device[name][:samples] for name in ("temperature", "top_k", "top_p", "min_p"))
        return StepInputs(
            device["tokens"][:rows],
            device["replaced"][:rows],
            self._replacements[:rows],
            self._hybrid.add_to(batch) if self._hybrid else batch,
            device["sample_rows"][:samples],
            SamplingInputs._make([*settings, device["keys"].view(-1, 2)[:samples]]),
            device["live"][:1],
            device["live"][1:],
            tuple(buffer[:rows] for buffer in self.received),
        )

    def cut_padded(self, rows: int, one_row_each: bool) -> StepInputs:
        """Room for any batch of up to `rows` rows."""
        capacity = self._capacity
        return self.cut(rows, min(rows, capacity.max_num_seqs), min(rows, capacity.max_samples), one_row_each)

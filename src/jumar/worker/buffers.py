"""The one set of input buffers that eager steps and all graphs read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jumar.ops.batch import Batch, HostLengths
from jumar.ops.operators import Operators
from jumar.ops.types import Draws
from jumar.steps import Capacity


class Segment(NamedTuple):
    """One sequence's rows in a step."""

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]


class Draw(NamedTuple):
    """One row that samples."""

    row: int
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    key: int = 0


@dataclass(frozen=True)
class StepInputs:
    """Views of the buffers, cut to one padded size."""

    tokens: Tensor
    replaced: Tensor  # rows that take `replacements` in place of their token's embedding
    replacements: Tensor
    batch: Batch
    sample_rows: Tensor
    draws: Draws
    live_rows: Tensor
    live_samples: Tensor


class InputBuffers:
    """All small inputs lie in one array of 32-bit words, so that one copy takes them to the device."""

    def __init__(self, ops: Operators, capacity: Capacity, hidden_size: int, position_axes: int) -> None:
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
        self._staged = [torch.from_numpy(array) for array in (self._words, self._tables)]
        self._placed = [tensor.to(ops.device) for tensor in self._staged]  # the same tensors, on a CPU
        self._host = dict(
            zip(sizes, np.split(self._words, np.cumsum(list(sizes.values()))[:-1]), strict=True)
        )
        self._device = dict(zip(sizes, self._placed[0].split(list(sizes.values())), strict=True))
        for name in ("temperature", "top_p", "min_p"):
            self._host[name] = self._host[name].view(np.float32)
            self._device[name] = self._device[name].view(torch.float32)
        self._host["keys"] = self._host["keys"].view(np.uint64)
        self._host["positions"] = self._host["positions"].reshape(position_axes, rows)
        self._host["slots"][:] = -1
        self._host["top_p"][:] = 1
        self._blank = self._words.copy()
        self._replacements = torch.empty(rows, hidden_size, dtype=ops.activation_dtype, device=ops.device)
        self._lengths = HostLengths()

    def fill(self, segments: Sequence[Segment], draws: Sequence[Draw]) -> None:
        """Everything past the given rows becomes padding."""
        size = self._capacity.block_size
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        starts, counts, lengths = [0], [], []
        for index, (own_tokens, start, blocks) in enumerate(segments):
            end = start + len(own_tokens)
            tokens += own_tokens
            positions += range(start, end)
            slots += [blocks[position // size] * size + position % size for position in range(start, end)]
            starts.append(len(tokens))
            counts.append(len(own_tokens))
            lengths.append(end)
            used = -(-end // size)
            self._tables[index, :used] = blocks[:used]

        host, rows = self._host, len(tokens)
        self._words[:] = self._blank
        host["live"][:] = rows, len(draws)
        host["tokens"][:rows] = tokens
        host["positions"][:, :rows] = positions
        host["slots"][:rows] = slots
        host["lengths"][: len(lengths)] = lengths
        host["query_starts"][: len(starts)] = starts
        host["query_starts"][len(starts) :] = rows
        names = "sample_rows", "temperature", "top_k", "top_p", "min_p", "keys"
        for name, column in zip(names, zip(*draws, strict=True), strict=False):
            host[name][: len(column)] = column
        self._lengths.update(counts, lengths)
        self._upload(len(segments))

    def replace_embeddings(self, first_row: int, embeddings: Tensor) -> None:
        """After `fill`: feed these rows to the model in place of their tokens."""
        rows = slice(first_row, first_row + len(embeddings))
        self._replacements[rows].copy_(embeddings)
        self._host["replaced"][rows] = 1
        self._upload(0)

    def _upload(self, sequences: int) -> None:
        # These copies block. One that did not could still be reading when the next step is written.
        if self._placed[0] is not self._staged[0]:
            self._placed[0].copy_(self._staged[0])
            self._placed[1][:sequences].copy_(self._staged[1][:sequences])

    def cut(self, rows: int, sequences: int, samples: int, one_row_each: bool) -> StepInputs:
        device = self._device
        positions = device["positions"].view(self._axes, -1)[:, :rows]
        batch = Batch(
            positions if self._axes > 1 else positions[0],
            device["slots"][:rows],
            device["query_starts"][: sequences + 1],
            device["lengths"][:sequences],
            self._placed[1][:sequences],
            self._lengths,
            one_row_each,
        )
        settings = (device[name][:samples] for name in ("temperature", "top_k", "top_p", "min_p"))
        return StepInputs(
            device["tokens"][:rows],
            device["replaced"][:rows],
            self._replacements[:rows],
            batch,
            device["sample_rows"][:samples],
            Draws._make([*settings, device["keys"].view(-1, 2)[:samples]]),
            device["live"][:1],
            device["live"][1:],
        )

    def cut_padded(self, rows: int, one_row_each: bool) -> StepInputs:
        """Room for any batch of up to `rows` rows."""
        capacity = self._capacity
        return self.cut(rows, min(rows, capacity.max_num_seqs), min(rows, capacity.max_samples), one_row_each)

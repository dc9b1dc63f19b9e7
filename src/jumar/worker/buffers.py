"""The one set of input buffers that eager steps and all graphs read."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from jumar.ops.batch import Batch, Deepstack, StateSlots
from jumar.ops.operators import Operators
from jumar.ops.transfers import Transfers
from jumar.ops.types import ReadRows, SamplingInputs
from jumar.steps import Capacity
from jumar.worker.host_buffers import FLOAT_FIELDS, HostBuffers
from jumar.worker.host_inputs import Carried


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


def _upload_part(
    transfers: Transfers, arrays: dict[str, NDArray[Any]], placed: dict[str, Tensor], name: str, part: Any
) -> None:
    transfers.upload_into(placed[name][part], arrays[name][part])


class InputBuffers(HostBuffers):
    """The same inputs on the device, with the embeddings and hidden states that only the device holds."""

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
        super().__init__(capacity, position_axes)
        self._transfers = transfers
        staged = {name: torch.from_numpy(part) for name, part in self.arrays.items()}
        self._placed = {name: tensor.to(ops.device) for name, tensor in staged.items()}
        if self._placed["words"] is not staged["words"]:  # on a CPU they share their memory
            self._upload = partial(_upload_part, transfers, self.arrays, self._placed)
        self._device = dict(
            zip(self._sizes, self._placed["words"].split(list(self._sizes.values())), strict=True)
        )
        self._device |= {name: self._device[name].view(torch.float32) for name in FLOAT_FIELDS}
        self.tokens, self.adapter_slots = self._device["tokens"], self._device["adapter_slots"]
        self.replacement_width = width = (1 + deepstack_layers) * hidden_size
        rows = capacity.max_num_batched_tokens
        self.replaced_rows = torch.empty(rows, width, dtype=ops.activation_dtype, device=ops.device)
        self._replacements, *self._features = self.replaced_rows.split(hidden_size, 1)
        self.received = tuple(torch.zeros_like(self._replacements) for _ in range(2 if receives else 0))

    def carry(self, carried: Carried) -> None:
        """After `fill` and any replacements: take some tokens from an earlier step's samples, on the device."""
        rows, samples = self._transfers.upload(np.array([carried.rows, carried.samples], np.int64))
        tokens = carried.sampled.index_select(0, samples).clamp(min=0)  # no embedding has a row for NO_TOKEN
        self.tokens.index_copy_(0, rows, tokens)

    def replace_embeddings(self, first_row: int, embeddings: Tensor) -> None:
        """After `fill`: feed these rows to the model in place of their tokens, with any deepstack features."""
        rows = slice(first_row, first_row + len(embeddings))
        self._layout = None  # so that the next step starts from blank
        self.replaced_rows[rows].copy_(embeddings)
        self._host["replaced"][rows] = array("i", [1]) * len(embeddings)
        if self._upload:
            self._upload("words", ...)

    def replace_positions(self, moved: Sequence[tuple[int, Sequence[Sequence[int]]]]) -> None:
        """After `fill`: for each (first row, positions by axis), rotate those rows as if they stood there."""
        positions, rows = self._host["positions"], self._capacity.max_num_batched_tokens
        for first_row, by_axis in moved:
            for axis, values in enumerate(by_axis):
                first = axis * rows + first_row
                positions[first : first + len(values)] = array("i", values)
        if self._upload:
            self._upload("words", ...)

    def cut(self, rows: int, sequences: int, samples: int, one_row_each: bool) -> StepInputs:
        device = self._device
        positions = device["positions"].view(self._axes, -1)[:, :rows]
        features = tuple(each[:rows] for each in self._features)
        batch = Batch(
            positions if self._axes > 1 else positions[0],
            device["slots"][:rows],
            device["query_starts"][: sequences + 1],
            device["lengths"][:sequences],
            self._placed["tables"][:sequences],
            self._lengths,
            one_row_each,
            device["tokens"][:rows],
            deepstack=Deepstack(device["replaced"][:rows], features) if features else None,
            read_rows=ReadRows(device["read_rows"][:rows], device["live"][2:]),
        )
        settings = (device[name][:samples] for name in ("temperature", "top_k", "top_p", "min_p"))
        return StepInputs(
            device["tokens"][:rows],
            device["replaced"][:rows],
            self._replacements[:rows],
            self._with_hybrid_slots(batch) if self._hybrid else batch,
            device["sample_rows"][:samples],
            SamplingInputs._make([*settings, device["keys"].view(-1, 2)[:samples]]),
            device["live"][:1],
            device["live"][1:2],
            tuple(buffer[:rows] for buffer in self.received),
        )

    def _with_hybrid_slots(self, batch: Batch) -> Batch:
        rows, sequences, most = len(batch.slots), len(batch.lengths), self._capacity.max_num_batched_tokens
        slots, writes, reads = self._placed["hybrid_words"].split([most, most, self._capacity.max_num_seqs])
        if self._capacity.num_states:
            batch = replace(batch, states=StateSlots(reads[:sequences], writes[:rows]))
        if self._capacity.window:
            windowed = replace(
                batch, slots=slots[:rows], block_tables=self._placed["window_tables"][:sequences]
            )
            batch = replace(batch, windowed=windowed)
        return batch

    def cut_padded(self, rows: int, one_row_each: bool) -> StepInputs:
        """Room for any batch of up to `rows` rows."""
        capacity = self._capacity
        return self.cut(rows, min(rows, capacity.max_num_seqs), min(rows, capacity.max_samples), one_row_each)

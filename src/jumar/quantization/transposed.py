"""Reading stacks of experts that a checkpoint keeps as [experts, inputs, outputs]."""

from collections.abc import Iterator

import torch
from torch import Tensor

from jumar.quantization.shards import Weights


def _swapped(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (shape[0], shape[2], shape[1]) if len(shape) == 3 else shape


class TransposedStacks(Weights):
    """A view in which each tensor of three axes, be it weights or their scales, has its last two swapped."""

    def __init__(self, stored: Weights) -> None:
        self._stored = stored
        self.is_random = stored.is_random

    def has(self, name: str) -> bool:
        return self._stored.has(name)

    def is_float(self, name: str) -> bool:
        return self._stored.is_float(name)

    def discard(self, name: str) -> None:
        self._stored.discard(name)

    def discard_under(self, prefix: str) -> None:
        self._stored.discard_under(prefix)

    def layout(self, name: str) -> tuple[torch.dtype, tuple[int, ...]]:
        dtype, shape = self._stored.layout(name)
        return dtype, _swapped(shape)

    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        values = self._stored.read(name, shape and _swapped(shape))
        return values.mT.contiguous() if values.dim() == 3 else values

    def row_chunks(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: range,
        columns: range,
        stored_as: torch.dtype | None = None,
    ) -> Iterator[Tensor]:
        if len(shape) != 3:
            yield from self._stored.row_chunks(name, shape, rows, columns, stored_as)
            return
        _, outputs, inputs = shape
        for expert in range(rows.start // outputs, -(-rows.stop // outputs)):
            own = range(outputs)[max(rows.start - expert * outputs, 0) : rows.stop - expert * outputs]
            stored_rows = range(expert * inputs + columns.start, expert * inputs + columns.stop)
            chunks = self._stored.row_chunks(name, _swapped(shape), stored_rows, own, stored_as)
            # Each is copied at once, as the next one takes its place.
            parts = [chunk.T.clone(memory_format=torch.contiguous_format) for chunk in chunks]
            yield torch.cat(parts, 1)

"""Reading the codes, scales and zero points of one quantized layer from safetensors files.

The codes are rearranged in numpy, as torch's threads would spin on the cores that pack the weights.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from jumar.config.quantization import Packing
from jumar.errors import ModelError
from jumar.ops.packed import PackedRows, Plane
from jumar.quantization.shards import Shard, Weights

_VALUES_AT_ONCE = 2**21
_SCALE_TYPES = {torch.float16: "float16", torch.bfloat16: "bfloat16", torch.float32: "float32"}

Block = tuple[int | None, int | None]
"""The rows and the columns that share a scale. None is all of them."""


def fields(words: Tensor, bits: int) -> Tensor:
    """uint8 [rows, n], from rows of integers that are one stream of bits each, lowest first."""
    data = np.ascontiguousarray(words.numpy()).view(np.uint8)
    if 8 % bits:
        stream = np.unpackbits(data, 1, data.shape[1] * 8 // bits * bits, "little")
        return torch.from_numpy(np.packbits(stream.reshape(len(data), -1, bits), 2, "little")[..., 0])
    parts = [data >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return torch.from_numpy(np.stack(parts, 2).reshape(len(data), -1))


def transposed(values: Tensor) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values.numpy().T))


@dataclass(frozen=True)
class StoredLayer:
    """The tensors of a shard's layer, by the last part of their names. Results have the shard's stored rows."""

    weights: Weights
    shard: Shard

    @property
    def outputs(self) -> int:
        return self.shard.shape[-2]

    @property
    def inputs(self) -> int:
        return self.shard.shape[-1]

    @property
    def own(self) -> slice:
        return slice(self.shard.stored_rows.start, self.shard.stored_rows.stop)

    def name(self, suffix: str) -> str:
        # A stack of experts is not called `weight`, but its other tensors are named after it likewise.
        if suffix.startswith("weight"):
            return self.shard.tensor + suffix.removeprefix("weight")
        return f"{self.shard.layer}.{suffix}"

    def has(self, suffix: str) -> bool:
        return self.weights.has(self.name(suffix))

    def discard(self, suffix: str) -> None:
        self.weights.discard(self.name(suffix))

    def mismatch(self, suffix: str, what: str) -> ModelError:
        return ModelError(
            f"Tensor {self.name(suffix)!r} {what}. Check that the description of the quantization and the "
            "weights belong together."
        )

    def require_zero(self, suffix: str) -> None:
        """Some tools store zero points for symmetric weights too."""
        if self.has(suffix) and self.weights.read(self.name(suffix)).float().any():
            raise self.mismatch(suffix, "is not zero, but the weights are described as symmetric")

    def scale_dtype(self, suffix: str) -> str:
        dtype, _ = self.weights.layout(self.name(suffix))
        if dtype not in _SCALE_TYPES:
            raise self.mismatch(suffix, f"is stored as {dtype}, not as floats")
        return _SCALE_TYPES[dtype]

    def part(self, suffix: str, shape: tuple[int, ...], rows: range, columns: range, dtype: str) -> Tensor:
        """Some rows and columns of any tensor, as a copy."""
        found, first = torch.empty(len(rows), len(columns), dtype=getattr(torch, dtype)), 0
        for chunk in self.weights.row_chunks(self.name(suffix), shape, rows, columns, found.dtype):
            found.view(torch.uint8).numpy()[first : first + len(chunk)] = chunk.view(torch.uint8).numpy()
            first += len(chunk)
        return found

    def words(self, suffix: str, rows: int, count: int, bits: int) -> Tensor:
        """All of an int32 tensor, each of whose rows holds `count` fields."""
        width = -(-count * bits // 32)
        return self.part(suffix, (rows, width), range(rows), range(width), "int32")

    def chunks(self, suffix: str, dtype: str, *row: int) -> Iterator[Tensor]:
        """[rows, n], of a tensor that has an entry of the shape `row` for each output."""
        shape, per_row = (*self.shard.shape[:-1], *row), math.prod(row[:-1])
        own = range(self.own.start * per_row, self.own.stop * per_row)
        if per_row > 1:  # a chunk of the checkpoint's could end inside one of our rows
            step = per_row * max(1, _VALUES_AT_ONCE // self.inputs)
            spans = (own[first : first + step] for first in range(0, len(own), step))
            return (
                self.part(suffix, shape, s, range(row[-1]), dtype).view(len(s) // per_row, -1) for s in spans
            )
        return self.weights.row_chunks(self.name(suffix), shape, own, range(row[-1]), getattr(torch, dtype))

    def split(self, words: Tensor, outputs_per_word: int = 1) -> tuple[Tensor, ...]:
        """A few columns at a time, of a tensor whose columns are the outputs."""
        return words.split(max(1, _VALUES_AT_ONCE // self.inputs // outputs_per_word), 1)

    def plane(self, words: Tensor, bits: int, order: Tensor | None = None) -> Plane:
        """Of rows that are streams of codes, lowest bits first. `order` picks the columns."""
        if order is None and 8 % bits == 0:
            return Plane(words.view(torch.uint8)[:, : self.inputs * bits // 8], bits)
        codes = fields(words, bits).numpy()[:, : self.inputs]
        return Plane(torch.from_numpy(codes if order is None else codes.take(order.numpy(), 1)), 8)

    def scales(self, suffix: str, block: Block, stored_as: str | None = None) -> Tensor:
        """fp32 [rows, blocks], from a scale for each block. Bytes are E8M0, that is, biased exponents."""
        height, own = block[0] or self.outputs, torch.arange(self.own.start, self.own.stop)
        down, across = -(-self.outputs // height), -(-self.inputs // (block[1] or self.inputs))
        dtype, shape = self.weights.layout(self.name(suffix))
        implied = (*self.shard.shape[:-2], down, across)
        # Tools differ in the axes of length 1 that they keep.
        if [size for size in shape if size != 1] != [size for size in implied if size != 1]:
            raise self.mismatch(suffix, f"has shape {shape}, but the config implies {implied}")
        stored = str(dtype).removeprefix("torch.")
        if stored not in ([stored_as] if stored_as else [*_SCALE_TYPES.values(), "uint8"]):
            raise self.mismatch(suffix, f"is stored as {stored}, not as {stored_as or 'floats'}")
        index = own // self.outputs * down + own % self.outputs // height
        span = range(int(index[0]), int(index[-1]) + 1)
        if shape[-1:] == (across,):
            table = self.part(suffix, shape, span, range(across), stored)
        else:
            table = self.weights.read(self.name(suffix)).view(-1, across)[span.start : span.stop]
        if dtype == torch.uint8:  # 0 is 2 ** -127, which is subnormal
            table = (table.int() << 23).clamp_(min=1 << 22).view(torch.float32)
        return table.float()[index - span.start]

    def group_order(self, suffix: str, group_size: int | None, permuted: bool) -> Tensor:
        """The inputs, sorted by the group that a tensor gives each."""
        groups, order = self.weights.read(self.name(suffix), (self.inputs,)).sort(stable=True)
        inputs = torch.arange(self.inputs)
        if not groups.long().equal(inputs // (group_size or self.inputs)):
            raise self.mismatch(suffix, f"does not make groups of {group_size or self.inputs} inputs")
        if not (permuted or order.equal(inputs)):
            raise self.mismatch(suffix, "reorders the inputs, but the config does not say so")
        return order

    def rows(
        self,
        packing: Packing,
        planes: Iterable[Plane],
        group_size: int | None,
        scales: Tensor,
        zeros: Tensor | None = None,
        row_scales: Tensor | None = None,
    ) -> Iterator[PackedRows]:
        """Joins each chunk of codes to its rows of the tables. Those have a column for each `group_size` inputs."""
        scales, first = scales.to(getattr(torch, packing.scale_dtype)), 0
        if packing.group_size != (group_size := group_size or self.inputs):
            groups = torch.arange(0, self.inputs, packing.group_size) // group_size
            scales, zeros = scales[:, groups], None if zeros is None else zeros[:, groups]
        tables = PackedRows((), scales, zeros, row_scales)
        for plane in planes:
            yield tables.select(slice(first, first + len(plane.data)))._replace(planes=(plane,))
            first += len(plane.data)

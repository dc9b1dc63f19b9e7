"""Reading one rank's shard of a matrix, and the scales and offsets that are stored beside it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from jumar.config.quantization import Scheme
from jumar.errors import ModelError
from jumar.ops.group import Share
from jumar.ops.operators import Operators
from jumar.ops.types import Int8Scaling, Matrix, StaticInt8, WeightInt8, join_scalings


class Weights(ABC):
    """A checkpoint's tensors, in host memory. Asking for a missing name or a wrong shape is a ModelError."""

    is_random = False
    """Whether values are made up, so that packed layers need not be read through their format."""
    norms_include_one = False
    """Whether the weight of a norm that multiplies by 1 + w is stored as that sum."""

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether an optional tensor is there."""

    @abstractmethod
    def is_float(self, name: str) -> bool:
        """Whether the tensor is known to be stored as floats."""

    @abstractmethod
    def row_chunks(
        self,
        name: str,
        shape: tuple[int, ...],
        rows: range,
        columns: range,
        stored_as: torch.dtype | None = None,
    ) -> Iterator[Tensor]:
        """Part of a matrix, a few rows at a time. Each chunk is valid until the next is asked for.

        All axes but the last count as rows. It must be stored as `stored_as`, or without that as floats.
        """

    @abstractmethod
    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """A small tensor, whole and in its stored type. Without `shape`, any will do."""

    def layout(self, name: str) -> tuple[torch.dtype, tuple[int, ...]]:
        """A tensor's stored type and shape."""
        values = self.read(name)
        return values.dtype, tuple(values.shape)

    @abstractmethod
    def discard(self, name: str) -> None:
        """Note that a tensor, if it is there, goes unread on purpose."""

    @abstractmethod
    def discard_under(self, prefix: str) -> None: ...


def _largest_magnitude(values: Tensor) -> Tensor:
    """NaN if any value is. In numpy, as torch's threads would spin on the cores that pack the weights.

    Read as integers, floats of one sign sort by magnitude, with NaN last. The signed maximum finds the
    positive end, and the unsigned one the negative end.
    """
    integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[values.itemsize]
    bits = values.view(integer).numpy()
    ends = bits.max(), bits.view(f"u{values.itemsize}").max()
    magnitude = max(int(end) & torch.iinfo(integer).max for end in ends)
    return torch.tensor(magnitude, dtype=integer, device="cpu").view(values.dtype)


def require_finite(name: str, values: Tensor, dtype: torch.dtype = torch.float32) -> None:
    """Refuse weights that hold NaN or infinity, or that would once they are stored as `dtype`."""
    if not (values.is_floating_point() and values.numel()):
        return
    peak = _largest_magnitude(values)
    if not math.isfinite(peak):
        raise ModelError(f"Tensor {name!r} holds NaN or infinity. Download or export the checkpoint again.")
    if not math.isfinite(peak.to(dtype)):
        raise ModelError(
            f"Tensor {name!r} holds a value of magnitude {float(peak):g}, which overflows "
            f"{str(dtype).removeprefix('torch.')}. Use a dtype of wider range, such as bfloat16."
        )


class Shard(NamedTuple):
    """The rows that this rank takes of one layer's matrix."""

    layer: str
    tensor: str
    shape: tuple[int, ...]
    rows: range
    """Any past the tensor's end are padding."""
    is_lookup: bool = False
    """Whether its rows are only looked up. One that is not finite then harms only the prompts that have it."""

    @classmethod
    def of(cls, layer: str, rows: Share, in_features: int) -> "Shard":
        return cls(layer, f"{layer}.weight", (rows.total, in_features), rows.own)

    @property
    def total_rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def stored_rows(self) -> range:
        return range(self.total_rows)[self.rows.start : self.rows.stop]

    @property
    def padding(self) -> int:
        return len(self.rows) - len(self.stored_rows)

    def select(self, by_row: Tensor) -> Tensor:
        """This shard of a tensor that has an entry for each row."""
        own = by_row[self.rows.start : self.rows.stop]
        return torch.cat([own, own.new_zeros(self.padding, *own.shape[1:])])


@dataclass
class ShardLoader:
    """What a format loads a shard with: it reads the layer's tensors, and writes the next rows of `matrix`."""

    ops: Operators
    dtype: torch.dtype
    weights: Weights
    scheme: Scheme
    shard: Shard
    columns: Share
    matrix: Matrix
    next_row: int

    def chunks(self, stored_as: torch.dtype | None = None) -> Iterator[Tensor]:
        shard = self.shard
        return self.weights.row_chunks(
            shard.tensor, shard.shape, shard.stored_rows, self.columns.own, stored_as
        )

    def write(self, rows: Tensor) -> None:
        self.ops.write_matrix(self.matrix, self.next_row, rows)
        self.next_row += len(rows)

    def write_padding(self) -> None:
        if self.shard.padding:
            self.write(torch.zeros(self.shard.padding, len(self.columns.own), dtype=self.matrix.data.dtype))

    def padded(self, chunks: list[Tensor]) -> Tensor:
        """A value for each of the shard's rows, from those of its stored chunks."""
        return torch.cat([*chunks, torch.zeros(self.shard.padding, dtype=torch.int32)])

    def copy_floats(self) -> None:
        for chunk in self.chunks():
            if not self.shard.is_lookup:
                require_finite(self.shard.tensor, chunk, self.dtype)
            self.write(chunk)

    def has(self, suffix: str) -> bool:
        return self.weights.has(f"{self.shard.layer}.{suffix}")

    def discard(self, *suffixes: str) -> None:
        for suffix in suffixes:
            self.weights.discard(f"{self.shard.layer}.{suffix}")

    def bias(self) -> Tensor | None:
        if self.columns.own.start > 0:  # a row-parallel layer's sum must count it once
            self.discard("bias")
            return None
        return self.shard.select(self.weights.read(f"{self.shard.layer}.bias", (self.shard.total_rows,)))

    def number(self, suffix: str) -> Tensor:
        name = f"{self.shard.layer}.{suffix}"
        values = self.weights.read(name)
        is_number = values.numel() == 1 and math.isfinite(values)
        if not is_number or (suffix == "input_scale" and float(values) <= 0):
            raise ModelError(f"{name} must be one usable number, but is {values.flatten()[:4].tolist()}.")
        return values.float().reshape(())

    def by_group(self, suffix: str) -> Tensor:
        """[this rank's rows, groups], from a value for the tensor, for each row or for each group of a row."""
        name, total = f"{self.shard.layer}.{suffix}", self.shard.total_rows
        values = self.weights.read(name)
        require_finite(name, values)
        if values.numel() == 1:
            values = values.reshape(1).expand(total)
        if len(values) != total or values.dim() > 2:
            raise ModelError(f"{name} has shape {tuple(values.shape)}, but the layer has {total} rows.")
        return self.shard.select(values.reshape(total, -1))

    def by_row(self, suffix: str) -> Tensor:
        table = self.by_group(suffix)
        if table.shape[1] != 1:
            raise ModelError(
                f"{self.shard.layer}.{suffix} has several values a row, which only W8A16 layers may have."
            )
        return table[:, 0].contiguous()

    def symmetric_scale(self) -> Tensor:
        scale = self.by_row("weight_scale").float()
        for name in ("weight_offset", "weight_zero_point"):
            if self.has(name) and bool(self.by_row(name).any()):
                raise ModelError(
                    f"{self.shard.layer}.{name} is not zero, and {self.scheme.value} needs symmetric weights."
                )
        return scale

    def weight_only_scaling(self) -> WeightInt8:
        scale = self.by_group("weight_scale").float()
        offset = self.by_group("weight_offset").float() if self.has("weight_offset") else torch.zeros(1)
        (total, own), groups = self.columns, scale.shape[1]
        if total % groups or offset.shape[-1] not in (1, groups):
            raise ModelError(
                f"The {groups} scales a row of {self.shard.layer} do not fit its {total} inputs."
            )
        # A rank's columns may begin inside a group, so groups are cut to a length that both agree on.
        group_size = total // groups
        step = len(own) if groups == 1 else math.gcd(group_size, len(own))
        taken = torch.arange(own.start, own.stop, step) // group_size
        return WeightInt8(scale[:, taken], offset.expand_as(scale)[:, taken])


def fuse_scalings(scalings: list[Int8Scaling], shards: Sequence[Shard]) -> Int8Scaling:
    """The scaling of one matrix that is made of these shards."""
    first = scalings[0]
    for shard, other in zip(shards, scalings, strict=True):
        if isinstance(first, StaticInt8) and tuple(map(float, other[2:])) != tuple(map(float, first[2:])):
            raise ModelError(
                f"{shards[0].layer} and {shard.layer} read the same input but quantize it differently. "
                "Quantize the model again, calibrating them together."
            )
    return join_scalings(scalings, lambda each: torch.cat(each) if each[0].dim() else each[0])

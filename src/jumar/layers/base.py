"""What all layers share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from jumar.config.quantization import Quantization
from jumar.errors import ModelError
from jumar.graphs.guard import TrackedModule
from jumar.ops.group import Group, Share
from jumar.ops.operators import Operators


class Weights(ABC):
    """A checkpoint's tensors, in host memory. Asking for a missing name or a wrong shape is a ModelError."""

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether an optional tensor is there."""

    @abstractmethod
    def is_float(self, name: str) -> bool:
        """Whether the tensor is known to be stored as floats."""

    @abstractmethod
    def row_chunks(
        self, name: str, shape: tuple[int, ...], rows: range, columns: range, int8: bool = False
    ) -> Iterator[Tensor]:
        """Part of a matrix, a few rows at a time. Each chunk is valid until the next is asked for.

        All axes but the last count as rows.
        """

    @abstractmethod
    def read(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """A small tensor, whole and in its stored type. Without `shape`, any will do."""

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


class Part(NamedTuple):
    """The rows that this rank takes of one layer's matrix."""

    layer: str
    tensor: str
    shape: tuple[int, ...]
    rows: range
    """Any past the tensor's end are padding."""
    is_lookup: bool = False
    """Whether its rows are only looked up. One that is not finite then harms only the prompts that have it."""

    @classmethod
    def of(cls, layer: str, rows: Share, in_features: int) -> "Part":
        return cls(layer, f"{layer}.weight", (rows.total, in_features), rows.own)

    @property
    def total_rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def stored_rows(self) -> range:
        return range(self.total_rows)[self.rows.start : self.rows.stop]

    def select(self, by_row: Tensor) -> Tensor:
        """This part of a tensor that has an entry for each row."""
        own = by_row[self.rows.start : self.rows.stop]
        return torch.cat([own, own.new_zeros(len(self.rows) - len(own), *own.shape[1:])])


@dataclass(frozen=True)
class LayerContext:
    """Where and how a model's layers live."""

    ops: Operators
    dtype: torch.dtype
    """How float matrices are stored."""
    group: Group = field(default_factory=Group)
    expert_parallel: bool = False
    quantization: Quantization = field(default_factory=Quantization)

    def unquantized(self) -> "LayerContext":
        return replace(self, quantization=Quantization())

    def vector(self, values: Tensor) -> Tensor:
        """Norm weights and biases are small, and are kept as the activations are."""
        return values.to(self.ops.activation_dtype).to(self.ops.device)


class Layer(TrackedModule, ABC):
    """Holds no weights until `load`, so that a model can be built and measured before any are fetched."""

    def __init__(self, context: LayerContext) -> None:
        super().__init__()
        self.context = context
        self.ops = context.ops

    @abstractmethod
    def weight_bytes(self, name: str) -> int:
        """What this layer will take once loaded, its children apart."""

    @abstractmethod
    def load(self, weights: Weights, name: str) -> None:
        """`name` is what the checkpoint calls this layer."""

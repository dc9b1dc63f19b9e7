"""What all layers share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from jumar.ops.operators import Operators


class Weights(ABC):
    """A checkpoint's tensors, in host memory. Asking for a missing name or a wrong shape is a ModelError."""

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether an optional tensor is there."""

    @abstractmethod
    def row_chunks(self, name: str, shape: tuple[int, ...]) -> Iterator[Tensor]:
        """The tensor, a few rows at a time. Each chunk is valid until the next is asked for."""

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return torch.cat([chunk.clone() for chunk in self.row_chunks(name, shape)]).view(shape)


@dataclass(frozen=True)
class LayerContext:
    """Where and how a model's layers live."""

    ops: Operators
    dtype: torch.dtype
    """How matrices are stored."""

    def vector(self, values: Tensor) -> Tensor:
        """Norm weights and biases are small, and are kept as the activations are."""
        return values.to(self.ops.activation_dtype).to(self.ops.device)


class Layer(nn.Module, ABC):
    """Holds no weights until `load`, so that a model can be built and measured before any are fetched."""

    def __init__(self, context: LayerContext) -> None:
        super().__init__()
        self.context = context
        self.ops = context.ops

    @abstractmethod
    def weight_bytes(self) -> int:
        """What this layer will take once loaded, its children apart."""

    @abstractmethod
    def load(self, weights: Weights, name: str) -> None:
        """`name` is this layer's path in the model."""

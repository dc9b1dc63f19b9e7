"""What all layers share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from jumar.config.quantization import Quantization
from jumar.graphs.guard import TrackedModule
from jumar.ops.group import Group
from jumar.ops.operators import Operators
from jumar.quantization import format_of
from jumar.quantization.base import WeightFormat
from jumar.quantization.shards import Weights


@dataclass(frozen=True)
class LayerContext:
    """Where and how a model's layers live."""

    ops: Operators
    dtype: torch.dtype
    """How float matrices are stored."""
    group: Group = field(default_factory=Group)
    expert_parallel: bool = False
    quantization: Quantization = field(default_factory=Quantization)
    causal: bool = True
    """Otherwise every attention layer looks both ways, and each step holds whole prompts."""

    @property
    def weight_format(self) -> WeightFormat:
        return format_of(self.quantization)

    def with_format(self, weight_format: WeightFormat) -> "LayerContext":
        return replace(self, quantization=weight_format.quantization)

    def vector(self, values: Tensor) -> Tensor:
        """A norm weight or a bias on the device. They are small, so they take the activations' type."""
        return values.to(self.ops.activation_dtype).to(self.ops.device)


class Layer(TrackedModule, ABC):
    """A module that loads its own weights. It has none until `load`, so a model is measured before any are fetched."""

    def __init__(self, context: LayerContext) -> None:
        super().__init__()
        self.context = context
        self.ops = context.ops

    @abstractmethod
    def weight_bytes(self, name: str) -> int:
        """What this layer will take once loaded, its children apart."""

    @abstractmethod
    def load(self, weights: Weights, name: str) -> None:
        """Read this rank's weights. `name` is what the checkpoint calls this layer."""

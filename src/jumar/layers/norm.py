"""RMS normalization."""

from torch import Tensor

from jumar.layers.base import Layer, LayerContext
from jumar.ops.types import Norm
from jumar.quantization.shards import Weights


class RMSNorm(Layer):
    norm: Norm

    def __init__(self, context: LayerContext, hidden_size: int, eps: float) -> None:
        super().__init__(context)
        self.hidden_size = hidden_size
        self.eps = eps

    def weight_bytes(self, name: str) -> int:
        return self.hidden_size * self.ops.activation_dtype.itemsize

    def load(self, weights: Weights, name: str) -> None:
        weight, bias = self.context.weight_format.read_norm(weights, name, self.hidden_size)
        self.norm = Norm(
            self.context.vector(weight), None if bias is None else self.context.vector(bias), self.eps
        )

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The norm of x + residual, and that sum as the next residual."""
        if residual is None:
            return self.ops.rms_norm(x, self.norm), x
        return self.ops.add_rms_norm(x, residual, self.norm)

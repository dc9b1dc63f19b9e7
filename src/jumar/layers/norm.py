"""RMS normalization."""

from torch import Tensor

from jumar.layers.base import Layer, LayerContext, Weights
from jumar.ops.types import Norm


class RMSNorm(Layer):
    norm: Norm

    def __init__(self, context: LayerContext, width: int, eps: float) -> None:
        super().__init__(context)
        self.width = width
        self.eps = eps

    def weight_bytes(self) -> int:
        return self.width * self.ops.activation_dtype.itemsize

    def load(self, weights: Weights, name: str) -> None:
        self.norm = Norm(self.context.vector(weights.read(f"{name}.weight", (self.width,))), None, self.eps)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The norm of x + residual, and that sum as the next residual."""
        if residual is None:
            return self.ops.rms_norm(x, self.norm), x
        return self.ops.add_rms_norm(x, residual, self.norm)

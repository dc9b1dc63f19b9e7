"""RMS and layer normalization."""

import torch
from torch import Tensor

from jumar.layers.base import Layer, LayerContext
from jumar.ops.types import Norm
from jumar.quantization.shards import Weights


class RMSNorm(Layer):
    norm: Norm

    def __init__(self, context: LayerContext, hidden_size: int, eps: float, plus_one: bool = False) -> None:
        """With `plus_one`, it multiplies by 1 + w."""
        super().__init__(context)
        self.hidden_size = hidden_size
        self.eps = eps
        self.plus_one = plus_one
        # Rounding 1 + w to 16 bits would lose most of a small w.
        self.dtype = torch.float32 if plus_one and self.ops.takes_fp32_norms else self.ops.activation_dtype

    def weight_bytes(self, name: str) -> int:
        return self.hidden_size * self.dtype.itemsize

    def load(self, weights: Weights, name: str) -> None:
        weight, bias = self.context.weight_format.read_norm(weights, name, self.hidden_size)
        if self.plus_one and not weights.norms_include_one:
            weight = weight.float() + 1
        weight = weight.to(self.dtype).to(self.ops.device)
        self.norm = Norm(weight, None if bias is None else self.context.vector(bias), self.eps)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The norm of x + residual, and that sum as the next residual."""
        if residual is None:
            return self.ops.rms_norm(x, self.norm), x
        return self.ops.add_rms_norm(x, residual, self.norm)


class LayerNorm(Layer):
    norm: Norm

    def __init__(self, context: LayerContext, hidden_size: int, eps: float, bias: bool = True) -> None:
        super().__init__(context)
        self.hidden_size = hidden_size
        self.eps = eps
        self.has_bias = bias

    def weight_bytes(self, name: str) -> int:
        return (1 + self.has_bias) * self.hidden_size * self.ops.activation_dtype.itemsize

    def load(self, weights: Weights, name: str) -> None:
        def read(own: str) -> Tensor:
            return self.context.vector(weights.read(f"{name}.{own}", (self.hidden_size,)))

        # The first BERT checkpoints keep TensorFlow's names.
        weight, bias = ("gamma", "beta") if weights.has(f"{name}.gamma") else ("weight", "bias")
        self.norm = Norm(read(weight), read(bias) if self.has_bias else None, self.eps)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """The norm of x + residual."""
        return self.ops.layer_norm(x, self.norm, residual)

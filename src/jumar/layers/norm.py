"""RMS normalization."""

import torch
from torch import Tensor

from jumar.config.quantization import Scheme
from jumar.errors import ModelError
from jumar.layers.base import Layer, LayerContext, Weights
from jumar.ops.types import Norm

_READERS = {
    "input_layernorm": (".q_proj", ".k_proj", ".v_proj", ".q_a_proj", ".kv_a_proj_with_mqa"),
    "q_a_layernorm": (".q_b_proj",),
    "kv_a_layernorm": (".kv_b_proj",),
    "post_attention_layernorm": (".gate_proj", ".up_proj", ".gate"),
}


class RMSNorm(Layer):
    norm: Norm

    def __init__(self, context: LayerContext, hidden_size: int, eps: float) -> None:
        super().__init__(context)
        self.hidden_size = hidden_size
        self.eps = eps

    def weight_bytes(self, name: str) -> int:
        return self.hidden_size * self.ops.activation_dtype.itemsize

    def load(self, weights: Weights, name: str) -> None:
        if self.context.quantization.format == "ascend":
            weight, bias = self._read_smoothed(weights, name)
        else:
            weight, bias = weights.read(f"{name}.weight", (self.hidden_size,)), None
        self.norm = Norm(
            self.context.vector(weight), None if bias is None else self.context.vector(bias), self.eps
        )

    def _read_pair(self, weights: Weights, name: str) -> tuple[Tensor, Tensor | None]:
        bias = weights.read(f"{name}.bias", (self.hidden_size,)) if weights.has(f"{name}.bias") else None
        return weights.read(f"{name}.weight", (self.hidden_size,)), bias

    def _read_smoothed(self, weights: Weights, name: str) -> tuple[Tensor, Tensor | None]:
        """ModelSlim's smoothing can add a bias. Its older files keep the smoothed pair under `.module`, for
        quantized layers, beside the original, for layers left in float."""
        original = self._read_pair(weights, name)
        if not weights.has(f"{name}.module.weight"):
            return original
        smoothed = self._read_pair(weights, f"{name}.module")
        block, _, own_name = name.rpartition(".")
        readers = _READERS.get(own_name, ("lm_head",))
        quantized = {
            scheme is not Scheme.FLOAT
            for layer, scheme in self.context.quantization.layers.items()
            if layer.endswith(readers) and (layer.startswith(f"{block}.") or own_name not in _READERS)
        }
        if len(quantized) > 1 and not torch.equal(original[0], smoothed[0]):
            raise ModelError(
                f"{name} has one weight for float layers and another for quantized ones, and feeds both. "
                "Quantize the model again with a current ModelSlim."
            )
        return smoothed if True in quantized else original

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The norm of x + residual, and that sum as the next residual."""
        if residual is None:
            return self.ops.rms_norm(x, self.norm), x
        return self.ops.add_rms_norm(x, residual, self.norm)

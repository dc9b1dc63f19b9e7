"""Phi-3, Phi-3.5 and Phi-4: Mistral with fused matrices in its checkpoints, and often LongRoPE."""

from typing import Any, ClassVar

from torch import nn

from jumar.layers import Linear, Rotary
from jumar.layers.linear import SlicedLinear, sections_of
from jumar.models.decoder import DecoderConfig
from jumar.models.mistral import MistralForCausalLM


def stored_fused(layer: Linear) -> Linear:
    """The same layer, for a checkpoint that has its parts as one matrix."""
    runs = {"": sections_of(list(layer.outputs.values()))}
    return SlicedLinear(layer.context, layer.columns.total, runs, layer.has_bias)


class Phi3ForCausalLM(MistralForCausalLM):
    defaults: ClassVar[dict[str, Any]] = {"rms_norm_eps": 1e-5}

    def build_rotary(self) -> Rotary:
        rope = self.config.rope()
        if rope["rope_type"] == "yarn":  # early configs mean LongRoPE by it
            raise DecoderConfig(rope).lacks("rope_type", "longrope")
        return Rotary(self.context, self.config.rotary_dim(self.head_dim), rope)

    def build_attention(self, index: int, **features: Any) -> nn.Module:
        attention: Any = super().build_attention(index, **features)
        attention.qkv_proj = stored_fused(attention.qkv_proj)
        return attention

    def build_mlp(self, index: int, **features: Any) -> nn.Module:
        mlp: Any = super().build_mlp(index, **features)
        mlp.gate_up_proj = stored_fused(mlp.gate_up_proj)
        return mlp

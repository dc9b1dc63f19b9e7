"""Llama 1 to 3, and the models that borrow its architecture, such as SmolLM2."""

from typing import Any

from torch import nn

from jumar.models.decoder import DecoderLM


class LlamaForCausalLM(DecoderLM):
    def build_attention(self, index: int, **features: Any) -> nn.Module:
        bias = self.config.flag("attention_bias")
        return super().build_attention(index, qkv_bias=bias, out_bias=bias, **features)

    def build_mlp(self, index: int, **features: Any) -> nn.Module:
        return super().build_mlp(index, bias=self.config.flag("mlp_bias"), **features)

"""Qwen2 and Qwen2.5: biases on queries, keys and values, and an optional sliding window."""

from typing import Any

from torch import nn

from jumar.models.decoder import DecoderLM


class Qwen2ForCausalLM(DecoderLM):
    def build_attention(self, index: int, **features: Any) -> nn.Module:
        return super().build_attention(index, qkv_bias=True, window=self.config.window(index), **features)

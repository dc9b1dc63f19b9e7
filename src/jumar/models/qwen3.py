"""Qwen3: each head's queries and keys are normalized before they are rotated."""

from typing import Any

from torch import nn

from jumar.models.decoder import DecoderLM


class Qwen3ForCausalLM(DecoderLM):
    default_head_dim: int | None = 128

    def window(self, index: int) -> int | None:
        return self.config.window(index)

    def build_attention(self, index: int, **features: Any) -> nn.Module:
        bias, window = self.config.flag("attention_bias"), self.window(index)
        return super().build_attention(
            index, qkv_bias=bias, out_bias=bias, qk_norm_eps=self.eps, window=window, **features
        )

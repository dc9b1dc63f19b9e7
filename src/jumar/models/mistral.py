"""Mistral and Ministral: Llama with sliding windows. Ministral 3 sharpens attention as the context grows."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from jumar.layers import LayerContext, PagedAttention
from jumar.models.decoder import SLIDING, DecoderConfig, DecoderLM
from jumar.ops.batch import Batch

_MOST_SPANS = 1024


class MistralForCausalLM(DecoderLM):
    defaults: ClassVar[dict[str, Any]] = {"num_key_value_heads": 8, "sliding_window": 4096}

    def build_attention(self, index: int, **features: Any) -> nn.Module:
        config = self.config
        slides = config.has("sliding_window") and index in config.layers_of_type(SLIDING, [index])
        window = config.size("sliding_window") if slides else None
        return super().build_attention(index, window=window, **features)


class MinistralForCausalLM(MistralForCausalLM):
    pass


class TemperedAttention(PagedAttention):
    """Multiplies a query by 1 + beta * log(1 + n), where n whole spans of positions lie before it."""

    gains: Tensor

    def __init__(self, context: LayerContext, plain: PagedAttention, beta: float, span: int) -> None:
        super().__init__(context, plain.spec, plain.scale)
        self.span = span
        # Looked up, so that a row's gain cannot depend on how torch vectorizes a batch.
        gains = 1 + beta * torch.arange(_MOST_SPANS).log1p().unsqueeze(1)
        self.register_buffer("gains", gains.to(context.ops.activation_dtype))

    def forward(self, query: Tensor, batch: Batch, *more: Any) -> Tensor:
        spans = (batch.positions // self.span).clamp(0, _MOST_SPANS - 1)
        return super().forward(query * self.gains.index_select(0, spans), batch, *more)


class Ministral3ForCausalLM(MistralForCausalLM):
    defaults: ClassVar[dict[str, Any]] = {"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}
    keeps_rows_apart = True

    def build_attention(self, index: int, **features: Any) -> nn.Module:
        attention: Any = super().build_attention(index, **features)
        rope = DecoderConfig(self.config.rope())
        if beta := rope.number("llama_4_scaling_beta", 0):
            span = rope.size("original_max_position_embeddings")
            attention.attn = TemperedAttention(self.context, attention.attn, beta, span)
        return attention

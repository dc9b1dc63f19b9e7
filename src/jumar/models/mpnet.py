"""MPNet: BERT with a learned bias on each score, by the distance between query and key."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from jumar.layers import Layer, LayerContext, Weights
from jumar.models.bert import BertModel
from jumar.models.decoder import DecoderConfig
from jumar.quantization.shards import require_finite

# transformers uses these whatever config.json says. Each direction has half of the buckets.
_BUCKETS, _EXACT, _REACH = 32, 8, 128


class RelativeBias(Layer):
    """T5's buckets, unfolded to one entry a distance. Near ones are exact, and the rest grow geometrically."""

    values: Tensor

    def __init__(self, context: LayerContext, num_heads: int) -> None:
        super().__init__(context)
        self.heads = context.group.share(num_heads, "attention heads")

    def weight_bytes(self, name: str) -> int:
        return 4 * len(self.heads.own) * (2 * _REACH + 1)

    def load(self, weights: Weights, name: str) -> None:
        (total, own), offsets = self.heads, torch.arange(-_REACH, _REACH + 1)
        table = weights.read(f"{name}.weight", (_BUCKETS, total)).float()
        require_finite(name, table)
        distances = offsets.abs()
        steps = (distances.clamp(min=_EXACT) / _EXACT).log() / math.log(_REACH / _EXACT) * _EXACT
        buckets = distances.clamp(max=_EXACT) + steps.long().clamp(max=_EXACT - 1)
        by_offset = table[buckets + (offsets > 0) * (_BUCKETS // 2), own.start : own.stop]
        self.values = by_offset.T.contiguous().to(self.ops.device)


class MPNetModel(BertModel):
    has_token_types = False
    projections = "q", "k", "v"
    names: ClassVar[dict[str, str]] = BertModel.names | {
        "bias": "encoder.relative_attention_bias",
        "attention.qkv_proj": "attention.attn.qkv",
        "attention.o_proj": "attention.attn.o",
        "attention_norm": "attention.LayerNorm",
    }

    def __init__(self, config: DecoderConfig, context: LayerContext) -> None:
        super().__init__(config, context)
        self.bias = RelativeBias(context, self.num_heads)

    def relative_bias(self) -> Tensor:
        return self.bias.values

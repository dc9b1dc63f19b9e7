"""Gemma 2: a norm on both sides of each block, sliding and full layers in turn, and soft caps."""

from typing import Any, ClassVar

from torch import Tensor, nn

from jumar.layers import LayerContext, RMSNorm
from jumar.layers.mlp import ACTIVATIONS
from jumar.models.decoder import SLIDING, DecoderConfig, DecoderLayer, DecoderLM
from jumar.ops.batch import Batch
from jumar.ops.types import Activation


class GemmaLayer(DecoderLayer):
    def __init__(self, model: "Gemma2ForCausalLM", index: int) -> None:
        norms = model.build_norm(), model.build_norm()
        super().__init__(model.build_attention(index), model.build_mlp(index), norms)
        self.pre_feedforward_layernorm = model.build_norm()
        self.post_feedforward_layernorm = model.build_norm()
        self.kind = model.kinds[index]

    def forward(self, x: Tensor, residual: Tensor | None, angles: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        """`angles` is one tensor, or a dict with one for each kind of layer."""
        x, residual = self.input_layernorm(x, residual)
        x = self.self_attn(x, angles[self.kind] if isinstance(angles, dict) else angles, batch)
        x, total = self.pre_feedforward_layernorm(self.post_attention_layernorm(x)[0], residual)
        return self.post_feedforward_layernorm(self.feed_forward(x, total, batch))[0], total

    def feed_forward(self, x: Tensor, unnormed: Tensor, batch: Batch) -> Tensor:
        return self.run_mlp(x, batch)


class Gemma2ForCausalLM(DecoderLM):
    activation_key = "hidden_activation"
    activations = tuple(ACTIVATIONS)
    overflows_float16 = True
    norms_add_one = True
    defaults: ClassVar[dict[str, Any]] = {
        "head_dim": 256,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50,
        "final_logit_softcapping": 30,
    }

    def __init__(self, config: DecoderConfig, context: LayerContext) -> None:
        self.kinds = self.layer_kinds(config)
        super().__init__(config, context)
        self.logit_cap = self.cap("final_logit_softcapping")

    def layer_kinds(self, config: DecoderConfig) -> list[str]:
        return config.attention_kinds(period=2)

    def cap(self, key: str) -> float | None:
        return self.config.number(key, positive=True) if self.config.has(key) else None

    def window(self, index: int) -> int | None:
        return self.config.size("sliding_window") if self.kinds[index] == SLIDING else None

    @property
    def activation(self) -> Activation:
        return ACTIVATIONS[self.config.get(self.activation_key, self.activations[0])]

    def build_layer(self, index: int) -> nn.Module:
        return GemmaLayer(self, index)

    def build_norm(self) -> RMSNorm:
        return RMSNorm(self.context, self.hidden_size, self.eps, self.norms_add_one)

    def attention_features(self) -> dict[str, Any]:
        return {"soft_cap": self.cap("attn_logit_softcapping")}

    def build_attention(self, index: int, **features: Any) -> nn.Module:
        bias, features = self.config.flag("attention_bias"), self.attention_features() | features
        scale = self.config.number("query_pre_attn_scalar", positive=True) ** -0.5
        return super().build_attention(
            index, qkv_bias=bias, out_bias=bias, window=self.window(index), scale=scale, **features
        )

    def build_mlp(self, index: int, **features: Any) -> nn.Module:
        return super().build_mlp(index, activation=self.activation, **features)

    def embed(self, ids: Tensor) -> Tensor:
        return self.context.ops.scale(super().embed(ids), self.hidden_size**0.5)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = super().logits(hidden)
        return self.context.ops.soft_cap(logits, self.logit_cap) if self.logit_cap else logits

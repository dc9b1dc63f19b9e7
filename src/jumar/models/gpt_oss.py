"""gpt-oss: attention sinks, sliding and full layers in turn, and experts with biases and a clamped activation."""

from typing import Any, ClassVar

from torch import nn

from jumar.layers import LayerContext, SparseMLP
from jumar.models.decoder import SLIDING, DecoderConfig, DecoderLM
from jumar.ops.types import Activation


class GptOssForCausalLM(DecoderLM):
    defaults: ClassVar[dict[str, Any]] = {"head_dim": 64, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}
    default_dtype = "bfloat16"
    overflows_float16 = True

    def __init__(self, config: DecoderConfig, context: LayerContext) -> None:
        self.kinds = config.attention_kinds(period=2)
        super().__init__(config, context)

    def checkpoint_name(self, path: str) -> str:
        return super().checkpoint_name(path.replace("mlp.gate", "mlp.router"))

    def build_attention(self, index: int, **features: Any) -> nn.Module:
        bias = self.config.flag("attention_bias", True)
        window = self.config.size("sliding_window", 128) if self.kinds[index] == SLIDING else None
        return super().build_attention(
            index, qkv_bias=bias, out_bias=bias, window=window, sinks=True, **features
        )

    def build_mlp(self, index: int, **features: Any) -> nn.Module:
        config = self.config
        alpha, limit = config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7)
        activation = Activation("clamped_swiglu", alpha, limit, interleaved=True)
        sizes = self.hidden_size, config.size("intermediate_size"), *config.experts()
        return SparseMLP(self.context, *sizes, renormalize=True, activation=activation, bias=True)

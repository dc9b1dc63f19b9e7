"""LFM2: gated short convolutions in most layers, and attention in the rest."""

import re
from typing import Any

from torch import nn

from jumar.layers import GatedMLP, LayerContext, Rotary
from jumar.layers.convolution import ShortConv
from jumar.models.decoder import DecoderConfig, DecoderLM

_NAMES = {
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
    "o_proj": "out_proj",
    "mlp": "feed_forward",
    "down_proj": "w2",
    "norm": "embedding_norm",
}


class Lfm2ForCausalLM(DecoderLM):
    def __init__(self, config: DecoderConfig, context: LayerContext) -> None:
        layers = range(config.size("num_hidden_layers"))
        attending = (
            config.list_of("full_attn_idxs", int, "a list of layers")
            if config.has("full_attn_idxs")
            else layers
        )
        self.conv_layers = config.layers_of_type(
            "conv", [index for index in layers if index not in attending]
        )
        usual = {
            "rms_norm_eps": config.number("norm_eps", 1e-5),
            "tie_word_embeddings": config.flag("tie_embedding", True)
            and config.flag("tie_word_embeddings", True),
        }
        super().__init__(DecoderConfig(config.values | usual), context)

    def checkpoint_name(self, path: str) -> str:
        name = ".".join(_NAMES.get(part, part) for part in super().checkpoint_name(path).split("."))
        match = re.search(r"layers\.(\d+)\.self_attn", name)
        return name.replace("self_attn", "conv") if match and int(match[1]) in self.conv_layers else name

    def build_rotary(self) -> Rotary:
        theta = self.config.values["rope_parameters"].get("rope_theta") or 1e6
        return Rotary(self.context, self.head_dim, self.config.rope() | {"rope_theta": theta})

    def build_attention(self, index: int, **features: Any) -> nn.Module:
        if index not in self.conv_layers:
            return super().build_attention(index, qk_norm_eps=self.eps, **features)
        taps = self.config.size("conv_L_cache", 3, least=2)
        return ShortConv(self.context, self.hidden_size, taps, self.config.flag("conv_bias"))

    def build_mlp(self, index: int, **features: Any) -> nn.Module:
        config = self.config
        size = config.size("block_ff_dim" if config.has("block_ff_dim") else "intermediate_size")
        if config.flag("block_auto_adjust_ff_dim", True):
            size, multiple = 2 * size // 3, config.size("block_multiple_of", 256)
            size = -(-int(config.number("block_ffn_dim_multiplier", 1) * size) // multiple) * multiple
        return GatedMLP(self.context, self.hidden_size, size, names=("w1", "w3"), **features)

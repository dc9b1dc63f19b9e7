"""Qwen3.5 and Qwen3-Next: gated delta nets in most layers, gated attention in the rest, and norms of 1 + w."""

import re
from typing import Any, ClassVar

from torch import nn

from jumar.layers import LayerContext, RMSNorm, Rotary
from jumar.layers.gated_delta import DeltaLayout, DeltaShape, GatedAttention, GatedDeltaNet
from jumar.layers.moe import SharedExpertMLP
from jumar.models.decoder import DecoderConfig, DecoderLM

_HEAD_NAMES = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}


class Qwen3_5ForCausalLM(DecoderLM):
    default_head_dim = 256
    unused_tensors = (*DecoderLM.unused_tensors, r"^mtp\.")
    delta_layout: ClassVar = DeltaLayout()

    def __init__(self, config: DecoderConfig, context: LayerContext) -> None:
        layers, interval = config.size("num_hidden_layers"), config.size("full_attention_interval", 4)
        self.linear_layers = config.layers_of_type(
            "linear_attention", [index for index in range(layers) if (index + 1) % interval]
        )
        if not config.flag("attn_output_gate", True):
            raise config.refuse("attn_output_gate", "true")
        if config.get("output_gate_type", "silu") not in self.activations:
            raise config.refuse("output_gate_type", "silu")
        super().__init__(config, context)
        if config.size("mtp_num_hidden_layers", 1, least=0):
            self.prediction_layer = layers

    def checkpoint_name(self, path: str) -> str:
        match = re.search(r"layers\.(\d+)\.self_attn", name := super().checkpoint_name(path))
        return (
            name.replace("self_attn", "linear_attn")
            if match and int(match[1]) in self.linear_layers
            else name
        )

    def prediction_name(self, path: str) -> str:
        return "mtp." + _HEAD_NAMES.get(path, path.replace("block", "layers.0", 1))

    def build_rotary(self) -> Rotary:
        return Rotary(self.context, self.config.rotary_dim(self.head_dim, 0.25), self.config.rope())

    def build_norm(self) -> RMSNorm:
        return RMSNorm(self.context, self.hidden_size, self.eps, plus_one=True)

    def build_attention(self, index: int, **features: Any) -> nn.Module:
        if index in self.linear_layers:
            return self.build_delta_net()
        bias, heads = self.config.flag("attention_bias"), (self.num_heads, self.num_kv_heads, self.head_dim)
        features |= {"qkv_bias": bias, "out_bias": bias, "qk_norm_eps": self.eps, "qk_norm_plus_one": True}
        return GatedAttention(self.context, self.hidden_size, *heads, **features)

    def build_delta_net(self) -> nn.Module:
        config = self.config
        shape = DeltaShape(
            config.size("linear_num_key_heads", 16),
            config.size("linear_num_value_heads", 32),
            config.size("linear_key_head_dim", 128),
            config.size("linear_value_head_dim", 128),
            config.size("linear_conv_kernel_dim", 4, least=2),
        )
        if shape.value_heads % shape.key_heads:
            raise config.refuse("linear_num_value_heads", f"a multiple of the {shape.key_heads} key heads")
        # A GGUF file's heads lie in another order.
        layout = self.delta_layout._replace(
            fused_qkvz=config.flag("linear_fused_qkvz", self.delta_layout.fused_qkvz),
            tiled=config.flag("linear_tiled_heads"),
        )
        return GatedDeltaNet(self.context, self.hidden_size, shape, layout, self.eps)


class Qwen3_5MoeForCausalLM(Qwen3_5ForCausalLM):
    def build_mlp(self, index: int, **features: Any) -> nn.Module:
        return self.build_experts(renormalize=True)

    def build_experts(self, renormalize: bool) -> nn.Module:
        routed, shared = map(self.config.size, ("moe_intermediate_size", "shared_expert_intermediate_size"))
        experts, top_k = self.config.experts()
        return SharedExpertMLP(self.context, self.hidden_size, routed, experts, top_k, renormalize, shared)


class Qwen3NextForCausalLM(Qwen3_5MoeForCausalLM):
    delta_layout: ClassVar = DeltaLayout(fused_qkvz=True, fused_ba=True)

    def build_mlp(self, index: int, **features: Any) -> nn.Module:
        config = self.config
        if index in config.get("mlp_only_layers", ()) or (index + 1) % config.size("decoder_sparse_step", 1):
            return DecoderLM.build_mlp(self, index, **features)
        return self.build_experts(config.flag("norm_topk_prob", True))

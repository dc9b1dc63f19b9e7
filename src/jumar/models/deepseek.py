"""DeepSeek V2 and V3: multi-head latent attention (MLA), dense first layers, and then routed and shared experts."""

import math
from typing import Any, ClassVar

from torch import nn

from jumar.layers import LayerContext
from jumar.layers.mla import LatentAttention, MLAShape
from jumar.layers.moe import GroupedSparseMLP, MoEGate
from jumar.models.decoder import DecoderConfig, DecoderLM
from jumar.ops.types import RoutingRule

_CHOICES = {
    "scoring_func": ("softmax", "sigmoid"),
    "topk_method": ("greedy", "group_limited_greedy", "noaux_tc"),
}


class DeepseekMoE(DecoderLM):
    """The experts and the prediction layer, which other families have borrowed."""

    def __init__(self, config: DecoderConfig, context: LayerContext) -> None:
        super().__init__(config, context)
        config = self.config
        first, count = config.size("num_hidden_layers"), config.size("num_nextn_predict_layers", 0, least=0)
        if count:
            self.prediction_layer = first
            layers = "|".join(map(str, range(first, first + min(count, 64))))
            self.unused_tensors = (*self.unused_tensors, rf"^(model\.)?layers\.({layers})\.")

    def build_mlp(self, index: int, **features: Any) -> nn.Module:
        config, bias = self.config, self.config.flag("mlp_bias")
        dense = config.size("first_k_dense_replace", 0, least=0)
        if index < dense or index % config.size("moe_layer_freq", 1):
            return super().build_mlp(index, bias=bias, **features)
        intermediate_size = config.size("moe_intermediate_size")
        shared = config.size("n_shared_experts", 0, least=0)
        return GroupedSparseMLP(
            self.context, self.hidden_size, intermediate_size, self.build_router(), shared, bias
        )

    def build_router(self) -> MoEGate:
        config, method = self.config, self.config.get("topk_method")
        for key, known in _CHOICES.items():
            if config.get(key) not in known:
                raise config.refuse(key, f"one of {', '.join(known)}")
        experts, top_k = config.size("n_routed_experts"), config.size("num_experts_per_tok")
        groups, kept = (1, 1) if method == "greedy" else (config.size("n_group"), config.size("topk_group"))
        if experts % groups:
            raise config.refuse("n_group", f"a divisor of the {experts} experts")
        if kept > groups:
            raise config.refuse("topk_group", f"at most the {groups} groups")
        if top_k > (offered := experts // groups * kept):
            raise config.refuse("num_experts_per_tok", f"at most the {offered} experts that it chooses among")
        renormalize, scale = config.flag("norm_topk_prob"), config.number("routed_scaling_factor", 1)
        rule = RoutingRule(top_k, renormalize, scale, config.get("scoring_func") == "sigmoid", groups, kept)
        return MoEGate(self.context, self.hidden_size, experts, rule, corrected=method == "noaux_tc")


class DeepseekV2ForCausalLM(DeepseekMoE):
    defaults: ClassVar[dict[str, Any]] = {
        "q_lora_rank": 1536,  # null is a setting of its own
        "scoring_func": "softmax",
        "topk_method": "greedy",
    }

    def __init__(self, config: DecoderConfig, context: LayerContext) -> None:
        if (qk_rope_head_dim := config.size("qk_rope_head_dim")) % 2:
            raise config.refuse("qk_rope_head_dim", "even")
        super().__init__(DecoderConfig(config.values | {"head_dim": qk_rope_head_dim}), context)

    def build_attention(self, index: int, **features: Any) -> nn.Module:
        config = self.config
        shape = MLAShape(
            self.num_heads,
            config.size("q_lora_rank") if config.has("q_lora_rank") else None,
            *map(config.size, ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")),
        )
        scale = (shape.qk_nope_head_dim + shape.qk_rope_head_dim) ** -0.5
        rope = DecoderConfig(config.rope())
        if rope.get("rope_type") != "default":
            # YaRN's gain, for queries and keys alike. The angles carry only what `mscale` adds to it.
            scale *= (
                1 + 0.1 * rope.number("mscale_all_dim", 0) * math.log(max(rope.number("factor"), 1))
            ) ** 2
        bias, interleaved = config.flag("attention_bias"), config.flag("rope_interleave", True)
        return LatentAttention(
            self.context, self.hidden_size, shape, scale, bias=bias, interleaved=interleaved
        )


class DeepseekV3ForCausalLM(DeepseekV2ForCausalLM):
    defaults: ClassVar[dict[str, Any]] = DeepseekV2ForCausalLM.defaults | {
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 1,
    }

"""GLM-4.5 to 4.7: DeepSeek V3's experts and prediction layer, with grouped-query attention on half-rotated heads."""

from typing import Any, ClassVar

from torch import nn

from jumar.layers import Rotary
from jumar.models.deepseek import DeepseekMoE


class Glm4MoeForCausalLM(DeepseekMoE):
    defaults: ClassVar[dict[str, Any]] = {
        "rms_norm_eps": 1e-5,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "norm_topk_prob": True,
        "n_group": 1,
        "topk_group": 1,
        "n_shared_experts": 1,
        "first_k_dense_replace": 1,
        "num_nextn_predict_layers": 1,
    }

    def build_rotary(self) -> Rotary:
        return Rotary(self.context, self.config.rotary_dim(self.head_dim, 0.5), self.config.rope())

    def build_attention(self, index: int, **features: Any) -> nn.Module:
        bias, eps = self.config.flag("attention_bias"), self.eps if self.config.flag("use_qk_norm") else None
        return super().build_attention(index, qkv_bias=bias, qk_norm_eps=eps, **features)

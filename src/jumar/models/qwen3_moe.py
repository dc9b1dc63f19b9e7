"""Qwen3-MoE: Qwen3's attention, with a mixture of experts in all or some layers."""

from typing import Any

from torch import nn

from jumar.layers import SparseMLP
from jumar.models.qwen3 import Qwen3ForCausalLM


class Qwen3MoeForCausalLM(Qwen3ForCausalLM):
    default_head_dim = None

    def window(self, index: int) -> int | None:
        """Unlike in the dense model, a window applies to every layer."""
        return self.config.size("sliding_window", 4096) if self.config.flag("use_sliding_window") else None

    def build_mlp(self, index: int, **features: Any) -> nn.Module:
        config = self.config
        if index in config.get("mlp_only_layers", ()) or (index + 1) % config.size("decoder_sparse_step", 1):
            return super().build_mlp(index, **features)
        intermediate_size, renormalize = config.size("moe_intermediate_size"), config.flag("norm_topk_prob")
        return SparseMLP(self.context, self.hidden_size, intermediate_size, *config.experts(), renormalize)

"""Granite-MoE: Llama's attention and a mixture of experts, with four constant multipliers."""

from typing import Any

from torch import Tensor, nn

from jumar.layers import RMSNorm, SparseMLP
from jumar.models.decoder import DecoderLayer
from jumar.models.llama import LlamaForCausalLM
from jumar.ops.batch import Batch


class GraniteLayer(DecoderLayer):
    def __init__(
        self, attention: nn.Module, mlp: nn.Module, norms: tuple[RMSNorm, RMSNorm], gain: float
    ) -> None:
        super().__init__(attention, mlp, norms)
        self.ops = norms[0].ops
        self.gain = gain

    def forward(
        self, x: Tensor, residual: Tensor | None, angles: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.input_layernorm(x, residual)
        x, total = self.post_attention_layernorm(
            self.ops.scale(self.self_attn(x, angles, batch), self.gain), residual
        )
        return self.ops.scale(self.run_mlp(x, batch), self.gain), total


class GraniteMoeForCausalLM(LlamaForCausalLM):
    def checkpoint_name(self, path: str) -> str:
        return path.replace("mlp.gate", "block_sparse_moe.router.layer").replace(
            "mlp.experts", "block_sparse_moe"
        )

    def build_layer(self, index: int) -> nn.Module:
        norms, gain = (self.build_norm(), self.build_norm()), self.config.number("residual_multiplier", 1)
        return GraniteLayer(self.build_attention(index), self.build_mlp(index), norms, gain)

    def build_attention(self, index: int, **features: Any) -> nn.Module:
        return super().build_attention(index, scale=self.config.number("attention_multiplier", 1), **features)

    def build_mlp(self, index: int, **features: Any) -> nn.Module:
        intermediate_size = self.config.size("intermediate_size")
        return SparseMLP(
            self.context, self.hidden_size, intermediate_size, *self.config.experts(), renormalize=True
        )

    def embed(self, ids: Tensor) -> Tensor:
        return self.context.ops.scale(super().embed(ids), self.config.number("embedding_multiplier", 1))

    def logits(self, hidden: Tensor) -> Tensor:
        """Dividing the hidden state comes to the same as dividing the logits, and it is much smaller."""
        return super().logits(self.context.ops.scale(hidden, 1 / self.config.number("logits_scaling", 1)))

"""Arcee: Llama with an ungated feed-forward block and a squared ReLU."""

from typing import Any

from torch import Tensor, nn

from jumar.layers import LayerContext, Linear
from jumar.models.llama import LlamaForCausalLM


class SquaredReluMLP(nn.Module):
    """Layers are named as in the checkpoint. Jumar's own and torch's operators mix freely."""

    def __init__(self, context: LayerContext, hidden_size: int, intermediate_size: int, bias: bool) -> None:
        super().__init__()
        self.up_proj = Linear(context, hidden_size, intermediate_size, bias)
        self.down_proj = Linear(context, intermediate_size, hidden_size, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.up_proj(x).relu().square())


class ArceeForCausalLM(LlamaForCausalLM):
    activations = ("relu2",)

    def build_mlp(self, index: int, **features: Any) -> nn.Module:
        intermediate_size, bias = self.config.size("intermediate_size"), self.config.flag("mlp_bias")
        return SquaredReluMLP(self.context, self.hidden_size, intermediate_size, bias)

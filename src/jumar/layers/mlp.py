"""MLPs: a column-parallel projection, then a row-parallel one."""

from torch import Tensor, nn

from jumar.layers.base import LayerContext
from jumar.layers.linear import Linear, fused_linear
from jumar.ops.types import SILU, Activation

ACTIVATIONS = {
    "gelu_pytorch_tanh": Activation("gelu_tanh"),
    "gelu_new": Activation("gelu_tanh"),
    "gelu": Activation("gelu"),
    "silu": SILU,
}
"""By their names in config.json."""


class MLP(nn.Module):
    """Two projections, with either form of GELU between them."""

    def __init__(
        self, context: LayerContext, hidden_size: int, intermediate_size: int, activation: Activation
    ) -> None:
        super().__init__()
        self.ops = context.ops
        self.by_tanh = activation.function == "gelu_tanh"
        intermediate = context.group.share(intermediate_size, "MLP channels")
        self.up_proj = Linear(context, hidden_size, intermediate, bias=True)
        self.down_proj = Linear(context, intermediate, hidden_size, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.ops.gelu(self.up_proj(x), self.by_tanh))


class GatedMLP(nn.Module):
    def __init__(
        self,
        context: LayerContext,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        reduce_results: bool = True,
        activation: Activation = SILU,
        names: tuple[str, ...] = ("gate_proj", "up_proj"),
    ) -> None:
        super().__init__()
        self.ops = context.ops
        self.activation = activation
        intermediate = context.group.share(intermediate_size, "MLP channels")
        self.gate_up_proj = fused_linear(context, hidden_size, names, (intermediate, intermediate), bias)
        self.down_proj = Linear(context, intermediate, hidden_size, bias, reduce_results)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.ops.act_mul(self.gate_up_proj(x), self.activation))

"""The gated MLP: a column-parallel projection, then a row-parallel one."""

from torch import Tensor, nn

from jumar.layers.base import LayerContext
from jumar.layers.linear import Linear
from jumar.ops.types import SILU, Activation


class GatedMLP(nn.Module):
    def __init__(
        self,
        context: LayerContext,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        reduce_results: bool = True,
        activation: Activation = SILU,
        names: tuple[str, str] = ("gate_proj", "up_proj"),
    ) -> None:
        super().__init__()
        self.ops = context.ops
        self.activation = activation
        intermediate = context.group.share(intermediate_size, "MLP channels")
        self.gate_up_proj = Linear(context, hidden_size, dict.fromkeys(names, intermediate), bias)
        self.down_proj = Linear(context, intermediate, hidden_size, bias, reduce_results)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.ops.act_mul(self.gate_up_proj(x), self.activation))

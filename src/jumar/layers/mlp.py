"""The gated feed-forward block."""

from torch import Tensor, nn

from jumar.layers.base import LayerContext
from jumar.layers.linear import Linear


class GatedMLP(nn.Module):
    def __init__(
        self,
        context: LayerContext,
        width: int,
        intermediate_size: int,
        bias: bool = False,
        summed: bool = True,
    ) -> None:
        super().__init__()
        self.ops = context.ops
        inner = context.group.share(intermediate_size, "MLP channels")
        self.gate_up_proj = Linear(context, width, {"gate_proj": inner, "up_proj": inner}, bias)
        self.down_proj = Linear(context, inner, width, bias, summed)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.ops.silu_mul(self.gate_up_proj(x)))

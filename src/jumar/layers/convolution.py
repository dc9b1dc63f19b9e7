"""The causal depthwise convolution, and LFM2's gated block around it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from jumar.layers.base import LayerContext
from jumar.layers.linear import Linear, SlicedLinear, sections_of
from jumar.layers.recurrent import RecurrentLayer
from jumar.ops.batch import Batch
from jumar.ops.group import Share
from jumar.ops.recurrent import Convolution
from jumar.quantization.shards import Weights, require_finite


class CausalConv(RecurrentLayer):
    conv: Convolution

    def __init__(
        self, context: LayerContext, sections: Sequence[Share], taps: int, bias: bool, silu: bool
    ) -> None:
        """`sections` are the runs of channels that this rank takes."""
        super().__init__(context)
        self.sections, self.taps, self.has_bias, self.silu = sections, taps, bias, silu
        self.state_shape = (taps - 1, sum(len(section.own) for section in sections))

    def weight_bytes(self, name: str) -> int:
        return 4 * (self.taps + self.has_bias) * self.state_shape[1]

    def load(self, weights: Weights, name: str) -> None:
        def read(tensor: str, *shape: int) -> Tensor:
            values = weights.read(tensor, (self.sections[0].total, *shape)).float()
            require_finite(tensor, values)
            return torch.cat([values[own.start : own.stop] for _, own in self.sections])

        weight = read(f"{name}.weight", 1, self.taps)[:, 0].T.contiguous().to(self.ops.device)
        bias = read(f"{name}.bias").to(self.ops.device) if self.has_bias else None
        self.conv = Convolution(weight, bias, self.silu)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.ops.causal_conv(x, self.conv, self.state, batch)


class ShortConv(nn.Module):
    """out_proj(C * conv(B * x)), where in_proj gives B, C and x. Ranks divide the channels."""

    def __init__(self, context: LayerContext, hidden_size: int, taps: int, bias: bool) -> None:
        super().__init__()
        self.ops = context.ops
        channels = context.group.share(hidden_size, "channels of a convolution")
        self.in_proj = SlicedLinear(context, hidden_size, {"": sections_of([channels] * 3)}, bias)
        self.conv = CausalConv(context, [channels], taps, bias, silu=False)
        self.out_proj = Linear(context, channels, hidden_size, bias)

    def forward(self, x: Tensor, angles: Tensor, batch: Batch) -> Tensor:
        b, c, x = self.in_proj(x).split_with_sizes(self.in_proj.output_sizes, -1)
        return self.out_proj(self.ops.mul(c, self.conv(self.ops.mul(b, x), batch)))

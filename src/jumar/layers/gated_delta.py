"""The two token mixers of Qwen3.5 and Qwen3-Next: the gated delta net, and attention with an output gate."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jumar.layers.attention import Attention
from jumar.layers.base import Layer, LayerContext
from jumar.layers.convolution import CausalConv
from jumar.layers.linear import Linear, SlicedLinear, sections_of
from jumar.layers.norm import RMSNorm
from jumar.layers.recurrent import RecurrentLayer
from jumar.ops.batch import Batch
from jumar.ops.group import Share
from jumar.ops.recurrent import DeltaRule
from jumar.quantization.shards import Weights, require_finite


class Deinterleave(Layer):
    """Reorders rows that hold several parts for each head, so that each part is a run over all heads.

    Doing so to the weights would cut the groups and words in which quantized ones are stored.
    """

    def __init__(self, context: LayerContext, heads: int, widths: Sequence[int]) -> None:
        super().__init__(context)
        parts = torch.arange(heads * sum(widths), dtype=torch.int32).view(heads, -1).split(list(widths), 1)
        self.index = torch.cat([part.flatten() for part in parts])

    def weight_bytes(self, name: str) -> int:
        return self.index.nbytes

    def load(self, weights: Weights, name: str) -> None:
        self.index = self.index.to(self.ops.device)

    def forward(self, x: Tensor) -> Tensor:
        return self.ops.take_columns(x, self.index)


class GatedAttention(Attention):
    """`q_proj` gives each head a query and then a gate, whose sigmoid multiplies that head's result."""

    def __init__(
        self,
        context: LayerContext,
        hidden_size: int,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        **features: Any,
    ) -> None:
        super().__init__(context, hidden_size, num_heads, num_kv_heads, head_dim, **features)
        both = context.group.share(num_heads, "attention heads", 2 * head_dim)
        plain = self.qkv_proj
        self.qkv_proj = Linear(context, hidden_size, {**plain.outputs, "q_proj": both}, plain.has_bias)
        self.q_order = Deinterleave(context, num_heads // context.group.size, (head_dim, head_dim))

    def forward(self, x: Tensor, angles: Tensor, batch: Batch, relative_bias: Tensor | None = None) -> Tensor:
        both, key, value = self.qkv_proj(x).split_with_sizes(self.qkv_proj.output_sizes, -1)
        query, gate = self.q_order(both).chunk(2, -1)
        q_norm, k_norm = (layer.norm if layer else None for layer in (self.q_norm, self.k_norm))
        query = self.ops.rotate_and_cache(query, key, value, angles, q_norm, k_norm, self.attn.cache, batch)
        return self.o_proj(self.ops.mul(self.attn(query, batch, None, relative_bias), gate, sigmoid=True))


class DeltaShape(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int


class DeltaLayout(NamedTuple):
    """How a checkpoint orders a gated delta net's heads."""

    fused_qkvz: bool = False
    """Whether `in_proj_qkvz` holds q, k, v and z for one key head after another."""
    fused_ba: bool = False
    """Likewise `in_proj_ba`."""
    tiled: bool = False
    """Whether value heads take the key heads in turn. Otherwise a key head serves consecutive ones."""


class GatedDeltaNet(RecurrentLayer):
    """Projections, a convolution of q, k and v, and the gated delta rule. Ranks divide the value heads."""

    in_proj_qkvz: Linear
    qkvz_order: Deinterleave | None
    ba_order: Deinterleave | None

    def __init__(
        self, context: LayerContext, hidden_size: int, shape: DeltaShape, layout: DeltaLayout, eps: float
    ) -> None:
        super().__init__(context)
        group, (key_heads, value_heads, key_dim, value_dim, taps) = context.group, shape
        serves = value_heads // key_heads
        self.heads = group.share(value_heads, "value heads of linear attention")
        used = [head % key_heads if layout.tiled else head // serves for head in self.heads.own]
        self.key_heads = [head - min(used) for head in used]
        keys = Share(key_heads * key_dim, range(min(used) * key_dim, (max(used) + 1) * key_dim))
        values = group.share(value_heads, "value heads of linear attention", value_dim)
        qkv = sections_of([keys, keys, values])

        def fused(context: LayerContext, *widths: int) -> tuple[Linear, Deinterleave]:
            rows = group.share(key_heads, "key heads of linear attention", sum(widths))
            return Linear(context, hidden_size, rows), Deinterleave(context, key_heads // group.size, widths)

        self.in_proj_qkvz, self.qkvz_order = (
            fused(context, key_dim, key_dim, serves * value_dim, serves * value_dim)
            if layout.fused_qkvz
            else (SlicedLinear(context, hidden_size, {"in_proj_qkv": qkv, "in_proj_z": [values]}), None)
        )
        # These few rows set the decay, whose errors add up from token to token.
        exact = context.with_format(context.weight_format.unconverted())
        self.in_proj_ba, self.ba_order = (
            fused(exact, serves, serves)
            if layout.fused_ba
            else (Linear(exact, hidden_size, {"in_proj_b": self.heads, "in_proj_a": self.heads}), None)
        )
        self.conv1d = CausalConv(context, qkv, taps, bias=False, silu=True)
        self.norm = RMSNorm(context, value_dim, eps)
        self.out_proj = Linear(context, values, hidden_size)
        for layer in (self.in_proj_qkvz, self.in_proj_ba, self.out_proj):
            layer.takes_adapters = not (layout.tiled and 1 < key_heads < value_heads)
        self.widths = [self.conv1d.state_shape[1], len(values.own)]
        self.state_shape = (len(used), key_dim, value_dim)

    def weight_bytes(self, name: str) -> int:
        return 3 * 4 * len(self.key_heads)

    def load(self, weights: Weights, name: str) -> None:
        total, own = self.heads
        a_log, dt_bias = (
            weights.read(f"{name}.{tensor}", (total,))[own.start : own.stop].float()
            for tensor in ("A_log", "dt_bias")
        )
        require_finite(f"{name}.A_log", rate := -a_log.exp())
        require_finite(f"{name}.dt_bias", dt_bias)
        by_head = torch.tensor(self.key_heads, dtype=torch.int32), rate, dt_bias
        self.by_head = tuple(values.to(self.ops.device) for values in by_head)

    def forward(self, x: Tensor, angles: Tensor, batch: Batch) -> Tensor:
        qkvz, ba = self.in_proj_qkvz(x), self.in_proj_ba(x)
        qkv, z = (self.qkvz_order(qkvz) if self.qkvz_order else qkvz).split_with_sizes(self.widths, -1)
        ba = self.ba_order(ba) if self.ba_order else ba
        key_heads, rate, dt_bias = self.by_head
        rule = DeltaRule(key_heads, rate, dt_bias, self.norm.norm)
        return self.out_proj(self.ops.delta_rule(self.conv1d(qkv, batch), z, ba, rule, self.state, batch))

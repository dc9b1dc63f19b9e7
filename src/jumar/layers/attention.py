"""Grouped-query attention over the paged KV cache."""

from dataclasses import replace

from torch import Tensor, nn

from jumar.graphs.guard import TrackedModule
from jumar.layers.base import Layer, LayerContext
from jumar.layers.linear import Linear, fused_linear
from jumar.layers.norm import RMSNorm
from jumar.ops.batch import Batch
from jumar.ops.types import AttentionSpec, CacheSpec, KVCache, ReadRows
from jumar.quantization.shards import Weights, require_finite


class PagedAttention(TrackedModule):
    """Declares a layer's cache and reads it. This is the module that piecewise graphs leave eager."""

    cache: KVCache
    """Set by the worker."""
    is_shared = False
    """Whether later layers call it too, with queries of their own."""

    def __init__(
        self, context: LayerContext, spec: CacheSpec, scale: float, soft_cap: float | None = None
    ) -> None:
        """Where attention looks both ways, a window of n is n positions on each side, as in transformers."""
        super().__init__()
        self.ops = context.ops
        self.causal = context.causal
        if not self.causal:
            window = None if spec.window is None else spec.window + 1
            spec = replace(spec, window=window, frees_blocks=False, plain_softmax=False)
        self.spec = spec
        self.scale = scale
        self.soft_cap = soft_cap

    @property
    def cache_key(self) -> object:
        """Layers with equal keys take turns at one cache. That needs KV which no later step or layer reads."""
        return self if self.causal or self.is_shared else self.spec

    def forward(
        self,
        query: Tensor,
        batch: Batch,
        sinks: Tensor | None = None,
        relative_bias: Tensor | None = None,
        read_rows: ReadRows | None = None,
    ) -> Tensor:
        options = AttentionSpec(self.scale, self.soft_cap, sinks, self.causal, relative_bias, read_rows)
        return self.ops.attention(query, self.cache, batch.for_cache(self.spec), options)


class Sinks(Layer):
    """A learned score for each query head, which joins its softmax."""

    values: Tensor

    def __init__(self, context: LayerContext, num_heads: int) -> None:
        super().__init__(context)
        self.heads = context.group.share(num_heads, "attention heads")

    def weight_bytes(self, name: str) -> int:
        return 4 * len(self.heads.own)

    def load(self, weights: Weights, name: str) -> None:
        total, own = self.heads
        values = weights.read(name, (total,))[own.start : own.stop]
        require_finite(name, values)
        self.values = values.float().to(self.ops.device)


class Attention(nn.Module):
    skips_unread_rows = False
    """Whether only the batch's `read_rows` of its result need be right."""

    def __init__(
        self,
        context: LayerContext,
        hidden_size: int,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm_eps: float | None = None,
        qk_norm_plus_one: bool = False,
        window: int | None = None,
        scale: float | None = None,
        soft_cap: float | None = None,
        sinks: bool = False,
        names: tuple[str, ...] = ("q_proj", "k_proj", "v_proj"),
    ) -> None:
        """`names` are those of the three projections in a checkpoint, or of one that holds them all."""
        super().__init__()
        self.ops = context.ops
        queries = context.group.share(num_heads, "attention heads", head_dim)
        keys = context.group.share(num_kv_heads, "KV heads", head_dim, replicate=True)
        self.qkv_proj = fused_linear(context, hidden_size, names, (queries, keys, keys), qkv_bias)
        self.q_norm, self.k_norm = (
            None if qk_norm_eps is None else RMSNorm(context, head_dim, qk_norm_eps, qk_norm_plus_one)
            for _ in "qk"
        )
        plain = not (soft_cap or sinks)
        spec = CacheSpec(
            len(keys.own) // head_dim,
            head_dim,
            head_dim,
            window,
            frees_blocks=bool(window),
            plain_softmax=plain,
        )
        self.attn = PagedAttention(context, spec, scale or head_dim**-0.5, soft_cap)
        self.sinks = Sinks(context, num_heads) if sinks else None
        self.o_proj = Linear(context, queries, hidden_size, out_bias)

    def forward(self, x: Tensor, angles: Tensor, batch: Batch, relative_bias: Tensor | None = None) -> Tensor:
        query, key, value = self.qkv_proj(x).split_with_sizes(self.qkv_proj.output_sizes, -1)
        q_norm, k_norm = (layer.norm if layer else None for layer in (self.q_norm, self.k_norm))
        rows, batch = batch.read_rows if self.skips_unread_rows else None, batch.for_cache(self.attn.spec)
        query = self.ops.rotate_and_cache(query, key, value, angles, q_norm, k_norm, self.attn.cache, batch)
        attended = self.attn(query, batch, self.sinks.values if self.sinks else None, relative_bias, rows)
        return self.ops.on_rows(self.o_proj, attended, rows, x) if rows else self.o_proj(attended)

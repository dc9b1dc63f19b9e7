"""Multi-head latent attention (MLA). All heads make their keys and values from one small vector a token.

Only that latent and one rotary key are cached. The matrix that would expand them is absorbed: its key half
goes into the query, and its value half is applied to the result. So all heads attend over the same cache, in
prefill as in decode, and each rank holds a whole copy of it.
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from jumar.layers.attention import PagedAttention
from jumar.layers.base import Layer, LayerContext
from jumar.layers.linear import Linear, as_share
from jumar.layers.matrices import load_matrix
from jumar.layers.norm import RMSNorm
from jumar.ops.batch import Batch
from jumar.ops.operators import Operators
from jumar.ops.types import CacheSpec, Latent, Matrix
from jumar.quantization.shards import Shard, Weights

_NORM_EPS = 1e-6  # whatever the model's other norms have


@dataclass(frozen=True)
class MLAShape:
    num_heads: int
    q_lora_rank: int | None
    """None if queries come straight from the input."""
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int


class AbsorbedProjection(Layer):
    """The matrix from the latent to every head's key and value, held as two stacks with a matrix a head.

    They are floats even in a quantized model, as the absorbed key half no longer has a scale for each output.
    """

    keys: Matrix
    values: Matrix
    value_bias: Tensor | None

    def __init__(self, context: LayerContext, shape: MLAShape) -> None:
        super().__init__(context)
        self.shape = shape
        self.head_rows = shape.qk_nope_head_dim + shape.v_head_dim
        self.rows = context.group.share(shape.num_heads, "attention heads", self.head_rows)

    def weight_bytes(self, name: str) -> int:
        return len(self.rows.own) * self.shape.kv_lora_rank * self.context.dtype.itemsize

    def load(self, weights: Weights, name: str) -> None:
        context, shape = self.context, self.shape
        format = context.weight_format.unconverted()
        on_host = replace(context.with_format(format), ops=Operators(torch.device("cpu")))
        shard = Shard.of(name, self.rows, shape.kv_lora_rank)
        weight, bias = format.dequantize(
            *load_matrix(on_host, weights, [shard], as_share(shape.kv_lora_rank))
        )
        by_head = weight.unflatten(0, (-1, self.head_rows))
        self.keys = self._stack(by_head[:, : shape.qk_nope_head_dim].mT)
        self.values = self._stack(by_head[:, shape.qk_nope_head_dim :])
        # A key's bias would add the same to all of a query's scores, which a softmax ignores.
        self.value_bias = None
        if bias is not None:
            own = bias.view(-1, self.head_rows)[:, shape.qk_nope_head_dim :]
            self.value_bias = context.vector(own.contiguous())

    def _stack(self, by_head: Tensor) -> Matrix:
        num_heads, out_features, in_features = by_head.shape
        stack = self.ops.new_matrix(out_features, in_features, self.context.dtype, experts=num_heads)
        for head, rows in enumerate(by_head):
            self.ops.write_matrix(stack.expert(head), 0, rows.contiguous())
        return stack

    def forward(self, x: Tensor, absorb: bool) -> Tensor:
        """Project each head's query to a latent if `absorb`, or else its latent to a value."""
        if absorb:
            return self.ops.linear_by_head(x, self.keys)
        return self.ops.linear_by_head(x, self.values, self.value_bias)


class LatentAttention(nn.Module):
    def __init__(
        self,
        context: LayerContext,
        hidden_size: int,
        shape: MLAShape,
        scale: float,
        *,
        bias: bool = False,
        interleaved: bool = True,
    ) -> None:
        super().__init__()
        self.ops = context.ops
        self.shape = shape
        self.interleaved = interleaved
        share_heads = partial(context.group.share, shape.num_heads, "attention heads")
        self.num_heads = len(share_heads().own)
        queries = share_heads(shape.qk_nope_head_dim + shape.qk_rope_head_dim)
        if shape.q_lora_rank:
            self.q_a_proj = Linear(context, hidden_size, shape.q_lora_rank, bias)
            self.q_a_layernorm = RMSNorm(context, shape.q_lora_rank, _NORM_EPS)
            self.q_b_proj = Linear(context, shape.q_lora_rank, queries)
        else:
            self.q_proj = Linear(context, hidden_size, queries)
        cached_dim = shape.kv_lora_rank + shape.qk_rope_head_dim
        self.kv_a_proj_with_mqa = Linear(context, hidden_size, cached_dim, bias)
        self.kv_a_layernorm = RMSNorm(context, shape.kv_lora_rank, _NORM_EPS)
        self.kv_b_proj = AbsorbedProjection(context, shape)
        self.attn = PagedAttention(context, CacheSpec(1, cached_dim, shape.kv_lora_rank, latent=True), scale)
        self.o_proj = Linear(context, share_heads(shape.v_head_dim), hidden_size, bias)

    def values_per_row(self) -> int:
        """What one row holds at the block's peak: each head's query in three forms, and its result."""
        shape = self.shape
        return self.num_heads * (shape.qk_nope_head_dim + 2 * shape.qk_rope_head_dim + 3 * shape.kv_lora_rank)

    def forward(self, x: Tensor, angles: Tensor, batch: Batch) -> Tensor:
        shape = self.shape
        query = (
            self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))[0]) if shape.q_lora_rank else self.q_proj(x)
        )
        q_nope, q_rope = query.unflatten(-1, (self.num_heads, -1)).split_with_sizes(
            [shape.qk_nope_head_dim, shape.qk_rope_head_dim], -1
        )
        latent, k_rope = self.kv_a_proj_with_mqa(x).split_with_sizes(
            [shape.kv_lora_rank, shape.qk_rope_head_dim], -1
        )
        query = self.ops.rotate_and_cache_latent(
            Latent(self.kv_b_proj(q_nope, absorb=True), q_rope),
            Latent(self.kv_a_layernorm(latent)[0], k_rope),
            angles,
            self.interleaved,
            self.attn.cache,
            batch,
        )
        mixed = self.attn(query, batch).unflatten(-1, (self.num_heads, shape.kv_lora_rank))
        return self.o_proj(self.kv_b_proj(mixed, absorb=False).flatten(1))

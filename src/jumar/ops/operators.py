"""The operators that models are written over, each defined by its plain-torch reference.

A back end subclasses `Operators` and overrides what it can do faster. One test suite holds every override
to the definition here.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from jumar.ops import int8, sampling
from jumar.ops.batch import Batch
from jumar.ops.routing import route_in_groups
from jumar.ops.types import (
    CacheSpec,
    ExpertWeights,
    KVCache,
    Latent,
    Matrix,
    Norm,
    Routing,
    RoutingRule,
    SamplingInputs,
    Scores,
)

_SCORES_AT_ONCE = 2**26


class Operators:
    def __init__(self, device: torch.device, activation_dtype: torch.dtype = torch.float32) -> None:
        self.device = device
        self.activation_dtype = activation_dtype

    def live_rows(self, count: Tensor | None, capacity: int) -> AbstractContextManager[None]:
        """Inside, only the first count[0] rows of a tensor of `capacity` rows matter; None means all.

        A back end may skip the others, and leave anything in their place.
        """
        return nullcontext()

    # Weights

    def new_matrix(
        self, out_features: int, in_features: int, dtype: torch.dtype, experts: int | None = None
    ) -> Matrix:
        """With `experts`, a stack, whose matrices are written one by one through `Matrix.expert`."""
        stack = () if experts is None else (experts,)
        data = torch.empty(*stack, out_features, in_features, dtype=dtype, device=self.device)
        return Matrix(data, out_features, in_features)

    def write_matrix(self, matrix: Matrix, first_row: int, rows: Tensor) -> None:
        """Fill some of a matrix from host memory, so that loading never holds a second copy of it all."""
        matrix.data[first_row : first_row + len(rows)].copy_(rows)

    def finish_matrix(self, matrix: Matrix) -> Matrix:
        """A written matrix in its fastest form for `linear`, which is then all that can read it."""
        return matrix

    def finish_experts(self, stacks: ExpertWeights) -> ExpertWeights:
        """The same, for `experts`."""
        return stacks

    def quantize_rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """In host memory: the rows in int8, and for each the scale that took its largest magnitude to 127."""
        scale = rows.float().abs().amax(-1) / 127
        return (rows.float() / torch.where(scale > 0, scale, 1).unsqueeze(-1)).round().to(torch.int8), scale

    # The KV cache

    def cache_bytes_per_token(self, spec: CacheSpec, dtype: torch.dtype) -> int:
        return spec.num_kv_heads * (spec.head_dim + spec.stored_v_head_dim) * dtype.itemsize

    def new_cache(self, spec: CacheSpec, num_blocks: int, block_size: int, dtype: torch.dtype) -> KVCache:
        # Padding rows write to one spare slot at the end, as skipping them would take a mask.
        data = tuple(
            torch.zeros(
                num_blocks * block_size + 1, spec.num_kv_heads, width, dtype=dtype, device=self.device
            )
            for width in (spec.head_dim, spec.stored_v_head_dim)
            if width
        )
        return KVCache(data, spec, num_blocks, block_size)

    def fill_block(self, cache: KVCache, block: int, value: float) -> None:
        for part in cache.data:
            part[block * cache.block_size : (block + 1) * cache.block_size].fill_(value)

    def read_blocks(self, cache: KVCache, blocks: list[int]) -> Tensor:
        """[blocks, block_size, heads, head_dim + stored_v_head_dim], on the host."""
        size = cache.block_size
        parts = [torch.stack([part[b * size : (b + 1) * size] for b in blocks]) for part in cache.data]
        return torch.cat(parts, -1).cpu()

    def clear_cache(self, cache: KVCache) -> None:
        for part in cache.data:
            part.zero_()

    # The forward pass

    def embed(self, ids: Tensor, matrix: Matrix, first_id: int = 0) -> Tensor:
        """Rows of a matrix that starts at `first_id`. An id outside it gives zeros."""
        index = ids.long() - first_id
        inside = (index >= 0) & (index < matrix.out_features)
        rows = F.embedding(index * inside, matrix.data).to(self.activation_dtype)
        if matrix.scaling:
            rows = rows * F.embedding(index * inside, matrix.scaling.scale.view(-1, 1)).to(rows.dtype)
        return rows.masked_fill(~inside.unsqueeze(-1), 0)

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if matrix.scaling is None:
            return F.linear(x, matrix.data.to(x.dtype), bias)
        out = int8.linear(x, matrix.data, matrix.scaling)
        return out if bias is None else out + bias

    def linear_by_head(self, x: Tensor, stack: Matrix, bias: Tensor | None = None) -> Tensor:
        """Each head of [rows, heads, in_features] by its own float matrix. `bias` is [heads, out_features]."""
        out = (x.transpose(0, 1) @ stack.data.to(x.dtype).mT).transpose(0, 1)
        return out if bias is None else out + bias

    def route_in_groups(self, logits: Tensor, rule: RoutingRule) -> Routing:
        return route_in_groups(logits, rule)

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> Routing:
        """Each row's best experts, best first, with their share of a softmax over all experts or these."""
        weights, experts = logits.float().softmax(-1).topk(top_k)
        return Routing(weights / weights.sum(-1, keepdim=True) if renormalize else weights, experts.int())

    def experts(self, x: Tensor, routing: Routing, stacks: ExpertWeights) -> Tensor:
        """The weighted sum of the gated MLPs that each row chose. Another rank's experts add nothing.

        This form gives every row to every expert, which is slow, but has fixed shapes.
        """
        total = torch.zeros_like(x)
        for index in range(len(stacks.down.data)):
            biases = [
                None if bias is None else bias[index] for bias in (stacks.gate_up_bias, stacks.down_bias)
            ]
            inner = self.silu_mul(self.linear(x, stacks.gate_up.expert(index), biases[0]))
            weight = (routing.weights * (routing.experts == stacks.first + index)).sum(-1, keepdim=True)
            result = self.linear(inner, stacks.down.expert(index), biases[1]) * weight.to(x.dtype)
            total = total + torch.where(weight != 0, result, 0)
        return total

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def join(self, x: Tensor, y: Tensor) -> Tensor:
        """Rows side by side."""
        return torch.cat([x, y], -1)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        wide = x.float()
        out = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)).to(x.dtype) * norm.weight
        return out if norm.bias is None else out + norm.bias

    def add_rms_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """The norm of the sum, and the sum."""
        total = x + residual
        return self.rms_norm(total, norm), total

    def silu_mul(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, -1)
        return F.silu(gate) * value

    def take_rows(self, x: Tensor, index: Tensor) -> Tensor:
        return x.index_select(0, index)

    def replace_rows(self, x: Tensor, mask: Tensor, replacements: Tensor) -> Tensor:
        """x with replacements[r] wherever mask[r] is not 0. x itself may be overwritten."""
        return torch.where(mask.unsqueeze(-1) != 0, replacements, x)

    def rotary_angles(self, positions: Tensor, frequencies: Tensor, axes: Tensor, scale: float) -> Tensor:
        """[rows, 2 * pairs]: cosines, then sines. Pair i turns with axis axes[i] of the positions."""
        angles = torch.atleast_2d(positions).index_select(0, axes).T.float() * frequencies
        return torch.cat([angles.cos(), angles.sin()], -1) * scale

    def rotate_and_cache(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        angles: Tensor,
        query_norm: Norm | None,
        key_norm: Norm | None,
        cache: KVCache,
        batch: Batch,
    ) -> Tensor:
        """Normalize and rotate each head of query and key, cache key and value, and return the query.

        All are [rows, heads * width]. In a head, values i and i + pairs turn together.
        """
        spec = cache.spec

        def heads(x: Tensor, norm: Norm | None) -> Tensor:
            x = x.unflatten(-1, (-1, spec.head_dim))
            return x if norm is None else self.rms_norm(x, norm)

        query, key = self._rotate(heads(query, query_norm), heads(key, key_norm), angles)
        self._write_cache(key, value.unflatten(-1, (spec.num_kv_heads, -1)), cache, batch)
        return query.flatten(1)

    def rotate_and_cache_latent(
        self, query: Latent, key: Latent, angles: Tensor, interleaved: bool, cache: KVCache, batch: Batch
    ) -> Tensor:
        """Join each head's staying part and its rotated one, cache the key, and return [rows, heads * width].

        If `interleaved`, values 2i and 2i + 1 turn together, and come out as values i and i + pairs.
        """
        turning = [query.rope, key.rope.unsqueeze(1)]
        if interleaved:
            turning = [torch.cat([x[..., ::2], x[..., 1::2]], -1) for x in turning]
        turned_query, turned_key = self._rotate(turning[0], turning[1], angles)
        whole_key = torch.cat([key.nope.unsqueeze(1), turned_key], -1)
        self._write_cache(whole_key, whole_key, cache, batch)
        return torch.cat([query.nope, turned_query], -1).flatten(1)

    def _rotate(self, query: Tensor, key: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = angles.unsqueeze(1).chunk(2, -1)
        pairs = cos.shape[-1]

        def turn(x: Tensor) -> Tensor:
            first, second, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(x.dtype)

        return turn(query), turn(key)

    def _write_cache(self, key: Tensor, value: Tensor, cache: KVCache, batch: Batch) -> None:
        slots = batch.slots.long() % len(cache.data[0])
        for part, rows in zip(cache.data, (key, value), strict=False):  # a latent cache has one part
            # fp16 saturates, as an infinity would reach the rows that give it no weight.
            rows = rows.float().clamp(-65504, 65504) if part.dtype == torch.float16 else rows
            part.index_copy_(0, slots, rows.to(part.dtype))

    def attention(self, query: Tensor, cache: KVCache, batch: Batch, scale: float) -> Tensor:
        """Causal attention of each sequence's rows over its cached positions; zeros for padding rows.

        This form takes its lengths from the host, so it runs between graphs and not inside one.
        """
        spec, size = cache.spec, cache.block_size
        heads = query.unflatten(-1, (spec.num_kv_heads, -1, spec.head_dim)).float()
        out = heads.new_zeros(*heads.shape[:-1], spec.v_head_dim)
        row = 0
        for s, (count, length) in enumerate(zip(batch.host.query_lengths, batch.host.lengths, strict=True)):
            positions = torch.arange(length, device=query.device)
            slots = batch.block_tables[s][positions // size] * size + positions % size
            keys = cache.data[0][slots].float()
            values = keys[..., : spec.v_head_dim] if spec.latent else cache.data[1][slots].float()
            step = max(1, _SCORES_AT_ONCE // max(1, spec.num_kv_heads * heads.shape[2] * length))
            for first in range(length - count, length, step):
                distance = positions[first : first + step, None] - positions
                hidden = (distance < 0) | (distance >= (spec.window or length))
                own, row = slice(row, row + len(distance)), row + len(distance)
                scores = torch.einsum("qhgd,khd->hgqk", heads[own], keys) * scale
                weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
                out[own] = torch.einsum("hgqk,khd->qhgd", weights, values)
        return out.flatten(1).to(query.dtype)

    # Choosing tokens

    def mask_logits(self, logits: Tensor, allowed: Tensor) -> Tensor:
        """-inf for token t unless bit t % 32 of the row's int32 t // 32 is set. `logits` may be overwritten."""
        bits = allowed.unsqueeze(-1) >> torch.arange(32, dtype=torch.int32, device=allowed.device) & 1
        return logits.masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)

    def sample(self, logits: Tensor, inputs: SamplingInputs) -> Tensor:
        """One int32 token a row, or `NO_TOKEN` for a row with NaN, +inf or nothing but -inf."""
        return sampling.sample(logits.float(), inputs)

    def score(self, logits: Tensor, tokens: Tensor, k: int) -> Scores:
        """The logprob of one given token a row, and the k best. A back end chooses the order of ties."""
        logits = logits.float()
        logprobs, index = logits.log_softmax(-1), tokens.long().unsqueeze(-1)
        top = logits.topk(k).indices  # two different logits may round to one logprob
        rank = (logits > logits.gather(-1, index)).sum(-1) + 1
        return Scores(logprobs.gather(-1, index).squeeze(-1), rank, top, logprobs.gather(-1, top))

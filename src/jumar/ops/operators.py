"""The operators that models are written over, each defined by its plain-torch reference.

A back end subclasses `Operators` and overrides what it can do faster. One test suite holds every override
to the definition here.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from jumar.ops import int8, penalties, recurrent, sampling
from jumar.ops.batch import Batch
from jumar.ops.recurrent import Convolution, DeltaRule
from jumar.ops.types import (
    NO_TOKEN,
    SILU,
    Activation,
    AttentionSpec,
    CacheSpec,
    DynamicInt8,
    ExpertWeights,
    KVCache,
    Latent,
    LowRank,
    Matrix,
    Norm,
    PenaltyInputs,
    ReadRows,
    Routing,
    RoutingRule,
    SamplingInputs,
    Scores,
)

_SCORES_AT_ONCE = 2**26


def finite(x: Tensor) -> Tensor:
    """`x.nan_to_num()`, which not every device has."""
    most = torch.finfo(x.dtype).max
    return x.masked_fill(x != x, 0).clamp(-most, most)


def softmax_weights(scores: Tensor, masked: Tensor, options: AttentionSpec) -> Tensor:
    """Attention's weights, from scaled scores [KV heads, group, queries, keys]."""
    if options.soft_cap:
        scores = (scores / options.soft_cap).tanh() * options.soft_cap
    scores = scores.masked_fill(masked, -torch.inf)
    if options.sinks is None:
        return scores.softmax(-1)
    sinks = options.sinks.view(*scores.shape[:2], 1, 1).expand(*scores.shape[:3], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


def _cache_parts(spec: CacheSpec, dtype: torch.dtype) -> list[tuple[int, torch.dtype]]:
    """The width and type of each tensor of a cache: keys, then any values. In int8, its scales follow each."""
    scales = [(1, torch.float32)] if dtype == torch.int8 else []
    return [
        part for dim in (spec.head_dim, spec.stored_v_head_dim) if dim for part in [(dim, dtype), *scales]
    ]


def _scaled(parts: list[Tensor]) -> list[Tensor]:
    """The keys and any values that these rows of a cache's tensors stand for."""
    return [parts[0] * parts[1], parts[2] * parts[3]] if parts[0].dtype == torch.int8 else parts


class Operators:
    """The reference operators, which run on any device that torch supports."""

    widest_float: ClassVar[type[np.floating[Any]]] = np.float32
    """What penalties are given and summed in."""
    draws_after_step: ClassVar[bool] = False
    """Whether a step ends in `greedy`, and only its rows with a temperature then go through `sample`.

    That suits a back end whose `sample` costs as much for a greedy row as for any other.
    """
    takes_fp32_norms: ClassVar[bool] = True
    """Whether a norm's weight may be fp32 while the activations have 16 bits."""

    def __init__(self, device: torch.device, activation_dtype: torch.dtype = torch.float32) -> None:
        self.device = device
        self.activation_dtype = activation_dtype

    def live_rows(self, count: Tensor | None, capacity: int) -> AbstractContextManager[None]:
        """Marks as padding all but the first count[0] rows of tensors of `capacity` rows; None marks none.

        Inside the context, a back end may skip padding rows, and leave anything in their place.
        """
        return nullcontext()

    def on_rows(
        self, function: Callable[[Tensor], Tensor], x: Tensor, rows: ReadRows, rest: Tensor
    ) -> Tensor:
        """function(x), which treats each row by itself. A back end may copy all but `rows` from `rest` instead."""
        return function(x)

    def input_dtype(self, stored: torch.dtype) -> torch.dtype:
        """The type in which activations meet float weights, or a KV cache, of this type. Sums are fp32."""
        return self.activation_dtype

    # Weights

    def new_matrix(
        self, out_features: int, in_features: int, dtype: torch.dtype, experts: int | None = None
    ) -> Matrix:
        """An unwritten matrix, or with `experts` a stack, which is written through `Matrix.expert`."""
        stack = () if experts is None else (experts,)
        data = torch.empty(*stack, out_features, in_features, dtype=dtype, device=self.device)
        return Matrix(data, out_features, in_features)

    def write_matrix(self, matrix: Matrix, first_row: int, rows: Tensor) -> None:
        """Fill some of a matrix from host memory, so that loading never holds a second copy of it all."""
        matrix.data[first_row : first_row + len(rows)].copy_(rows)

    def finish_matrix(self, matrix: Matrix) -> Matrix:
        """Convert a written matrix to its fastest layout. After that, only `linear` can read it."""
        return matrix

    def finish_tied(self, matrix: Matrix) -> Matrix:
        """Like `finish_matrix`, for an output head that `embed` reads too."""
        return matrix

    def finish_experts(self, stacks: ExpertWeights) -> ExpertWeights:
        """Like `finish_matrix`, for the stacks that `experts` reads."""
        return stacks

    def quantize_rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Quantize rows to int8 on the host. Also returns the scales, which take each row's peak to 127."""
        scale = rows.float().abs().amax(-1) / 127
        return (rows.float() / torch.where(scale > 0, scale, 1).unsqueeze(-1)).round().to(torch.int8), scale

    @property
    def rotates_int8(self) -> bool:
        """Whether to rotate weights that are converted to int8, as eight-bit inputs are faster than wider ones."""
        return False

    def quantize_rotated_rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The same, for a matrix whose scaling is `rotated`."""
        return self.quantize_rows(int8.hadamard(rows))

    def new_low_rank(
        self, slots: int, max_rank: int, in_features: int, widths: Sequence[int], dtype: torch.dtype
    ) -> LowRank:
        """Slots that add nothing until they are written."""
        # All slots and parts make one pair of matrices. B is zero outside each part's own outputs.
        owners = torch.arange(slots, dtype=torch.int32, device="cpu").repeat_interleave(
            len(widths) * max_rank
        )
        a = torch.zeros(len(owners), in_features, dtype=dtype, device=self.device)
        b = torch.zeros(len(owners), sum(widths), dtype=dtype, device=self.device)
        return LowRank((a, b, owners.to(self.device)), max_rank, in_features, tuple(widths))

    def write_low_rank(self, weights: LowRank, slot: int, part: int, a: Tensor, b: Tensor) -> None:
        """Replace one part of a slot in place, from host memory. A is [rank, in] and B [out, rank]; rank may be 0."""
        (all_a, all_b, _), max_rank, _, widths = weights
        first, spare = (slot * len(widths) + part) * max_rank, max_rank - len(a)
        around = sum(widths[:part]), sum(widths[part + 1 :])
        all_a[first : first + max_rank].copy_(F.pad(a.to(all_a.dtype), (0, 0, 0, spare)))
        all_b[first : first + max_rank].copy_(F.pad(b.to(all_b.dtype).T, (*around, 0, spare)).contiguous())

    # The KV cache

    def cache_bytes_per_token(self, spec: CacheSpec, dtype: torch.dtype) -> int:
        return spec.num_kv_heads * sum(dim * kind.itemsize for dim, kind in _cache_parts(spec, dtype))

    def most_cache_slots(self, spec: CacheSpec) -> int:
        return 2**31 - 1  # slots are int32

    def new_states(self, slots: int, shape: tuple[int, ...]) -> Tensor:
        """One recurrent layer's states."""
        return torch.zeros(slots, *shape, dtype=torch.float32, device=self.device)

    def new_cache(self, spec: CacheSpec, num_blocks: int, block_size: int, dtype: torch.dtype) -> KVCache:
        # Padding rows write to one spare slot at the end, as skipping them would take a mask.
        data = tuple(
            torch.zeros(num_blocks * block_size + 1, spec.num_kv_heads, dim, dtype=kind, device=self.device)
            for dim, kind in _cache_parts(spec, dtype)
        )
        return KVCache(data, spec, num_blocks, block_size)

    def fill_block(self, cache: KVCache, block: int, value: float) -> None:
        for part in cache.data:  # in int8, levels of one leave the value to the scales
            fill = 1 if part.dtype == torch.int8 else value
            part[block * cache.block_size : (block + 1) * cache.block_size].fill_(fill)

    def read_blocks(self, cache: KVCache, blocks: list[int]) -> Tensor:
        """A host copy of some blocks: [blocks, block_size, num_kv_heads, head_dim + stored_v_head_dim].

        An int8 cache gives fp32, with its keys still rotated.
        """
        size = cache.block_size
        parts = [torch.stack([part[b * size : (b + 1) * size] for b in blocks]) for part in cache.data]
        return torch.cat(_scaled(parts), -1).cpu()

    def clear_cache(self, cache: KVCache) -> None:
        for part in cache.data:
            part.zero_()

    # The forward pass

    def embed(self, ids: Tensor, matrix: Matrix, first_id: int = 0) -> Tensor:
        """Look up rows in a table that starts at `first_id`. An id outside it gives zeros."""
        index = ids.long() - first_id
        inside = (index >= 0) & (index < matrix.out_features)
        rows = F.embedding(index * inside, matrix.data).to(self.activation_dtype)
        if matrix.scaling:
            rows = rows * F.embedding(index * inside, matrix.scaling.scale.view(-1, 1)).to(rows.dtype)
        if isinstance(matrix.scaling, DynamicInt8) and matrix.scaling.rotated:
            rows = int8.hadamard(rows).to(rows.dtype)
        return rows.masked_fill(~inside.unsqueeze(-1), 0)

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if matrix.scaling is None:
            return F.linear(x, matrix.data.to(x.dtype), bias)
        out = int8.linear(x, matrix.data, matrix.scaling)
        return out if bias is None else out + bias

    def linear_by_head(self, x: Tensor, stack: Matrix, bias: Tensor | None = None) -> Tensor:
        """Multiply each head of [rows, heads, in] by its own float matrix. `bias` is [heads, out]."""
        out = (x.transpose(0, 1) @ stack.data.to(x.dtype).mT).transpose(0, 1)
        return out if bias is None else out + bias

    def add_low_rank(self, out: Tensor, x: Tensor, weights: LowRank, slots: Tensor) -> Tensor:
        """LoRA: out + B A x, with the A and B of each row's slot, or none for -1. `out` may be overwritten.

        This form multiplies each row by every slot and masks the others', so its shapes are fixed.
        """
        a, b, owners = weights.data
        shrunk = F.linear(x, a.to(x.dtype)).masked_fill(slots.unsqueeze(-1) != owners, 0)
        return out.addmm_(shrunk, b.to(x.dtype))

    def route_in_groups(self, logits: Tensor, rule: RoutingRule) -> Routing:
        """Grouped top-k routing. Every shape is fixed, and nothing is read on the host."""
        wide = finite(logits.float())  # padding rows must choose experts that exist
        scores = wide.sigmoid() if rule.sigmoid else wide.softmax(-1)
        choice_scores = scores if rule.bias is None else scores + rule.bias
        if rule.topk_groups < rule.num_groups:
            grouped = choice_scores.unflatten(-1, (rule.num_groups, -1))
            counted = 1 if rule.bias is None else min(2, grouped.shape[-1])
            group_scores = grouped.topk(counted).values.sum(-1)
            best = group_scores.topk(rule.topk_groups).indices.unsqueeze(-2)
            others = torch.arange(rule.num_groups, device=best.device).unsqueeze(-1) != best
            choice_scores = grouped.masked_fill(others.all(-1, keepdim=True), -torch.inf).flatten(-2)
        experts = choice_scores.topk(rule.top_k).indices
        weights = scores.gather(-1, experts)
        if rule.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)  # all sigmoids may underflow
        return Routing(weights * rule.scale, experts.int())

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> Routing:
        """Each row's top-k experts, best first, weighted by a softmax over all experts or over those k."""
        weights, experts = logits.float().softmax(-1).topk(top_k)
        return Routing(weights / weights.sum(-1, keepdim=True) if renormalize else weights, experts.int())

    def scale_routing(self, routing: Routing, scales: Tensor) -> Routing:
        """Multiply each choice's weight by its expert's entry of the fp32 `scales`."""
        chosen = scales.index_select(0, routing.experts.flatten()).view(routing.experts.shape)
        return Routing(routing.weights * chosen, routing.experts)

    def experts(self, x: Tensor, routing: Routing, stacks: ExpertWeights) -> Tensor:
        """The weighted sum of the gated MLPs that each row chose. Another rank's experts add nothing.

        This form gives every row to every expert, which is slow, but has fixed shapes.
        """
        total = torch.zeros_like(x)
        for index in range(len(stacks.down.data)):
            biases = [
                None if bias is None else bias[index] for bias in (stacks.gate_up_bias, stacks.down_bias)
            ]
            inner = self.act_mul(self.linear(x, stacks.gate_up.expert(index), biases[0]), stacks.activation)
            weight = (routing.weights * (routing.experts == stacks.first + index)).sum(-1, keepdim=True)
            result = self.linear(inner, stacks.down.expert(index), biases[1]) * weight.to(x.dtype)
            total = total + torch.where(weight != 0, result, 0)
        return total

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def join(self, x: Tensor, y: Tensor) -> Tensor:
        """Concatenate along the last axis."""
        return torch.cat([x, y], -1)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        wide = x.float()
        out = (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)).to(x.dtype) * norm.weight
        return (out if norm.bias is None else out + norm.bias).to(x.dtype)

    def add_rms_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """The norm of the sum, and the sum."""
        total = x + residual
        return self.rms_norm(total, norm), total

    def layer_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """LayerNorm of x, or of its sum with `residual`."""
        return F.layer_norm(x if residual is None else x + residual, x.shape[-1:], *norm)

    def gelu(self, x: Tensor, tanh: bool = False) -> Tensor:
        """GELU, or its approximation by tanh. x itself may be overwritten."""
        return F.gelu(x, approximate="tanh" if tanh else "none")

    def silu_mul(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, -1)
        return F.silu(gate) * value

    def act_mul(self, x: Tensor, activation: Activation) -> Tensor:
        """The gated activation of rows of gates and values. For SiLU it is `silu_mul`."""
        if activation == SILU:
            return self.silu_mul(x)
        function, alpha, limit, interleaved = activation
        gate, value = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        if function != "clamped_swiglu":
            return F.gelu(gate, approximate="tanh" if function == "gelu_tanh" else "none") * value
        gate = gate.clamp(max=limit)
        return gate * (gate * alpha).sigmoid() * (value.clamp(-limit, limit) + 1)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """cap * tanh(x / cap). x itself may be overwritten."""
        return ((x.float() / cap).tanh() * cap).to(x.dtype)

    def take_rows(self, x: Tensor, index: Tensor) -> Tensor:
        return x.index_select(0, index)

    def add_rows(self, totals: Tensor, index: Tensor, x: Tensor, weights: Tensor) -> None:
        """Add weights[r] * x[r] to totals[index[r]], in fp32. A CPU adds the rows in order."""
        totals.index_add_(0, index, x.float() * weights.unsqueeze(1))

    def replace_rows(self, x: Tensor, mask: Tensor, replacements: Tensor) -> Tensor:
        """x with replacements[r] wherever mask[r] is not 0. x itself may be overwritten."""
        return torch.where(mask.unsqueeze(-1) != 0, replacements, x)

    def rotary_angles(self, positions: Tensor, frequencies: Tensor, axes: Tensor, scale: float) -> Tensor:
        """RoPE cosines, then sines: [rows, 2 * pairs]. Pair i reads axis axes[i] of the positions."""
        angles = torch.atleast_2d(positions.int()).index_select(0, axes).T.float() * frequencies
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

        All are [rows, heads * head_dim]. In a head, values i and i + pairs rotate together.
        """
        spec = cache.spec

        def heads(x: Tensor, norm: Norm | None) -> Tensor:
            x = x.unflatten(-1, (-1, spec.head_dim))
            return x if norm is None else self.rms_norm(x, norm)

        query, key = self._rotate(heads(query, query_norm), heads(key, key_norm), angles)
        self._write_cache(key, value.unflatten(-1, (spec.num_kv_heads, -1)), cache, batch)
        return query.flatten(1)

    def rotate_query(self, query: Tensor, angles: Tensor, norm: Norm | None, head_dim: int) -> Tensor:
        """What `rotate_and_cache` returns, for a layer that reads another's cache."""
        heads = query.unflatten(-1, (-1, head_dim))
        heads = heads if norm is None else self.rms_norm(heads, norm)
        return self._rotate(heads, heads[:, :1], angles)[0].flatten(1)

    def rotate_and_cache_latent(
        self, query: Latent, key: Latent, angles: Tensor, interleaved: bool, cache: KVCache, batch: Batch
    ) -> Tensor:
        """For MLA: rotate the rope parts, cache the key, and return the query as [rows, heads * head_dim].

        If `interleaved`, values 2i and 2i + 1 rotate together, and come out as values i and i + pairs.
        """
        rope = [query.rope, key.rope.unsqueeze(1)]
        if interleaved:
            rope = [torch.cat([x[..., ::2], x[..., 1::2]], -1) for x in rope]
        rotated_query, rotated_key = self._rotate(rope[0], rope[1], angles)
        whole_key = torch.cat([key.nope.unsqueeze(1), rotated_key], -1)
        self._write_cache(whole_key, whole_key, cache, batch)
        return torch.cat([query.nope, rotated_query], -1).flatten(1)

    def _rotate(self, query: Tensor, key: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = angles.unsqueeze(1).chunk(2, -1)
        pairs = cos.shape[-1]

        def rotate(x: Tensor) -> Tensor:
            first, second, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(x.dtype)

        return rotate(query), rotate(key)

    def _write_cache(self, key: Tensor, value: Tensor, cache: KVCache, batch: Batch) -> None:
        slots = batch.slots.long() % len(cache.data[0])
        parts = [key, value]
        if cache.data[0].dtype == torch.int8:
            parts = [*int8.quantize_heads(int8.hadamard_heads(key)), *int8.quantize_heads(value)]
        for part, rows in zip(cache.data, parts, strict=False):  # a latent cache has one part
            # fp16 saturates, as an infinity would reach the rows that give it no weight.
            rows = rows.float().clamp(-65504, 65504) if part.dtype == torch.float16 else rows
            part.index_copy_(0, slots, rows.to(part.dtype))

    def attention(self, query: Tensor, cache: KVCache, batch: Batch, options: AttentionSpec) -> Tensor:
        """Attention of each sequence's rows over its cached positions; zeros for padding rows.

        This form takes its lengths from the host, so it runs between graphs and not inside one.
        """
        spec, size = cache.spec, cache.block_size
        heads = query.unflatten(-1, (spec.num_kv_heads, -1, spec.head_dim)).float()
        if cache.data[0].dtype == torch.int8:
            heads = int8.hadamard_heads(heads)
        out = heads.new_zeros(*heads.shape[:-1], spec.v_head_dim)
        row = 0
        for s, (count, length) in enumerate(zip(batch.host.query_lengths, batch.host.lengths, strict=True)):
            start = max(0, length - count + 1 - (spec.window or length)) // size * size
            positions = torch.arange(start, length, device=query.device)
            blocks = batch.block_tables[s, start // size : -(-length // size), None]
            slots = (blocks * size + (positions[:size] - start)).flatten()[: length - start]
            keys, *stored = _scaled([part[slots] for part in cache.data])
            keys = keys.float()
            values = keys[..., : spec.v_head_dim] if spec.latent else stored[0].float()
            step = max(1, _SCORES_AT_ONCE // max(1, spec.num_kv_heads * heads.shape[2] * length))
            for first in range(length - count - start, length - start, step):
                distance = positions[first : first + step, None] - positions
                masked = distance >= (spec.window or length)
                masked |= distance <= -(1 if options.causal else spec.window or length)
                own, row = slice(row, row + len(distance)), row + len(distance)
                scores = torch.einsum("qhgd,khd->hgqk", heads[own], keys) * options.scale
                if options.relative_bias is not None:
                    index = options.reach - distance.clamp(-options.reach, options.reach)
                    scores += options.relative_bias.index_select(1, index.flatten()).view(scores.shape)
                weights = softmax_weights(scores, masked, options)
                out[own] = torch.einsum("hgqk,khd->qhgd", weights, values)
        return out.flatten(1).to(query.dtype)

    # Recurrent layers, and their gates. The order of the values within a slot of state is the back end's own.

    def mul(self, x: Tensor, y: Tensor, sigmoid: bool = False) -> Tensor:
        """x times y, or times its sigmoid. y has x's shape, or one column."""
        return x * (y.sigmoid() if sigmoid else y)

    def take_columns(self, x: Tensor, index: Tensor) -> Tensor:
        return x.index_select(1, index)

    def causal_conv(self, x: Tensor, conv: Convolution, state: Tensor, batch: Batch) -> Tensor:
        """Convolve each channel of x over its sequence's rows; zeros for padding rows."""
        return recurrent.causal_conv(x, conv, state, batch)

    def delta_rule(
        self, qkv: Tensor, z: Tensor, ba: Tensor, rule: DeltaRule, state: Tensor, batch: Batch
    ) -> Tensor:
        """The gated delta rule, in z's shape; zeros for padding rows.

        A row of qkv is all heads' queries, then their keys, then their values. One of ba is all b, then all a.
        """
        return recurrent.delta_rule(qkv, z, ba, rule, state, batch)

    # Sampling

    def new_table(self, rows: int, columns: int) -> Tensor:
        """An unwritten fp32 table, for `penalize`."""
        return torch.empty(rows, columns, dtype=torch.float32, device=self.device)

    def clear_row(self, table: Tensor, row: int) -> None:
        table[row].zero_()

    def add_at(self, table: Tensor, rows: Tensor, columns: Tensor, amounts: Tensor) -> None:
        """Add amounts[i] to table[rows[i], columns[i]]. A place may come more than once."""
        table.view(-1).index_add_(0, rows.long() * table.shape[1] + columns, amounts)

    def penalize(self, logits: Tensor, table: Tensor, inputs: PenaltyInputs) -> Tensor:
        """The logits in fp32, after biases, penalties and `min_tokens`. `logits` may be overwritten."""
        return penalties.penalize(logits.float(), table, inputs)

    def mask_logits(self, logits: Tensor, allowed: Tensor) -> Tensor:
        """Ban token t unless bit t % 32 of the row's int32 t // 32 is set. `logits` may be overwritten."""
        bits = allowed.unsqueeze(-1) >> torch.arange(32, dtype=torch.int32, device=allowed.device) & 1
        return logits.masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)

    def sample(self, logits: Tensor, inputs: SamplingInputs) -> Tensor:
        """One int32 token a row, or `NO_TOKEN` for a row with NaN, +inf or nothing but -inf."""
        return sampling.sample(logits.float(), inputs)

    def greedy(self, logits: Tensor) -> Tensor:
        """The same at a temperature of 0."""
        return sampling.greedy(logits)

    def as_float(self, logits: Tensor) -> Tensor:
        return logits.float()

    def take_tokens(self, tokens: Tensor, rows: Tensor) -> Tensor:
        """Those rows' tokens, with 0 in place of `NO_TOKEN`, which has no logit."""
        return tokens.index_select(0, rows).clamp(min=0)

    def put_tokens(self, tokens: Tensor, rows: Tensor, new: Tensor, keep_broken: bool = False) -> None:
        """Overwrite those rows' tokens. With `keep_broken`, `NO_TOKEN` stays."""
        if keep_broken:
            new = new.masked_fill(tokens.index_select(0, rows) == NO_TOKEN, NO_TOKEN)
        tokens.index_copy_(0, rows.long(), new)

    def score(self, logits: Tensor, tokens: Tensor, k: int) -> Scores:
        """The logprob of one given token a row, and the k best. A back end chooses the order of ties."""
        logits = logits.float()
        logprobs, index = logits.log_softmax(-1), tokens.long().unsqueeze(-1)
        top = logits.topk(k).indices  # two different logits may round to one logprob
        rank = (logits > logits.gather(-1, index)).sum(-1) + 1
        return Scores(logprobs.gather(-1, index).squeeze(-1), rank, top, logprobs.gather(-1, top))

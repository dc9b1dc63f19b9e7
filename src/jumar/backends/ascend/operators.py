"""Each operator as torch_npu's fused call, within its documented limits, and otherwise in plain torch."""

from functools import reduce

import torch
import torch_npu
from torch import Tensor

from jumar.backends.ascend import experts, int4
from jumar.backends.ascend.attention import FusedPaging, TiledPaging
from jumar.backends.ascend.chips import NO_SOFTMAX_OPTIONS, Chip, ChipOperators
from jumar.backends.ascend.graphs import Tasks
from jumar.backends.ascend.matrices import Packed, int8_obstacle, int8_product, pack_int8, tiled
from jumar.backends.ascend.sampling import exponential_noise
from jumar.logs import log
from jumar.ops import int8, sampling
from jumar.ops.batch import Batch
from jumar.ops.packed import MixedMatrix, PackedMatrix, PackedRows, Plane
from jumar.ops.types import (
    AttentionSpec,
    CacheSpec,
    ExpertWeights,
    KVCache,
    Matrix,
    Norm,
    Routing,
    SamplingInputs,
    Scores,
)

_EXACT_SPAN = 2**24 // (128 * 128)


def _product_in_spans(levels: Tensor, weight: Tensor) -> Tensor:
    """Floats sum a span of eight-bit products exactly, and integers sum the spans."""
    spans = zip(levels.split(_EXACT_SPAN, -1), weight.split(_EXACT_SPAN, -1), strict=True)
    return reduce(torch.add, ((x @ w.float().T).int() for x, w in spans))


class PlainOperators(ChipOperators):
    """The reference operators without float64, which an NPU cannot multiply, and without shifts."""

    def write_packed(self, matrix: PackedMatrix, first_row: int, rows: PackedRows) -> None:
        if [plane[1:] for plane in rows.planes] != [(4, 1)]:
            rows = rows._replace(planes=(Plane.pack(rows.codes(), 4),))  # here, on the host
        super().write_packed(matrix, first_row, rows)

    def _weights_of(self, matrix: PackedMatrix, rows: slice | Tensor) -> Tensor:
        return int4.weights_of(matrix, rows)

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if matrix.scaling is None:
            return super().linear(x, matrix, bias)
        out = int8.linear(x, matrix.data, matrix.scaling, _product_in_spans)
        return out if bias is None else out + bias


class Fallbacks:
    """Warns once of each operator that falls back to plain torch, and why."""

    def __init__(self, aloud: bool) -> None:
        self._aloud = aloud
        self._said: set[tuple[str, str]] = set()

    def fused(self, operator: str, obstacle: str | None) -> bool:
        if obstacle and self._aloud and (operator, obstacle) not in self._said:
            self._said.add((operator, obstacle))
            log.warning("Plain torch, which is slower, stands in for %s: %s.", operator, obstacle)
        return not obstacle


def _is_paged(cache: KVCache) -> bool:
    """Whether the cache has the chip's layout, and not the reference's."""
    return cache.data[0].dim() == 4


class AscendOperators(PlainOperators):
    draws_after_step = True
    takes_fp32_norms = False

    def __init__(
        self, device: torch.device, dtype: torch.dtype, chip: Chip, tasks: Tasks, fallbacks: Fallbacks
    ) -> None:
        super().__init__(device, dtype, chip)
        self.attends_in_plain_torch = False
        """Whether any layer does, so far. That form reads lengths on the host, so no graph can hold it."""
        self._fallbacks = fallbacks
        self._paging = (TiledPaging if chip.is_310p else FusedPaging)(device, tasks)
        self._bits = (1 << torch.arange(32, device="cpu")).int().to(device)
        self._plain = PlainOperators(device, dtype, chip)  # for experts whose products are not fused
        self._plain.silu_mul = self.silu_mul  # type: ignore[method-assign]

    # Weights

    def finish_matrix(self, matrix: Matrix) -> Matrix:
        chip, dtype = self._chip, self.activation_dtype
        if isinstance(matrix, MixedMatrix):
            return MixedMatrix.of([self.finish_matrix(part) for part in matrix.parts])
        if isinstance(matrix, PackedMatrix):
            return int4.pack(matrix, dtype)
        if matrix.scaling:
            fused = self._fallbacks.fused("npu_quant_matmul", int8_obstacle(chip, matrix, dtype))
            return pack_int8(chip, matrix, dtype) if fused else matrix
        if chip.is_310p and matrix.data.dtype == torch.float16:
            return matrix._replace(data=tiled(matrix.data))
        return matrix

    def finish_experts(self, stacks: ExpertWeights) -> ExpertWeights:
        chip, dtype = self._chip, self.activation_dtype
        fused = self._fallbacks.fused("npu_grouped_matmul", experts.obstacle(chip, stacks, dtype))
        return experts.pack(chip, stacks, dtype) if fused else stacks

    # The KV cache

    def new_cache(self, spec: CacheSpec, num_blocks: int, block_size: int, dtype: torch.dtype) -> KVCache:
        head_dim = self._chip.stored_head_dim(spec)
        if not head_dim or self._chip.attention_obstacle(spec, block_size, self.activation_dtype, dtype):
            self.attends_in_plain_torch = True
            return super().new_cache(spec, num_blocks, block_size, dtype)
        return self._paging.new_cache(spec, head_dim, num_blocks, block_size, dtype)

    def fill_block(self, cache: KVCache, block: int, value: float) -> None:
        fill = self._paging.fill_block if _is_paged(cache) else super().fill_block
        fill(cache, block, value)

    def read_blocks(self, cache: KVCache, blocks: list[int]) -> Tensor:
        read = self._paging.read_blocks if _is_paged(cache) else super().read_blocks
        return read(cache, blocks)

    # The forward pass

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        if matrix.scaling and not isinstance(matrix, Packed):
            matrix = self.finish_matrix(matrix)
        if isinstance(matrix, PackedMatrix):
            self._fallbacks.fused("npu_weight_quant_batchmatmul", "this matrix is also the embedding")
        if not isinstance(matrix, Packed):
            return super().linear(x, matrix, bias)
        shape = *x.shape[:-1], matrix.out_features
        if not x.numel():
            return x.new_empty(shape)
        rows = x.reshape(-1, matrix.in_features).contiguous()
        is_int8 = matrix.data.dtype == torch.int8
        out = (int8_product(self._chip, rows, matrix) if is_int8 else int4.product(rows, matrix)).view(shape)
        return out if bias is None else out + bias

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> Routing:
        # Rounding the logits could change a row's choice.
        reason = "it needs float16" if self._chip.is_310p and logits.dtype != torch.float16 else None
        if not (logits.numel() and self._fallbacks.fused("npu_moe_gating_top_k_softmax", reason)):
            return super().route(logits, top_k, renormalize)
        return experts.route(self._chip, logits, top_k, renormalize)

    def experts(self, x: Tensor, routing: Routing, stacks: ExpertWeights) -> Tensor:
        if not x.numel():
            return torch.zeros_like(x)
        if not isinstance(stacks.down, Packed):
            stacks = self.finish_experts(stacks)
        if not isinstance(stacks.down, Packed):
            return self._plain.experts(x, routing, stacks)
        return experts.mix(self._chip, self._fallbacks.fused, x, routing, stacks, self.act_mul)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        if not self._fuses_norm(x):
            return super().rms_norm(x, norm)
        out, _ = torch_npu.npu_rms_norm(x, norm.weight, norm.eps)
        return out if norm.bias is None else out + norm.bias

    def add_rms_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        if not self._fuses_norm(x):
            return super().add_rms_norm(x, residual, norm)
        out, _, total = torch_npu.npu_add_rms_norm(x, residual, norm.weight, norm.eps)
        return out if norm.bias is None else out + norm.bias, total

    def _fuses_norm(self, x: Tensor) -> bool:
        short = self._chip.is_310p and x.shape[-1] * x.element_size() < 32
        reason = "it needs rows of at least 32 bytes" if short else None
        return x.numel() > 0 and self._fallbacks.fused("npu_rms_norm", reason)

    def silu_mul(self, x: Tensor) -> Tensor:
        uneven = self._chip.is_310p and x.shape[-1] % 32
        reason = "it needs a width that is a multiple of 32" if uneven else None
        if x.numel() and self._fallbacks.fused("npu_swiglu", reason):
            return torch_npu.npu_swiglu(x)
        return super().silu_mul(x)

    def _rotate(self, query: Tensor, key: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        if not angles.shape[1]:
            return query, key
        rows, heads, head_dim = query.shape
        most_heads = self._chip.most_rotated_heads(query.dtype)
        together = head_dim in (64, 128) and heads + key.shape[1] <= most_heads
        reason = None
        if angles.shape[1] != head_dim:
            reason = "it turns whole heads"
        elif not together and (self._chip.is_310p or head_dim >= 896):
            reason = f"it does not take {heads + key.shape[1]} heads of {head_dim} values"
        if not (rows and self._fallbacks.fused("the rotary operator", reason)):
            return super()._rotate(query, key, angles)
        # Both operators take each half of a head's angles twice. One copy repeats and converts them.
        tables = query.new_empty(2, rows, 2, head_dim // 2)
        tables.copy_(angles.unflatten(1, (2, 1, -1)).transpose(0, 1))
        cos, sin = tables.view(2, rows, 1, head_dim)
        if not together:
            return torch_npu.npu_rotary_mul(query, cos, sin), torch_npu.npu_rotary_mul(key, cos, sin)
        # It works in place, so what is still a view of the caller's tensor is copied.
        query, key = ((x.clone() if x._is_view() else x).contiguous() for x in (query, key))
        query, key = torch_npu.npu_apply_rotary_pos_emb(query[None], key[None], cos[None], sin[None])
        return query[0], key[0]

    def _write_cache(self, key: Tensor, value: Tensor, cache: KVCache, batch: Batch) -> None:
        if _is_paged(cache):
            self._paging.write(key, value, cache, batch)
        else:
            super()._write_cache(key, value, cache, batch)

    def attention(self, query: Tensor, cache: KVCache, batch: Batch, options: AttentionSpec) -> Tensor:
        if not _is_paged(cache):
            return super().attention(query, cache, batch, options)
        heads = query.unflatten(-1, (-1, cache.spec.head_dim))
        obstacle = self._paging.obstacle(heads, cache, batch)
        if not options.is_plain:
            obstacle = NO_SOFTMAX_OPTIONS
        if self._fallbacks.fused("the attention operator", obstacle):
            return self._paging.attend(heads, cache, batch, options.scale).flatten(1)
        self.attends_in_plain_torch = True
        slots = tuple(self._paging.by_slot(part, cache.spec).flatten(0, 1) for part in cache.data)
        return super().attention(query, cache._replace(data=slots), batch, options)

    # Sampling

    def mask_logits(self, logits: Tensor, allowed: Tensor) -> Tensor:
        bits = allowed.unsqueeze(-1) & self._bits
        return logits.masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)

    def sample(self, logits: Tensor, inputs: SamplingInputs) -> Tensor:
        return sampling.sample(logits.float(), inputs, exponential_noise)

    def score(self, logits: Tensor, tokens: Tensor, k: int) -> Scores:
        """A 310P's `gather` from long rows, and its sums of booleans, would run on its control CPU."""
        logits = logits.float()
        starts = torch.arange(0, logits.numel(), logits.shape[1], device=logits.device)
        own, top = starts + tokens, logits.topk(k).indices
        logprobs = logits.log_softmax(-1).flatten()
        rank = (logits > logits.flatten().index_select(0, own).unsqueeze(-1)).float().sum(-1).int() + 1
        best = logprobs.index_select(0, (top + starts.unsqueeze(-1)).flatten()).view(top.shape)
        return Scores(logprobs.index_select(0, own), rank, top, best)

"""The operators as launches of the C++ kernels."""

import math
import mmap
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from jumar.backends.cpu.launcher import STORAGE_CODES, CpuLauncher, as_dense, as_heads, as_norm, as_rows
from jumar.backends.cpu.memory import WeightHeap, as_tensor
from jumar.backends.cpu.pages import reserve
from jumar.backends.cpu.sampling import CpuSampling
from jumar.ops.batch import Batch
from jumar.ops.operators import Operators
from jumar.ops.types import (
    HADAMARD_SIZE,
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
    ReadRows,
    Routing,
    RoutingRule,
    StaticInt8,
)

_NO_WINDOW = 2**31
_RANK_STEP = 4
_CACHE_CODES = STORAGE_CODES | {torch.int8: 3}
_FUNCTION_CODES = {"gelu": 0, "gelu_tanh": 1, "clamped_swiglu": 2}


def _rotation(rotated: bool, depth: int) -> bool:
    """The kernels' argument, checked because they rotate only whole blocks."""
    if rotated and depth % HADAMARD_SIZE:
        raise ValueError(f"Rows of {depth} cannot be rotated in blocks of {HADAMARD_SIZE}.")
    return rotated


def _scale_bytes(dtype: torch.dtype) -> int:
    """What a cache keeps beside a key and its value: in int8, an fp32 scale for each."""
    return 8 if dtype == torch.int8 else 0


class CpuOperators(CpuSampling, Operators):
    def __init__(self, launcher: CpuLauncher) -> None:
        super().__init__(torch.device("cpu"))
        self._launcher = launcher
        self._launch, self._empty = launcher.launch, launcher.empty
        self._panel = launcher.kernels.panel_width
        self._superblock = launcher.kernels.superblock_groups
        self._cache_mappings: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()
        self._word = launcher.kernels.int8_depths
        self._depths = {torch.int8: self._word, torch.bfloat16: launcher.kernels.bfloat16_depths}
        self._weights = WeightHeap()

    def live_rows(self, count: Tensor | None, capacity: int) -> AbstractContextManager[None]:
        return self._launcher.live_rows(count, capacity)

    def on_rows(
        self, function: Callable[[Tensor], Tensor], x: Tensor, rows: ReadRows, rest: Tensor
    ) -> Tensor:
        count, width = rest.shape
        if self._launcher.live_count(count) is None:
            return function(x)
        out, index = self.scale(rest, 1.0), as_dense(rows.indices, count, torch.int32)
        with self.live_rows(rows.live, count):
            results = as_rows(function(self.take_rows(x, rows.indices)), width, count)
            self._launch("put_rows", (count,), out, width, count, index, *results, width)
        return out

    def input_dtype(self, stored: torch.dtype) -> torch.dtype:
        return stored if stored == torch.bfloat16 and self._depths[stored] > 1 else torch.float32

    def _panels(self, columns: int) -> int:
        return -(-columns // self._panel)

    # Weights: csrc/kernels/panel.h has the layout.

    def new_matrix(
        self, out_features: int, in_features: int, dtype: torch.dtype, experts: int | None = None
    ) -> Matrix:
        stack = () if experts is None else (experts,)
        depths = self._depths.get(dtype, 1)
        panel = (-(-in_features // depths), self._panel, depths) if depths > 1 else (in_features, self._panel)
        return Matrix(
            self._weights.take((*stack, self._panels(out_features), *panel), dtype), out_features, in_features
        )

    def write_matrix(self, matrix: Matrix, first_row: int, rows: Tensor) -> None:
        data, columns, depth, _ = matrix
        if rows.shape[1] != depth or not 0 <= first_row <= columns - len(rows):
            raise ValueError(f"{tuple(rows.shape)} at row {first_row} does not fit ({columns}, {depth}).")
        rows = rows.to(data.dtype)
        if data.dtype == torch.int8:
            # A word of int8 depths is packed as a float of its size is.
            word = self._word
            if depth % word or rows.stride(0) % word or rows.storage_offset() % word or rows.stride(1) != 1:
                rows = torch.cat([rows, rows.new_zeros(len(rows), -depth % word)], 1).contiguous()
            rows = rows.view(torch.float16 if word == 2 else torch.float32)
        rows = rows if rows.stride(1) == 1 else rows.contiguous()
        storage = STORAGE_CODES[rows.dtype]
        self._launch(
            "pack_matrix", rows.shape[:1], rows, rows.stride(0), data, storage, first_row, rows.shape[1]
        )

    def quantize_rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return self._quantize(rows, rotated=False)

    @property
    def rotates_int8(self) -> bool:
        return self._word == 4  # the build multiplies bytes, so wider inputs take two products

    def quantize_rotated_rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return self._quantize(rows, rotated=True)

    def _quantize(self, rows: Tensor, rotated: bool) -> tuple[Tensor, Tensor]:
        rows = rows if rows.dtype in STORAGE_CODES and rows.stride(1) == 1 else rows.float().contiguous()
        out = self._empty(rows.shape, torch.int8), self._empty(rows.shape[:1])
        source = rows, rows.stride(0), STORAGE_CODES[rows.dtype], rows.shape[1]
        self._launch("quantize_rows", rows.shape[:1], *source, _rotation(rotated, rows.shape[1]), *out)
        return out

    # LoRA weights: csrc/kernels/low_rank.cpp has the layout.

    def new_low_rank(
        self, slots: int, max_rank: int, in_features: int, widths: Sequence[int], dtype: torch.dtype
    ) -> LowRank:
        max_rank += -max_rank % _RANK_STEP
        panels = sum(self._panels(in_features) + self._panels(width) for width in widths)
        data = self._weights.take((slots, panels * max_rank, self._panel), dtype)
        ranks = torch.zeros(slots, len(widths), dtype=torch.int32)
        return LowRank(
            (data, ranks, torch.tensor(widths, dtype=torch.int32)), max_rank, in_features, tuple(widths)
        )

    def write_low_rank(self, weights: LowRank, slot: int, part: int, a: Tensor, b: Tensor) -> None:
        (data, ranks, _), max_rank, depth, widths = weights
        if len(a) > max_rank or a.shape[1] != depth or b.shape != (widths[part], len(a)):
            raise ValueError(f"{tuple(a.shape)} and {tuple(b.shape)} do not fit {weights[1:]}.")
        first = max_rank * sum(self._panels(depth) + self._panels(width) for width in widths[:part])
        a, b = a.float().contiguous(), b.float().contiguous()
        target = data[slot, first:], STORAGE_CODES[data.dtype], ranks[slot, part]
        self._launch("pack_low_rank", (), a, b, len(a), depth, widths[part], *target)

    # The KV cache: csrc/kernels/kv_cache.h has the layout.

    def _record_width(self, spec: CacheSpec, dtype: torch.dtype) -> int:
        return _scale_bytes(dtype) + spec.head_dim + self._panels(spec.stored_v_head_dim) * self._panel

    def cache_bytes_per_token(self, spec: CacheSpec, dtype: torch.dtype) -> int:
        return spec.num_kv_heads * self._record_width(spec, dtype) * dtype.itemsize

    def new_cache(self, spec: CacheSpec, num_blocks: int, block_size: int, dtype: torch.dtype) -> KVCache:
        superblocks = -(-self._panels(num_blocks * block_size) // self._superblock)
        shape = (
            superblocks,
            spec.num_kv_heads,
            self._superblock,
            self._panel * self._record_width(spec, dtype),
        )
        memory = reserve(math.prod(shape) * dtype.itemsize)
        data = as_tensor(memory, shape, dtype)
        assert isinstance(memory.obj, mmap.mmap)
        self._cache_mappings[data.data_ptr()] = memory.obj
        return KVCache((data,), spec, num_blocks, block_size)

    def new_states(self, slots: int, shape: tuple[int, ...]) -> Tensor:
        return as_tensor(reserve(4 * slots * math.prod(shape)), (slots, *shape), torch.float32)

    def _places(self, cache: KVCache) -> Tensor:
        """Where each column of a panel row lies."""
        half, columns = self._panel // 2, torch.arange(self._panel)
        return columns % half * 2 + columns // half if cache.data[0].dtype == torch.bfloat16 else columns

    def _records(self, cache: KVCache, group: int) -> Tensor:
        """A view [heads, one record]."""
        return cache.data[0][group // self._superblock, :, group % self._superblock]

    def fill_block(self, cache: KVCache, block: int, value: float) -> None:
        start, stop, panel = block * cache.block_size, (block + 1) * cache.block_size, self._panel
        scale_rows, head_dim = _scale_bytes(cache.data[0].dtype), cache.spec.head_dim
        level = 1 if scale_rows else value  # in int8, so that the scales hold the value exactly
        for group in range(start // panel, self._panels(stop)):
            lanes = slice(max(0, start - group * panel), stop - group * panel)
            record = self._records(cache, group)
            rows = record.view(len(record), -1, panel)[:, scale_rows:]
            rows[:, :head_dim].index_fill_(2, self._places(cache)[lanes], level)
            rows[:, head_dim:].unflatten(1, (panel, -1))[:, lanes] = level
            if scale_rows:
                record[:, : scale_rows * panel].view(torch.float32).unflatten(1, (2, -1))[..., lanes] = value

    def read_blocks(self, cache: KVCache, blocks: list[int]) -> Tensor:
        (data,), spec, num_blocks, size = cache
        if not all(0 <= block < num_blocks for block in blocks):
            raise ValueError(f"Blocks {blocks} are not all among the cache's {num_blocks}.")
        slots = torch.tensor(
            [block * size + offset for block in blocks for offset in range(size)], dtype=torch.int32
        )
        out = self._empty((len(blocks), size, spec.num_kv_heads, spec.head_dim + spec.stored_v_head_dim))
        widths = spec.num_kv_heads, spec.head_dim, spec.stored_v_head_dim
        self._launch("read_slots", (), slots, len(slots), data, _CACHE_CODES[data.dtype], *widths, out)
        return out if data.dtype == torch.int8 else out.to(data.dtype)

    def clear_cache(self, cache: KVCache) -> None:
        if sys.platform == "linux":  # where dropped pages come back as zeros
            self._cache_mappings[cache.data[0].data_ptr()].madvise(mmap.MADV_DONTNEED)
        else:
            super().clear_cache(cache)

    # The forward pass

    def embed(self, ids: Tensor, matrix: Matrix, first_id: int = 0) -> Tensor:
        data, columns, depth, scaling = matrix
        out, dense = self._empty((*ids.shape, depth)), as_dense(ids, ids.numel(), torch.int32)
        shape = first_id, columns, depth, out
        if scaling:
            rotated = _rotation(isinstance(scaling, DynamicInt8) and scaling.rotated, depth)
            self._launch(
                "embed_int8", ids.shape, dense, data, as_dense(scaling.scale, columns), rotated, *shape
            )
        else:
            self._launch("embed", ids.shape, dense, data, STORAGE_CODES[data.dtype], *shape)
        return out

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        return self._multiply(x, x.shape[:-1], matrix, bias)

    def _multiply(
        self,
        x: Tensor,
        rows: Sequence[int],
        matrix: Matrix,
        bias: Tensor | None,
        starts: Tensor | None = None,
        sources: Tensor | None = None,
    ) -> Tensor:
        """A linear layer, or with `starts` a grouped product by experts. See csrc/kernels/groups.h."""
        data, columns, depth, scaling = matrix
        count = 1 if starts is None else data.shape[0]
        outputs, out = count * columns, self._empty((*rows, columns))
        inputs = *as_rows(x, depth), starts, count, sources
        shared = *inputs, data, as_dense(bias, outputs), columns, depth, out
        if scaling is None:
            self._launch("linear", rows, *shared, STORAGE_CODES[data.dtype])
        elif isinstance(scaling, DynamicInt8):
            scale, rotated = as_dense(scaling.scale, outputs), _rotation(scaling.rotated, depth)
            self._launch("linear_int8", rows, *shared, scale, None, None, None, scaling.levels, rotated)
        elif isinstance(scaling, StaticInt8):
            by_row = as_dense(scaling.scale, outputs), as_dense(scaling.sum_bias, outputs, torch.int32)
            by_input = as_dense(scaling.input_scale, count), as_dense(scaling.input_offset, count)
            self._launch("linear_int8", rows, *shared, *by_row, *by_input, 127.0, False)
        else:
            spans = scaling.scale.shape[-1]
            if depth % spans:
                raise ValueError(f"{spans} spans do not divide {depth} inputs.")
            self._launch(
                "linear_int8_weights", rows, *shared, *(as_dense(t, outputs * spans) for t in scaling), spans
            )
        return out

    def linear_by_head(self, x: Tensor, stack: Matrix, bias: Tensor | None = None) -> Tensor:
        data, columns, depth, _ = stack
        count, heads = len(x), len(data)
        out = self._empty((count, heads, columns))
        inputs = *as_heads(x, count, heads, depth), heads, data, as_dense(bias, heads * columns)
        self._launch("linear_by_head", (count,), *inputs, columns, depth, out, STORAGE_CODES[data.dtype])
        return out

    def add_low_rank(self, out: Tensor, x: Tensor, weights: LowRank, slots: Tensor) -> Tensor:
        (data, ranks, widths), max_rank, depth, _ = weights
        count = len(x)
        out, stride = as_rows(out, sum(weights.widths), count)
        inputs = *as_rows(x, depth, count), depth, as_dense(slots, count, torch.int32)
        stored = data, STORAGE_CODES[data.dtype], len(data), max_rank, ranks, widths, len(widths)
        self._launch("add_low_rank", (count,), *inputs, *stored, out, stride)
        return out

    def route_in_groups(self, logits: Tensor, rule: RoutingRule) -> Routing:
        (count, experts), top_k = logits.shape, rule.top_k
        if (
            experts % rule.num_groups
            or not 0 < top_k <= experts // rule.num_groups * rule.topk_groups <= experts
        ):
            raise ValueError(f"{rule} does not fit {experts} experts.")
        out = Routing(self._empty((count, top_k)), self._empty((count, top_k), torch.int32))
        settings = *rule[:-1], as_dense(rule.bias, experts)
        self._launch("route_in_groups", (count,), *as_rows(logits, experts), experts, *settings, *out)
        return out

    def route(self, logits: Tensor, top_k: int, renormalize: bool) -> Routing:
        count, experts = logits.shape
        if not 0 < top_k <= experts:
            raise ValueError(f"Cannot choose {top_k} of {experts} experts.")
        out = Routing(self._empty((count, top_k)), self._empty((count, top_k), torch.int32))
        self._launch("route", (count,), *as_rows(logits, experts), experts, top_k, renormalize, *out)
        return out

    def scale_routing(self, routing: Routing, scales: Tensor) -> Routing:
        (count, top_k), out = routing.experts.shape, self._empty(routing.experts.shape)
        inputs = as_dense(routing.weights, out.numel()), as_dense(routing.experts, out.numel(), torch.int32)
        self._launch("scale_routing", (count,), *inputs, top_k, as_dense(scales, len(scales)), out)
        return Routing(out, routing.experts)

    def experts(self, x: Tensor, routing: Routing, stacks: ExpertWeights) -> Tensor:
        count, top_k = choices = routing.experts.shape
        held, width = stacks.down.data.shape[0], stacks.down.out_features
        starts = self._empty((held + 1,), torch.int32)
        sources, places = self._empty(choices, torch.int32), self._empty(choices, torch.int32)
        ids = as_dense(routing.experts, count * top_k, torch.int32)
        self._launch("sort_choices", (count,), ids, top_k, stacks.first, held, starts, sources, places)
        # From here to the sum, rows are choices in the order of their experts.
        x = as_rows(x, stacks.gate_up.in_features, count)[0]
        x = self._multiply(x, choices, stacks.gate_up, stacks.gate_up_bias, starts, sources)
        x = self.act_mul(x, stacks.activation)
        x = self._multiply(x, choices, stacks.down, stacks.down_bias, starts)
        weights, out = as_dense(routing.weights, count * top_k), self._empty((count, width))
        self._launch("combine_choices", (count,), x, places, weights, top_k, width, out)
        return out

    def scale(self, x: Tensor, factor: float) -> Tensor:
        width, out = x.shape[-1], self._empty(x.shape)
        self._launch("scale", x.shape[:-1], *as_rows(x, width), factor, width, out)
        return out

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        (count, width), out = x.shape, self._empty(x.shape)
        self._launch("add", (count,), *as_rows(x, width), *as_rows(y, width, count), width, out)
        return out

    def join(self, x: Tensor, y: Tensor) -> Tensor:
        (count, left), right = x.shape, y.shape[1]
        out = self._empty((count, left + right))
        self._launch("join", (count,), *as_rows(x, left), left, *as_rows(y, right, count), right, out)
        return out

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        width, out = x.shape[-1], self._empty(x.shape)
        self._launch("rms_norm", x.shape[:-1], *as_rows(x, width), *as_norm(norm, width), width, out)
        return out

    def add_rms_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        width, out, total = x.shape[-1], self._empty(x.shape), self._empty(x.shape)
        inputs = *as_rows(x, width), *as_rows(residual, width, x.numel() // width)
        self._launch("add_rms_norm", x.shape[:-1], *inputs, *as_norm(norm, width), width, out, total)
        return out, total

    def layer_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        width, out = x.shape[-1], self._empty(x.shape)
        added = (None, 0) if residual is None else as_rows(residual, width, x.numel() // width)
        self._launch(
            "layer_norm", x.shape[:-1], *as_rows(x, width), *added, *as_norm(norm, width), width, out
        )
        return out

    def gelu(self, x: Tensor, tanh: bool = False) -> Tensor:
        x, stride = as_rows(x, x.shape[-1])
        self._launch("gelu_in_place", x.shape[:-1], x, stride, tanh, x.shape[-1])
        return x

    def silu_mul(self, x: Tensor) -> Tensor:
        rows, width = x.shape[:-1], x.shape[-1] // 2
        out = self._empty((*rows, width))
        self._launch("silu_mul", rows, *as_rows(x, 2 * width), width, out)
        return out

    def act_mul(self, x: Tensor, activation: Activation) -> Tensor:
        if activation == SILU:
            return self.silu_mul(x)
        rows, width = x.shape[:-1], x.shape[-1] // 2
        out, settings = self._empty((*rows, width)), (_FUNCTION_CODES[activation.function], *activation[1:])
        self._launch("act_mul", rows, *as_rows(x, 2 * width), *settings, width, out)
        return out

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        x, stride = as_rows(x, x.shape[-1])
        self._launch("soft_cap", x.shape[:-1], x, stride, cap, x.shape[-1])
        return x

    def add_rows(self, totals: Tensor, index: Tensor, x: Tensor, weights: Tensor) -> None:
        count, width = len(x), totals.shape[1]
        inputs = as_dense(index, count, torch.int32), *as_rows(x, width), as_dense(weights, count)
        self._launch("add_rows", (count,), as_dense(totals, totals.numel()), len(totals), *inputs, width)

    def replace_rows(self, x: Tensor, mask: Tensor, replacements: Tensor) -> Tensor:
        count, width = x.shape
        (x, stride), dense = as_rows(x, width), as_dense(mask, count, torch.int32)
        self._launch("replace_rows", (count,), x, stride, dense, *as_rows(replacements, width, count), width)
        return x

    def rotary_angles(self, positions: Tensor, frequencies: Tensor, axes: Tensor, scale: float) -> Tensor:
        count, pairs = positions.shape[-1], len(frequencies)
        if positions.dtype != torch.int32 or positions.stride(-1) != 1:
            positions = positions.int().contiguous()
        axis_stride = positions.stride(0) if positions.dim() == 2 else 0
        out = self._empty((count, 2 * pairs))
        table = as_dense(frequencies, pairs), as_dense(axes, pairs, torch.int32)
        self._launch("rotary_angles", (count,), positions, axis_stride, *table, scale, pairs, out)
        return out

    def _head_shape(self, query: Tensor, spec: CacheSpec) -> tuple[int, int, int, int]:
        if query.dim() != 2 or query.shape[1] % (spec.num_kv_heads * spec.head_dim):
            raise ValueError(f"Queries of shape {tuple(query.shape)} do not fit {spec}.")
        return query.shape[1] // spec.head_dim, spec.num_kv_heads, spec.head_dim, spec.v_head_dim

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
        (data,), spec, num_blocks, block_size = cache
        count, pairs = len(query), min(angles.shape[-1], spec.head_dim) // 2
        out = self._empty(query.shape)
        self._launch(
            "rotate_and_cache",
            (count,),
            *as_rows(query, query.shape[1]),
            *as_rows(key, spec.num_kv_heads * spec.head_dim, count),
            *as_rows(value, spec.num_kv_heads * spec.v_head_dim, count),
            *(as_dense(angles, count * 2 * pairs), pairs),
            *as_norm(query_norm, spec.head_dim),
            *as_norm(key_norm, spec.head_dim),
            as_dense(batch.slots, count, torch.int32),
            *(data, _CACHE_CODES[data.dtype], num_blocks * block_size),
            *self._head_shape(query, spec),
            out,
        )
        return out

    def rotate_query(self, query: Tensor, angles: Tensor, norm: Norm | None, head_dim: int) -> Tensor:
        count, heads, pairs = len(query), query.shape[1] // head_dim, min(angles.shape[-1], head_dim) // 2
        out = self._empty(query.shape)
        inputs = *as_rows(query, heads * head_dim), as_dense(angles, count * 2 * pairs), pairs
        self._launch("rotate_query", (count,), *inputs, *as_norm(norm, head_dim), heads, head_dim, out)
        return out

    def rotate_and_cache_latent(
        self, query: Latent, key: Latent, angles: Tensor, interleaved: bool, cache: KVCache, batch: Batch
    ) -> Tensor:
        (data,), spec, num_blocks, block_size = cache
        if not spec.latent or spec.num_kv_heads != 1:
            raise ValueError(f"{spec} is not a latent cache of one head.")
        count, heads, _ = query.nope.shape
        rank, rope_dim = spec.v_head_dim, spec.head_dim - spec.v_head_dim
        out = self._empty((count, heads * spec.head_dim))
        self._launch(
            "rotate_and_cache_latent",
            (count,),
            *(as_dense(query.nope, count * heads * rank), *as_heads(query.rope, count, heads, rope_dim)),
            *(*as_rows(key.nope, rank, count), *as_rows(key.rope, rope_dim, count)),
            *(as_dense(angles, count * rope_dim), rope_dim // 2, interleaved),
            as_dense(batch.slots, count, torch.int32),
            *(data, STORAGE_CODES[data.dtype], num_blocks * block_size, heads, rank, out),
        )
        return out

    def attention(self, query: Tensor, cache: KVCache, batch: Batch, options: AttentionSpec) -> Tensor:
        (data,), spec, _, block_size = cache
        shape, sequences, tables = self._head_shape(query, spec), len(batch.lengths), batch.block_tables
        out = self._empty((len(query), shape[0] * spec.v_head_dim))
        self._launch(
            "latent_attention" if spec.latent else "attention",
            query.shape[:1],
            as_dense(query, query.numel()),
            as_dense(batch.query_starts, sequences + 1, torch.int32),
            *(as_dense(batch.lengths, sequences, torch.int32), sequences),
            *(as_dense(tables, sequences * tables.shape[1], torch.int32), tables.shape[1]),
            *(data, (STORAGE_CODES if spec.latent else _CACHE_CODES)[data.dtype], block_size),
            *shape,
            *(options.scale, options.soft_cap or 0.0, as_dense(options.sinks, shape[0])),
            *(as_dense(options.relative_bias, shape[0] * (2 * options.reach + 1)), options.reach),
            *(options.causal, spec.window or _NO_WINDOW, *(options.read_rows or (None, None)), out),
        )
        return out

    # Sampling

    def new_table(self, rows: int, columns: int) -> Tensor:
        return as_tensor(reserve(4 * rows * columns), (rows, columns), torch.float32)

    def clear_row(self, table: Tensor, row: int) -> None:
        table.numpy()[row] = 0  # torch would wake its threads

    def _as_rows(self, x: Tensor, width: int) -> tuple[Tensor, int]:
        return as_rows(x, width)

    def _as_dense(self, x: Tensor, count: int, dtype: str = "float32") -> Tensor | None:
        return as_dense(x, count, getattr(torch, dtype))

    def _new(self, shape: Sequence[int], dtype: str = "float32") -> Tensor:
        return self._empty(shape, getattr(torch, dtype))

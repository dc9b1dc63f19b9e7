"""The paged KV cache in each family's layout, and the operators that write and read it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor

from jumar.backends.ascend.graphs import Tasks
from jumar.backends.ascend.matrices import TILED
from jumar.ops.batch import Batch
from jumar.ops.types import CacheSpec, KVCache

_SPARE_SLOTS = 512
"""The slots of one write must be distinct and real. So padding rows each take a spare one, after the last
block, and a longer step writes this many rows at a time."""
_MASK_SIDE = 2048
_CAUSAL, _BAND = 3, 4
_MOST_MASKED_PAIRS = 8192 * 8192
"""A 310P's mask takes 2 bytes a pair, and 5 while it is made."""


def _fit(x: Tensor, axis: int, size: int) -> Tensor:
    """Padded with zeros at the end of a negative axis."""
    missing = size - x.shape[axis]
    return F.pad(x, [0, 0] * (-axis - 1) + [0, missing]) if missing else x


class Paging(ABC):
    """A paged cache layout. Keys and values are each one tensor of four axes, with blocks first."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._spare_slots: dict[int, Tensor] = {}  # by the first of them

    def new_cache(
        self, spec: CacheSpec, head_dim: int, num_blocks: int, block_size: int, dtype: torch.dtype
    ) -> KVCache:
        first = num_blocks * block_size
        if first not in self._spare_slots:
            self._spare_slots[first] = torch.arange(first, first + _SPARE_SLOTS).int().to(self._device)
        blocks = num_blocks + -(-_SPARE_SLOTS // block_size)
        data = tuple(
            self._zeros(blocks, block_size, spec.num_kv_heads, head_dim, dtype) for _ in ("keys", "values")
        )
        return KVCache(data, spec, num_blocks, block_size)

    def write(self, key: Tensor, value: Tensor, cache: KVCache, slots: Tensor) -> None:
        """Both are [rows, heads, head_dim]."""
        spare = self._spare_slots[cache.num_blocks * cache.block_size]
        for first in range(0, len(slots), _SPARE_SLOTS):
            own_key, own_value, own = (x[first : first + _SPARE_SLOTS] for x in (key, value, slots))
            self._write(own_key, own_value, cache, torch.where(own < 0, spare[: len(own)], own))

    def attend(self, query: Tensor, cache: KVCache, batch: Batch, scale: float) -> Tensor:
        """`query` is [rows, heads, head_dim], and so is the result."""
        if batch.one_row_each:
            # Shapes follow the buffers alone, so this can be captured. Padding sequences read one position.
            count = min(len(query), len(batch.lengths))
            lengths = batch.lengths[:count]
            out = self._decode(query[:count], cache, batch, scale)
            out = out.masked_fill((lengths == 0).view(-1, 1, 1), 0)
        else:
            counts, totals = batch.host.query_lengths, batch.host.lengths
            out = self._chunks(query[: sum(counts)], cache, batch, counts, totals, scale)
        return _fit(out, -3, len(query))

    def obstacle(self, query: Tensor, cache: KVCache, batch: Batch) -> str | None:
        """A limit that the cache alone does not show. A 310P's limits are not published, and will be no looser."""
        if query.shape[1] > 64 * cache.spec.num_kv_heads:
            return "it takes at most 64 query heads for each KV head"
        return "it takes at most 4,096 sequences" if len(batch.lengths) > 4096 else None

    @abstractmethod
    def by_slot(self, blocks: Tensor, spec: CacheSpec) -> Tensor:
        """Some blocks of keys or of values, as [blocks, block_size, heads, head_dim]."""

    @abstractmethod
    def fill_block(self, part: Tensor, spec: CacheSpec, block: int, value: float) -> None: ...

    @abstractmethod
    def _zeros(
        self, blocks: int, block_size: int, heads: int, head_dim: int, dtype: torch.dtype
    ) -> Tensor: ...

    @abstractmethod
    def _write(self, key: Tensor, value: Tensor, cache: KVCache, slots: Tensor) -> None: ...

    @abstractmethod
    def _decode(self, query: Tensor, cache: KVCache, batch: Batch, scale: float) -> Tensor: ...

    @abstractmethod
    def _chunks(
        self, query: Tensor, cache: KVCache, batch: Batch, counts: list[int], lengths: list[int], scale: float
    ) -> Tensor: ...


class FusedPaging(Paging):
    """The A2 and A3: [blocks, block_size, heads, padded head_dim], and one operator for every batch."""

    def __init__(self, device: torch.device, tasks: Tasks) -> None:
        super().__init__(device)
        self._tasks = tasks
        self._mask = torch.ones(_MASK_SIDE, _MASK_SIDE, dtype=torch.int8, device="cpu").triu_(1).to(device)

    def by_slot(self, blocks: Tensor, spec: CacheSpec) -> Tensor:
        return blocks[..., : spec.head_dim]

    def fill_block(self, part: Tensor, spec: CacheSpec, block: int, value: float) -> None:
        self.by_slot(part[block], spec).fill_(value)

    def _zeros(self, blocks: int, block_size: int, heads: int, head_dim: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(blocks, block_size, heads, head_dim, dtype=dtype, device=self._device)

    def _write(self, key: Tensor, value: Tensor, cache: KVCache, slots: Tensor) -> None:
        key, value = (self._widen(x, cache) for x in (key, value))
        torch_npu.npu_scatter_pa_kv_cache(key, value, *cache.data, slots, cache_mode="Norm")

    def _decode(self, query: Tensor, cache: KVCache, batch: Batch, scale: float) -> Tensor:
        query, count = self._widen(query, cache), len(query)
        keys, values = (part.flatten(2) for part in cache.data)
        settings = self._settings(query, cache, batch.block_tables[:count], scale)
        settings["actual_seq_lengths"] = list(range(1, count + 1))

        def arguments(lengths: list[int]) -> dict[str, Any]:
            return settings | {"actual_seq_lengths_kv": lengths + [1] * (count - len(lengths))}

        def launch(lengths: list[int], query: Tensor, workspace: Tensor, *out: Tensor) -> None:
            torch_npu.npu_fused_infer_attention_score.out(
                query, keys, values, **arguments(lengths), workspace=workspace, out=list(out)
            )

        lengths, tasks = batch.host.lengths, self._tasks
        if tasks.recorded is None:
            out, _ = torch_npu.npu_fused_infer_attention_score(query, keys, values, **arguments(lengths))
        else:
            if (shape := (query.shape, cache.spec)) not in tasks.workspaces:
                tasks.workspaces[shape] = torch_npu._npu_fused_infer_attention_score_get_max_workspace(
                    query, keys, values, **arguments(lengths)
                )
            out, unused_lse = torch.empty_like(query), query.new_empty(1)
            tasks.record(launch, lengths, query, tasks.workspaces[shape], out, unused_lse)
        return out[..., : cache.spec.v_head_dim]

    def _chunks(
        self, query: Tensor, cache: KVCache, batch: Batch, counts: list[int], lengths: list[int], scale: float
    ) -> Tensor:
        out, _ = torch_npu.npu_fused_infer_attention_score(
            self._widen(query, cache),
            *(part.flatten(2) for part in cache.data),
            actual_seq_lengths=list(accumulate(counts)),
            actual_seq_lengths_kv=lengths,
            **self._settings(query, cache, batch.block_tables[: len(counts)], scale),
        )
        return out[..., : cache.spec.v_head_dim]

    def _widen(self, x: Tensor, cache: KVCache) -> Tensor:
        return _fit(x, -1, cache.data[0].shape[-1]).contiguous()

    def _settings(self, query: Tensor, cache: KVCache, tables: Tensor, scale: float) -> dict[str, Any]:
        window = cache.spec.window
        band = {"pre_tokens": min(window, 2**31) - 1, "next_tokens": 0} if window else {}
        return {
            "input_layout": "TND",
            "num_heads": query.shape[1],
            "num_key_value_heads": cache.spec.num_kv_heads,
            "scale": scale,
            "block_table": tables,
            "block_size": cache.block_size,
            "atten_mask": self._mask,
            "sparse_mode": _BAND if window else _CAUSAL,
            **band,
        }


@dataclass
class _RowChunk:
    """Consecutive rows of consecutive sequences, each of which ends at its last row here."""

    first_row: int
    first_sequence: int
    counts: list[int]
    lengths: list[int]

    @property
    def rows(self) -> slice:
        return slice(self.first_row, self.first_row + sum(self.counts))

    @property
    def sequences(self) -> slice:
        return slice(self.first_sequence, self.first_sequence + len(self.counts))


def _split_rows(counts: list[int], lengths: list[int], most_pairs: int) -> list[_RowChunk]:
    """Split a step to bound a 310P's mask, which start-up does not measure, as it profiles short prompts.

    A chunk's rows times its longest context stay within `most_pairs`, unless it is one row.
    """
    if sum(counts) * max(lengths, default=0) <= most_pairs:
        return [_RowChunk(0, 0, counts, lengths)]
    chunks: list[_RowChunk] = []
    row = longest = 0
    for sequence, (count, length) in enumerate(zip(counts, lengths, strict=True)):
        most_rows = max(1, most_pairs // length)
        for start in range(length - count, length, most_rows):
            end = min(start + most_rows, length)
            follows = chunks and chunks[-1].sequences.stop == sequence
            if not follows or (row + end - start - chunks[-1].first_row) * max(longest, end) > most_pairs:
                chunks.append(_RowChunk(row, sequence, [], []))
                longest = 0
            chunks[-1].counts.append(end - start)
            chunks[-1].lengths.append(end)
            row, longest = row + end - start, max(longest, end)
    return chunks


class TiledPaging(Paging):
    """The 310P: [blocks, heads * head_dim / 16, block_size, 16], and the operators of the ATB library."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._last_chunk: tuple[object, dict[str, Tensor]] | None = None

    def by_slot(self, blocks: Tensor, spec: CacheSpec) -> Tensor:
        return blocks.transpose(1, 2).flatten(2).unflatten(2, (spec.num_kv_heads, -1))

    def fill_block(self, part: Tensor, spec: CacheSpec, block: int, value: float) -> None:
        part[block].fill_(value)

    def _zeros(self, blocks: int, block_size: int, heads: int, head_dim: int, dtype: torch.dtype) -> Tensor:
        size = blocks, heads * head_dim // 16, block_size, 16
        return torch_npu.empty_with_format(
            size=size, dtype=dtype, device=self._device, acl_format=TILED
        ).zero_()

    def _write(self, key: Tensor, value: Tensor, cache: KVCache, slots: Tensor) -> None:
        torch_npu._npu_reshape_and_cache(key.contiguous(), value.contiguous(), *cache.data, slots)

    def _decode(self, query: Tensor, cache: KVCache, batch: Batch, scale: float) -> Tensor:
        count, out = len(query), query.new_empty(query.shape)
        torch_npu._npu_paged_attention(
            **self._settings(query, cache, scale),
            block_table=batch.block_tables[:count],
            context_lens=batch.lengths[:count].clamp(min=1),
            out=out,
        )
        return out

    def _chunks(
        self, query: Tensor, cache: KVCache, batch: Batch, counts: list[int], lengths: list[int], scale: float
    ) -> Tensor:
        results = []
        for chunk in _split_rows(counts, lengths, _MOST_MASKED_PAIRS):
            own = query[chunk.rows]
            results.append(own.new_empty(own.shape))
            torch_npu._npu_paged_attention_splitfuse(
                **self._settings(own, cache, scale),
                **self._spans(chunk, cache.block_size),
                block_table=batch.block_tables[chunk.sequences],
                out=results[-1],
            )
        return results[0] if len(results) == 1 else torch.cat(results)

    def _settings(self, query: Tensor, cache: KVCache, scale: float) -> dict[str, Any]:
        return {
            "query": query.contiguous(),
            "key_cache": cache.data[0],
            "value_cache": cache.data[1],
            "num_kv_heads": cache.spec.num_kv_heads,
            "num_heads": query.shape[1],
            "scale_value": scale,
        }

    def _spans(self, chunk: _RowChunk, block_size: int) -> dict[str, Tensor]:
        """What each row may see. The layers of a step in one chunk share these."""
        key = tuple(chunk.counts), tuple(chunk.lengths), block_size
        if not self._last_chunk or self._last_chunk[0] != key:
            self._last_chunk = None  # its mask can be large
            spans = {
                "seq_len": torch.tensor(chunk.counts, dtype=torch.int32, device="cpu"),
                "context_lens": torch.tensor(chunk.lengths, dtype=torch.int32, device=self._device),
                "mask": self._mask(chunk, block_size),
            }
            self._last_chunk = key, spans
        return self._last_chunk[1]

    def _mask(self, chunk: _RowChunk, block_size: int) -> Tensor:
        """[1, positions / 16, rows, 16]: -inf after each row's own position."""
        spans = zip(chunk.counts, chunk.lengths, strict=True)
        own = [position for count, length in spans for position in range(length - count, length)]
        rows = torch.tensor(own + [0] * (-len(own) % 16), dtype=torch.int32, device=self._device)
        length = -(-max(chunk.lengths) // block_size) * block_size
        positions = torch.arange(length, dtype=torch.int32, device=self._device)
        later = positions.view(1, -1, 1, 16) > rows.view(-1, 1)
        mask = torch.zeros(later.shape, dtype=torch.float16, device=self._device)
        return torch_npu.npu_format_cast(mask.masked_fill_(later, -torch.inf), TILED)

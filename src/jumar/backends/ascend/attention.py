"""The paged KV cache in each family's layout, and the operators that write and read it."""

from abc import ABC, abstractmethod
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
import torch_npu
from torch import Tensor

from jumar.backends.ascend.chips import SPARE_SLOTS
from jumar.backends.ascend.graphs import Tasks
from jumar.backends.ascend.matrices import PLAIN, TILED
from jumar.ops.batch import Batch
from jumar.ops.types import CacheSpec, KVCache

_MASK_SIDE = 2048
_CAUSAL, _BAND = 3, 4
_COMPRESSED_MASK = 5


def _fit(x: Tensor, axis: int, size: int) -> Tensor:
    """Padded with zeros at the end of a negative axis."""
    missing = size - x.shape[axis]
    return F.pad(x, [0, 0] * (-axis - 1) + [0, missing]) if missing else x


class Paging(ABC):
    """A paged cache layout. Keys and values are each one tensor of four axes, with blocks first."""

    def __init__(self, device: torch.device, tasks: Tasks) -> None:
        self._device = device
        self._tasks = tasks
        self._spare_slots: dict[int, Tensor] = {}  # by the first of them

    def new_cache(
        self, spec: CacheSpec, head_dim: int, num_blocks: int, block_size: int, dtype: torch.dtype
    ) -> KVCache:
        first = num_blocks * block_size
        if first not in self._spare_slots:
            self._spare_slots[first] = torch.arange(first, first + SPARE_SLOTS).int().to(self._device)
        blocks = num_blocks + -(-SPARE_SLOTS // block_size) + bool(spec.window)  # see `_tables`
        data = tuple(
            self._zeros(blocks, block_size, spec.num_kv_heads, head_dim, dtype) for _ in ("keys", "values")
        )
        return KVCache(data, spec, num_blocks, block_size)

    def write(self, key: Tensor, value: Tensor, cache: KVCache, batch: Batch) -> None:
        """Both are [rows, heads, head_dim]."""
        slots = batch.slots
        if len(slots) > SPARE_SLOTS and self._tasks.recorded is None:
            # Outside capture nothing freezes the number of real rows, so the audit need not see this read.
            rows = sum(batch.host.current[0])
            self._write(key[:rows], value[:rows], cache, slots[:rows])
            return
        spare = self._spare_slots[cache.num_blocks * cache.block_size]
        for first in range(0, len(slots), SPARE_SLOTS):
            own_key, own_value, own = (x[first : first + SPARE_SLOTS] for x in (key, value, slots))
            self._write(own_key, own_value, cache, torch.where(own < 0, spare[: len(own)], own))

    def fill_block(self, cache: KVCache, block: int, value: float) -> None:
        """By a write, since torch's operators would convert all of a 310P's cache to reach one block."""
        size, spec = cache.block_size, cache.spec
        rows = torch.full(
            (size, spec.num_kv_heads, spec.head_dim), value, dtype=cache.data[0].dtype, device=self._device
        )
        slots = torch.arange(block * size, (block + 1) * size, dtype=torch.int32, device=self._device)
        self._write(rows, rows, cache, slots)

    def read_blocks(self, cache: KVCache, blocks: list[int]) -> Tensor:
        index = torch.tensor(blocks, dtype=torch.int32, device=self._device)
        parts = (torch_npu.npu_format_cast(part, PLAIN).index_select(0, index).cpu() for part in cache.data)
        return torch.cat([self.by_slot(part, cache.spec) for part in parts], -1)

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
        super().__init__(device, tasks)
        self._mask = torch.ones(_MASK_SIDE, _MASK_SIDE, dtype=torch.int8, device="cpu").triu_(1).to(device)

    def by_slot(self, blocks: Tensor, spec: CacheSpec) -> Tensor:
        return blocks[..., : spec.head_dim]

    def _zeros(self, blocks: int, block_size: int, heads: int, head_dim: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(blocks, block_size, heads, head_dim, dtype=dtype, device=self._device)

    def _write(self, key: Tensor, value: Tensor, cache: KVCache, slots: Tensor) -> None:
        key, value = (self._widen(x, cache) for x in (key, value))
        torch_npu.npu_scatter_pa_kv_cache(key, value, *cache.data, slots, cache_mode="Norm")

    def _decode(self, query: Tensor, cache: KVCache, batch: Batch, scale: float) -> Tensor:
        query, count = self._widen(query, cache), len(query)
        keys, values = (part.flatten(2) for part in cache.data)
        settings = self._settings(query, cache, scale)
        settings["actual_seq_lengths"] = list(range(1, count + 1))

        def arguments(lengths: list[int], tables: Tensor) -> dict[str, Any]:
            padded = lengths + [1] * (count - len(lengths))
            return settings | {"actual_seq_lengths_kv": padded, "block_table": tables}

        def launch(
            lengths: list[int], query: Tensor, tables: Tensor, workspace: Tensor, *out: Tensor
        ) -> None:
            torch_npu.npu_fused_infer_attention_score.out(
                query, keys, values, **arguments(lengths, tables), workspace=workspace, out=list(out)
            )

        lengths, tables, tasks = batch.host.lengths, self._tables(cache, batch, count), self._tasks
        if tasks.recorded is None:
            out, _ = torch_npu.npu_fused_infer_attention_score(
                query, keys, values, **arguments(lengths, tables)
            )
        else:
            if (shape := (query.shape, cache.spec)) not in tasks.workspaces:
                tasks.workspaces[shape] = torch_npu._npu_fused_infer_attention_score_get_max_workspace(
                    query, keys, values, **arguments(lengths, tables)
                )
            out, unused_lse = torch.empty_like(query), query.new_empty(1)
            tasks.record(launch, lengths, query, tables, tasks.workspaces[shape], out, unused_lse)
        return out[..., : cache.spec.v_head_dim]

    def _chunks(
        self, query: Tensor, cache: KVCache, batch: Batch, counts: list[int], lengths: list[int], scale: float
    ) -> Tensor:
        out, _ = torch_npu.npu_fused_infer_attention_score(
            self._widen(query, cache),
            *(part.flatten(2) for part in cache.data),
            actual_seq_lengths=list(accumulate(counts)),
            actual_seq_lengths_kv=lengths,
            block_table=self._tables(cache, batch, len(counts)),
            **self._settings(query, cache, scale),
        )
        return out[..., : cache.spec.v_head_dim]

    def _widen(self, x: Tensor, cache: KVCache) -> Tensor:
        return _fit(x, -1, cache.data[0].shape[-1]).contiguous()

    def _tables(self, cache: KVCache, batch: Batch, count: int) -> Tensor:
        """The first sequences' block tables.

        The operator does not promise to leave masked blocks unread, and those before a window may hold NaN. So
        their entries name the cache's last block, which is never written.
        """
        tables, window, size = batch.block_tables[:count], cache.spec.window, cache.block_size
        if not window or window >= tables.shape[1] * size:
            return tables
        first = batch.lengths[:count] - (batch.query_starts[1 : count + 1] - batch.query_starts[:count])
        ends = torch.arange(size, (tables.shape[1] + 1) * size, size, dtype=torch.int32, device=self._device)
        return tables.masked_fill(ends <= (first + (1 - window)).unsqueeze(-1), len(cache.data[0]) - 1)

    def _settings(self, query: Tensor, cache: KVCache, scale: float) -> dict[str, Any]:
        window = cache.spec.window
        band = {"pre_tokens": min(window, 2**31) - 1, "next_tokens": 0} if window else {}
        return {
            "input_layout": "TND",
            "num_heads": query.shape[1],
            "num_key_value_heads": cache.spec.num_kv_heads,
            "scale": scale,
            "block_size": cache.block_size,
            "atten_mask": self._mask,
            "sparse_mode": _BAND if window else _CAUSAL,
            **band,
        }


class TiledPaging(Paging):
    """The 310P: [blocks, heads * head_dim / 16, block_size, 16], and the operators of the ATB library."""

    def __init__(self, device: torch.device, tasks: Tasks) -> None:
        super().__init__(device, tasks)
        mask = torch.full((_MASK_SIDE, _MASK_SIDE), -10000, dtype=torch.float16, device="cpu")
        self._mask = mask.triu_(1).to(device)

    def by_slot(self, blocks: Tensor, spec: CacheSpec) -> Tensor:
        return blocks.transpose(1, 2).flatten(2).unflatten(2, (spec.num_kv_heads, -1))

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
        out = query.new_empty(query.shape)
        torch_npu._npu_paged_attention_splitfuse_v2(
            **self._settings(query, cache, scale),
            block_table=batch.block_tables[: len(counts)],
            context_lens=batch.lengths[: len(counts)],
            seq_len=torch.tensor(counts, dtype=torch.int32, device="cpu"),
            mask=self._mask,
            mask_type=_COMPRESSED_MASK,
            out=out,
        )
        return out

    def _settings(self, query: Tensor, cache: KVCache, scale: float) -> dict[str, Any]:
        return {
            "query": query.contiguous(),
            "key_cache": cache.data[0],
            "value_cache": cache.data[1],
            "num_kv_heads": cache.spec.num_kv_heads,
            "num_heads": query.shape[1],
            "scale_value": scale,
        }

"""The operators that make, read and clear a KV cache. csrc/kernels/kv_cache.h has the layout."""

import math
import mmap
import sys
import weakref

import torch
from torch import Tensor

from jumar.backends.cpu.arguments import STORAGE_CODES
from jumar.backends.cpu.launcher import Launcher
from jumar.backends.cpu.memory import as_tensor
from jumar.backends.cpu.pages import reserve
from jumar.ops.operators import Operators
from jumar.ops.types import CacheSpec, KVCache

_SHELF_GROUPS = 16


class CacheOperators(Operators):
    def __init__(self, launcher: Launcher) -> None:
        super().__init__(torch.device("cpu"))
        self._launcher = launcher
        self._launch, self._empty = launcher.launch, launcher.empty
        self._panel = launcher.kernels.panel_width
        self._cache_mappings: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()

    def _panels(self, columns: int) -> int:
        return -(-columns // self._panel)

    def _record_width(self, spec: CacheSpec) -> int:
        return spec.head_dim + self._panels(spec.stored_v_head_dim) * self._panel

    def cache_bytes_per_token(self, spec: CacheSpec, dtype: torch.dtype) -> int:
        return spec.num_kv_heads * self._record_width(spec) * dtype.itemsize

    def new_cache(self, spec: CacheSpec, num_blocks: int, block_size: int, dtype: torch.dtype) -> KVCache:
        shelves = -(-self._panels(num_blocks * block_size) // _SHELF_GROUPS)
        shape = shelves, spec.num_kv_heads, _SHELF_GROUPS, self._panel * self._record_width(spec)
        memory = reserve(math.prod(shape) * dtype.itemsize)
        data = as_tensor(memory, shape, dtype)
        assert isinstance(memory.obj, mmap.mmap)
        self._cache_mappings[data.data_ptr()] = memory.obj
        return KVCache((data,), spec, num_blocks, block_size)

    def _places(self, cache: KVCache) -> Tensor:
        """Where each column of a panel row lies."""
        half, columns = self._panel // 2, torch.arange(self._panel)
        return columns % half * 2 + columns // half if cache.data[0].dtype == torch.bfloat16 else columns

    def _groups_and_lanes(self, cache: KVCache, blocks: list[int]) -> tuple[Tensor, Tensor]:
        slots = torch.tensor(blocks).unsqueeze(1) * cache.block_size + torch.arange(cache.block_size)
        return slots // self._panel, slots % self._panel

    def _slot(self, cache: KVCache, slot: int) -> tuple[Tensor, Tensor]:
        """Views of one slot: keys [heads, head_dim], and values [heads, panels, places]."""
        group, lane = divmod(slot, self._panel)
        rows = self._records(cache, group).view(cache.spec.num_kv_heads, -1, self._panel)
        keys, values = rows[:, : cache.spec.head_dim], rows[:, cache.spec.head_dim :]
        return keys[..., self._places(cache)[lane]], values.unflatten(1, (self._panel, -1))[:, lane]

    def _records(self, cache: KVCache, group: int) -> Tensor:
        """A view [heads, one record]."""
        return cache.data[0][group // _SHELF_GROUPS, :, group % _SHELF_GROUPS]

    def fill_block(self, cache: KVCache, block: int, value: float) -> None:
        slots = range(block * cache.block_size, (block + 1) * cache.block_size)
        if cache.block_size % self._panel:
            views = [view for slot in slots for view in self._slot(cache, slot)]
        else:
            views = [self._records(cache, slot // self._panel) for slot in slots[:: self._panel]]
        for view in views:
            view.fill_(value)

    def read_blocks(self, cache: KVCache, blocks: list[int]) -> Tensor:
        (data,), spec, num_blocks, size = cache
        if not all(0 <= block < num_blocks for block in blocks):
            raise ValueError(f"Blocks {blocks} are not all among the cache's {num_blocks}.")
        slots = torch.tensor(
            [block * size + offset for block in blocks for offset in range(size)], dtype=torch.int32
        )
        out = self._empty((len(blocks), size, spec.num_kv_heads, spec.head_dim + spec.stored_v_head_dim))
        widths = spec.num_kv_heads, spec.head_dim, spec.stored_v_head_dim
        self._launch("read_slots", (), slots, len(slots), data, STORAGE_CODES[data.dtype], *widths, out)
        return out.to(data.dtype)

    def clear_cache(self, cache: KVCache) -> None:
        if sys.platform == "linux":  # where dropped pages come back as zeros
            self._cache_mappings[cache.data[0].data_ptr()].madvise(mmap.MADV_DONTNEED)
        else:
            super().clear_cache(cache)

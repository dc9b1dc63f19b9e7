"""Block tables that also give each sequence the slot of its LoRA adapter, which limits the adapters in a step.

A slot is held while a sequence with its adapter runs, and a free one is reused least recently first. A sequence
that finds none waits, and others pass it. So that it cannot wait for ever, it claims a slot, which then takes only
the sequences that had arrived when that slot's turn began.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from jumar.engine.hybrid import HybridTables
from jumar.engine.kv_blocks import BlockTables
from jumar.engine.sequence import Sequence
from jumar.steps import Adapter, Capacity, Chunk

LoadAdapter = Callable[[int, Adapter], object]
"""Fills a slot on the workers, behind the plans in flight."""


@dataclass(slots=True, eq=False)
class _Slot:
    index: int
    digest: bytes | None = None
    holders: int = 0
    last_of_turn: int = 0
    """The latest seq_id that had arrived when its first holder entered."""


class _AdapterTables(BlockTables):
    def __init__(self, count: int, load: LoadAdapter, seq_ids: Collection[int], *tables: Any) -> None:
        super().__init__(*tables)
        self._load, self._seq_ids = load, seq_ids
        self._slots = [_Slot(index) for index in range(count)]  # in LRU order
        self._slot_of: dict[int, _Slot] = {}
        self._waiting: set[bytes] = set()  # the adapters that have found no slot while this step is planned

    def prefix_to_enter_with(self, seq: Sequence) -> list[int] | None:
        if seq.adapter:
            if (slot := self._find(seq.adapter)) is None:
                self._waiting.add(seq.adapter.digest)
                return None
            is_claimed = slot in self._slots[: len(self._waiting)]
            if is_claimed and seq.seq_id > slot.last_of_turn:
                return None
        return super().prefix_to_enter_with(seq)

    def open(self, seq: Sequence, hits: list[int]) -> None:
        super().open(seq, hits)
        if seq.adapter and (slot := self._find(seq.adapter)):
            if slot.digest != seq.adapter.digest:
                self._load(slot.index, seq.adapter)
                slot.digest = seq.adapter.digest
            if not slot.holders:
                slot.last_of_turn = max(self._seq_ids)
                self._touch(slot)
            slot.holders += 1
            self._slot_of[seq.seq_id] = slot

    def place(self, chunks: list[Chunk], running: dict[int, Sequence]) -> None:
        super().place(chunks, running)
        self._waiting.clear()
        for chunk in chunks:
            if slot := self._slot_of.get(chunk.seq_id):
                chunk.adapter_slot = slot.index

    def close(self, seq: Sequence) -> None:
        super().close(seq)
        if slot := self._slot_of.pop(seq.seq_id, None):
            slot.holders -= 1
            if not slot.holders:
                self._touch(slot)

    def _find(self, adapter: Adapter) -> _Slot | None:
        """The slot that has the adapter, or else the one to put it in."""
        own = [slot for slot in self._slots if slot.digest == adapter.digest]
        return next(iter(own or (slot for slot in self._slots if not slot.holders)), None)

    def _touch(self, slot: _Slot) -> None:
        """Only as a turn begins or ends, so that claims stay on the slots whose turns are oldest."""
        self._slots.remove(slot)
        self._slots.append(slot)


class _HybridAdapterTables(_AdapterTables, HybridTables):
    pass


def tables_with_adapters(
    capacity: Capacity, enable_prefix_caching: bool, load: LoadAdapter, seq_ids: Collection[int]
) -> BlockTables:
    """`seq_ids` is a live view of the unfinished sequences."""
    slots = capacity.max_loras, load, seq_ids
    if capacity.is_hybrid:
        return _HybridAdapterTables(*slots, capacity, enable_prefix_caching)
    return _AdapterTables(*slots, capacity.num_blocks, capacity.block_size, enable_prefix_caching)

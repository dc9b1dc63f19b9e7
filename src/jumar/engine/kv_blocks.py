"""The paged KV cache's bookkeeping: the pool of blocks, each sequence's block table, and the prefix cache."""

import hashlib
import struct
from collections import OrderedDict
from collections.abc import Iterable

from jumar.engine.sequence import Sequence
from jumar.steps import Chunk

_ROOT_HASH = bytes(hashlib.sha256().digest_size)


class BlockPool:
    """Reference-counted block numbers. A published block can be found by its hash, until LRU eviction.

    A block is in exactly one state: held, idle (free and published), blank (free, with nothing worth
    keeping) or untouched. Untouched blocks are only a range, so a pool of any size starts at no cost.
    """

    def __init__(self, num_blocks: int) -> None:
        self._num_blocks = num_blocks
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # the next to be evicted comes first
        self._blank: list[int] = []
        self._first_untouched = 0
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_used(self) -> int:
        return len(self._holders)

    @property
    def num_free(self) -> int:
        return self._num_blocks - len(self._holders)

    def is_held(self, block: int) -> bool:
        return block in self._holders

    def allocate(self) -> int:
        """Take a free block to write into. The caller has checked `num_free`."""
        # Blank before untouched, because KV memory becomes resident only when it is first written.
        if self._blank:
            block = self._blank.pop()
        elif self._first_untouched < self._num_blocks:
            block = self._first_untouched
            self._first_untouched += 1
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._hash_of.pop(block)]
        self._holders[block] = 1
        return block

    def share(self, blocks: Iterable[int]) -> None:
        """Hold blocks that `find` returned."""
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def release(self, table: list[int]) -> None:
        # Backwards, so that a tail is evicted before its head: without the head, it cannot be reached.
        for block in reversed(table):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._hash_of:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def find(self, block_hash: bytes) -> int | None:
        return self._block_of.get(block_hash)

    def publish(self, block: int, block_hash: bytes) -> None:
        """Make a held block findable. It is full, and nothing will write to it again."""
        duplicate = self._block_of.get(block_hash)
        if duplicate is not None:
            if duplicate in self._holders:
                return
            # The idle duplicate would be evicted ahead of the blocks that are about to chain from this one.
            self.unpublish(block_hash)
        self._block_of[block_hash] = block
        self._hash_of[block] = block_hash

    def unpublish(self, block_hash: bytes) -> None:
        if (block := self._block_of.pop(block_hash, None)) is not None:
            del self._hash_of[block]
            if block in self._idle:
                del self._idle[block]
                self._blank.append(block)

    def unpublish_all(self) -> None:
        self._blank.extend(self._idle)
        self._idle.clear()
        self._block_of.clear()
        self._hash_of.clear()


class BlockTables:
    """Gives each sequence its block table, and lets tables share their first blocks through the prefix cache.

    Only full blocks with confirmed KV are shared, so a block being written has one holder.
    """

    def __init__(self, num_blocks: int, block_size: int, enable_prefix_caching: bool) -> None:
        self.pool = BlockPool(num_blocks)
        self._block_size = block_size
        self._caching = enable_prefix_caching
        self._upcoming: set[bytes] = set()
        """Hashes that a running sequence is about to publish."""

    @property
    def num_used(self) -> int:
        return self.pool.num_used

    def reads_cache(self, seq: Sequence) -> bool:
        return self._caching and not seq.needs_every_position

    def cached_prefix(self, seq: Sequence) -> list[int] | None:
        """The blocks that a waiting sequence can start from, or None if another is computing more of them."""
        hits: list[int] = []
        if not self.reads_cache(seq):
            return hits
        # The last token is always run, for its logits.
        for index in range((len(seq.tokens) - 1) // self._block_size):
            block_hash = self._hash(seq, index)
            block = self.pool.find(block_hash)
            if block is None:
                return None if block_hash in self._upcoming else hits
            hits.append(block)
        return hits

    def prefix_to_enter_with(self, seq: Sequence) -> list[int] | None:
        """The same for a sequence whose turn has come. None lets later ones pass it."""
        return self.cached_prefix(seq)

    def fits(self, seq: Sequence, hits: list[int], headroom: int) -> bool:
        """Whether `open` would leave that many blocks free."""
        taken = self._blocks_for(len(seq.tokens)) - sum(map(self.pool.is_held, hits))
        return taken + headroom <= self.pool.num_free

    def may_outgrow(self, seq: Sequence) -> bool:
        """Whether the sequence can come to need more blocks than it has, or than `open` would give it."""
        return max(len(seq.blocks), self._blocks_for(len(seq.tokens))) * self._block_size < seq.max_positions

    def open(self, seq: Sequence, hits: list[int]) -> None:
        """Give a sequence blocks for all of its tokens, starting with `hits`."""
        self.pool.share(hits)
        seq.blocks = list(hits)
        seq.published_blocks = len(hits)
        self.grow(seq, len(seq.tokens))
        if self._caching:
            full_blocks = len(seq.tokens) // self._block_size
            self._upcoming.update(self._hash(seq, index) for index in range(len(hits), full_blocks))

    def reach(self, seq: Sequence) -> int:
        """How many positions the sequence could hold if it took every free block."""
        return (len(seq.blocks) + self.pool.num_free) * self._block_size

    def grow(self, seq: Sequence, positions: int) -> list[int]:
        """Extend the table to hold `positions`, which are within `reach`, and return the new blocks."""
        new_blocks = []
        while len(seq.blocks) * self._block_size < positions:
            new_blocks.append(self.pool.allocate())
            seq.blocks.append(new_blocks[-1])
        return new_blocks

    def room_for_draft(self, chunk: Chunk, tokens: int) -> int:
        """How many of these draft tokens the chunk is to take. Their blocks are within `reach`."""
        return tokens

    def place(self, chunks: list[Chunk], running: dict[int, Sequence]) -> None:
        """Give a finished plan's chunks whatever they need besides their blocks."""

    def publish(self, seq: Sequence, positions: int) -> None:
        """Put the full blocks among the first `positions` in the prefix cache. Their KV has been computed."""
        while self._caching and seq.published_blocks < positions // self._block_size:
            block_hash = self._hash(seq, seq.published_blocks)
            self.pool.publish(seq.blocks[seq.published_blocks], block_hash)
            self._upcoming.discard(block_hash)
            seq.published_blocks += 1

    def close(self, seq: Sequence) -> None:
        self._upcoming.difference_update(seq.block_hashes[seq.published_blocks :])
        self.pool.release(seq.blocks)
        seq.blocks = []

    def unpublish_all(self) -> None:
        self.pool.unpublish_all()

    def _blocks_for(self, positions: int) -> int:
        return -(-positions // self._block_size)

    def _hash(self, seq: Sequence, index: int) -> bytes:
        """The hash of everything that a full block's KV depends on, chained from the block before."""
        hashes, size = seq.block_hashes, self._block_size
        while len(hashes) <= index:
            first = len(hashes) * size
            digest = hashlib.sha256(hashes[-1] if hashes else _ROOT_HASH)
            digest.update(struct.pack(f"<{size}q", *seq.tokens[first : first + size]))
            for start, end, key in seq.cache_keys:
                # Clipped to the block, so that a salt over prompts of different lengths still matches.
                start, end = max(start, first), min(end, first + size)
                if start < end:
                    digest.update(struct.pack("<3q", start, end, len(key)) + key)
            hashes.append(digest.digest())
        return hashes[index]

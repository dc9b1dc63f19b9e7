"""Each sequence's table of KV blocks, and the prefix cache that lets tables share their first blocks."""

import hashlib
import struct

from jumar.engine.block_pool import BlockPool
from jumar.engine.sequence import Sequence

_ROOT_HASH = bytes(hashlib.sha256().digest_size)


class BlockTables:
    """Only full blocks with confirmed KV are shared, so a block being written has one holder."""

    def __init__(self, num_blocks: int, block_size: int, enable_prefix_caching: bool) -> None:
        self.pool = BlockPool(num_blocks)
        self._block_size = block_size
        self._caching = enable_prefix_caching
        self._upcoming: set[bytes] = set()
        """Hashes that a running sequence is about to publish."""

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

    def blocks_to_open(self, seq: Sequence, hits: list[int]) -> int:
        """How many free blocks `open` would take."""
        return self._blocks_for(len(seq.tokens)) - sum(map(self.pool.is_held, hits))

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

    def publish(self, seq: Sequence, positions: int) -> None:
        """Offer the full blocks among the first `positions`, whose KV the workers have confirmed."""
        while self._caching and seq.published_blocks < positions // self._block_size:
            block_hash = self._hash(seq, seq.published_blocks)
            self.pool.publish(seq.blocks[seq.published_blocks], block_hash)
            self._upcoming.discard(block_hash)
            seq.published_blocks += 1

    def close(self, seq: Sequence) -> None:
        self._upcoming.difference_update(seq.block_hashes[seq.published_blocks :])
        self.pool.release(seq.blocks)
        seq.blocks = []

    def _blocks_for(self, positions: int) -> int:
        return -(-positions // self._block_size)

    def _hash(self, seq: Sequence, index: int) -> bytes:
        """Names everything that the KV in a full block depends on, by chaining from the block before."""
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

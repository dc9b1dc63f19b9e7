"""Who holds which KV block, and which blocks can be found again by their hash."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """Reference-counted block numbers. A published block stays findable while free, until it is evicted.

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
        twin = self._block_of.get(block_hash)
        if twin is not None:
            if twin in self._holders:
                return
            # The idle twin would be evicted ahead of the blocks that are about to chain from this one.
            del self._idle[twin], self._hash_of[twin]
            self._blank.append(twin)
        self._block_of[block_hash] = block
        self._hash_of[block] = block_hash

    def unpublish_all(self) -> None:
        self._blank.extend(self._idle)
        self._idle.clear()
        self._block_of.clear()
        self._hash_of.clear()

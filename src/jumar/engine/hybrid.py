"""Block tables for hybrid models, in which some layers keep only a sliding window or a recurrent state.

Such layers cannot go back to an earlier position. So a prefix hit needs a snapshot: their state, or their window's
blocks, at exactly the block boundary where the hit ends. Snapshots are kept where conversations branch.

Each running sequence has a claim on the pools that covers all its plans in flight, so placing a chunk cannot fail.
"""

from array import array
from dataclasses import dataclass, field

from jumar.engine.kv_blocks import BlockPool, BlockTables
from jumar.engine.sequence import Sequence
from jumar.steps import Capacity, Chunk, HybridSlots

# Templates may render a prompt's last tokens, which open the answer, differently once the answer is history.
_GENERATION_PROMPT_TOKENS = 12


@dataclass(slots=True)
class _Holdings:
    """What one running sequence holds, besides its full block table."""

    branches: list[int]
    """The positions at which it is to leave a snapshot."""
    confirmed: int
    first_window_block: int
    window_blocks: list[int] = field(default_factory=list)
    states: dict[int, int] = field(default_factory=dict)
    """Slots, by the number of positions that their state covers."""
    borrowed: list[int] = field(default_factory=list)
    """The positions whose slots are beyond its claim: branches and draft tokens."""
    latest_snapshot: bytes | None = None
    """One that is kept only until the next, for a preemption or for the next turn."""


class HybridTables(BlockTables):
    """Adds a pool of window blocks and a pool of state slots. A model may use either."""

    def __init__(self, capacity: Capacity, enable_prefix_caching: bool) -> None:
        super().__init__(capacity.num_blocks, capacity.block_size, enable_prefix_caching)
        self._capacity = capacity
        self._windows, self._states = BlockPool(capacity.num_window_blocks), BlockPool(capacity.num_states)
        self._window_claim = capacity.window_claim
        self._claimable_blocks = self._spare_blocks = capacity.num_window_blocks - capacity.window_reserve
        self._spare_states = capacity.num_states
        self._held: dict[int, _Holdings] = {}
        self._upcoming_snapshots: set[bytes] = set()

    @property
    def num_used(self) -> int:
        """The fuller of the two pools of blocks, in the full pool's terms."""
        claimed = self._claimable_blocks - self._spare_blocks
        return max(
            super().num_used, claimed and claimed * self._capacity.num_blocks // self._claimable_blocks
        )

    def cached_prefix(self, seq: Sequence) -> list[int] | None:
        hits: list[int] = []
        shared = self._shared_blocks(seq)
        usable = window_run = 0
        for block_hash in seq.block_hashes[:shared]:
            if (block := self.pool.find(block_hash)) is None:
                break
            hits.append(block)
            window_run = 0 if self._windows.find(block_hash) is None else window_run + 1
            if self._has_snapshot(block_hash, len(hits), window_run):
                usable = len(hits)
        return hits[:usable] if self._upcoming_snapshots.isdisjoint(seq.block_hashes[usable:shared]) else None

    def fits(self, seq: Sequence, hits: list[int], headroom: int) -> bool:
        window_blocks = min(self._blocks_for(len(seq.tokens)) + 1, self._window_claim) + max(0, headroom - 1)
        return (
            super().fits(seq, hits, headroom)
            and (not self._window_claim or window_blocks <= self._spare_blocks)
            and self._state_claim(seq) <= self._spare_states
        )

    def open(self, seq: Sequence, hits: list[int]) -> None:
        size, start = self._block_size, len(hits) * self._block_size
        # The end of the prompt, the start of its last turn's answer, and where it parts from earlier prompts.
        ends = seq.prompt_len - 1, seq.prompt_len - _GENERATION_PROMPT_TOKENS, self._shared_blocks(seq) * size
        branches = sorted({end - end % size for end in ends if self._caching and end - end % size > start})
        own = self._held[seq.seq_id] = _Holdings(branches, start, self._first_in_window(start))
        self._upcoming_snapshots.update(self._hash_at(seq, position) for position in branches)
        own.window_blocks = _share(self._windows, seq.block_hashes[own.first_window_block : len(hits)])
        if hits and self._capacity.num_states:
            (own.states[start],) = _share(self._states, [self._hash_at(seq, start)])
        self._spare_blocks -= min(len(hits), self._window_claim)
        self._spare_states -= self._state_claim(seq)
        super().open(seq, hits)

    def reach(self, seq: Sequence) -> int:
        blocks = len(seq.blocks) + self._spare_blocks
        reach = super().reach(seq)
        return reach if blocks >= self._window_claim else min(reach, blocks * self._block_size)

    def grow(self, seq: Sequence, positions: int) -> list[int]:
        unclaimed = max(0, self._window_claim - len(seq.blocks))
        new_blocks = super().grow(seq, positions)
        self._spare_blocks -= min(len(new_blocks), unclaimed)
        return new_blocks

    def room_for_draft(self, chunk: Chunk, tokens: int) -> int:
        if not self._capacity.num_states:
            return tokens
        # Any draft token may be the last accepted, so each needs a slot.
        tokens = min(tokens, self._spare_states) if chunk.count == 1 else 0
        self._borrow(self._held[chunk.seq_id], list(range(chunk.start + 2, chunk.start + 2 + tokens)))
        return tokens

    def place(self, chunks: list[Chunk], running: dict[int, Sequence]) -> None:
        for chunk in chunks:
            own, end = self._held[chunk.seq_id], chunk.start + chunk.count
            if self._window_claim:
                missing = self._blocks_for(end) - own.first_window_block - len(own.window_blocks)
                own.window_blocks += [self._windows.allocate() for _ in range(missing)]
            writes = {
                at: self._states.allocate() for at in self._states_to_write(running[chunk.seq_id], chunk)
            }
            own.states |= writes
            table = array("i", own.window_blocks)
            chunk.hybrid = HybridSlots(own.first_window_block, table, own.states.get(chunk.start, -1), writes)

    def publish(self, seq: Sequence, positions: int) -> None:
        """Also keep the snapshots that are now confirmed, and free all that the sequence cannot return to."""
        super().publish(seq, positions)
        own = self._held[seq.seq_id]
        own.confirmed = positions
        while own.branches and own.branches[0] <= positions:
            branch = own.branches.pop(0)
            self._upcoming_snapshots.discard(self._hash_at(seq, branch))
            self._publish_window(seq, own, branch)
            if branch in own.states:
                self._states.publish(own.states[branch], self._hash_at(seq, branch))
        self._renew_latest_snapshot(seq, own)

        live = range(positions, seq.scheduled + 1)
        self._states.release([own.states.pop(at) for at in list(own.states) if at not in live])
        borrowed = [at for at in own.borrowed if at in live[1:]]
        self._spare_states += len(own.borrowed) - len(borrowed)
        own.borrowed = borrowed

        first = self._first_in_window(positions - positions % self._block_size)
        passed, end = first - own.first_window_block, self._blocks_for(seq.scheduled) - own.first_window_block
        self._windows.release(own.window_blocks[:passed] + own.window_blocks[end:])
        own.first_window_block, own.window_blocks = first, own.window_blocks[passed:end]

    def close(self, seq: Sequence) -> None:
        own = self._held.pop(seq.seq_id)
        self._upcoming_snapshots.difference_update(self._hash_at(seq, branch) for branch in own.branches)
        if self._caching:
            self._publish_window(seq, own, own.confirmed - own.confirmed % self._block_size)
        self._windows.release(own.window_blocks)
        self._states.release(list(own.states.values()))
        self._spare_blocks += min(len(seq.blocks), self._window_claim)
        self._spare_states += self._state_claim(seq) + len(own.borrowed)
        super().close(seq)

    def unpublish_all(self) -> None:
        for pool in (self.pool, self._windows, self._states):
            pool.unpublish_all()

    def _shared_blocks(self, seq: Sequence) -> int:
        """How many of a waiting sequence's first blocks another has computed, or is about to."""
        most = (len(seq.tokens) - 1) // self._block_size if self.reads_cache(seq) else 0
        for index in range(most):
            block_hash = self._hash(seq, index)
            if self.pool.find(block_hash) is None and block_hash not in self._upcoming:
                return index
        return most

    def _has_snapshot(self, block_hash: bytes, blocks: int, window_run: int) -> bool:
        """Whether a hit can end after that many blocks, of which the last `window_run` have their window block."""
        has_state = not self._capacity.num_states or self._states.find(block_hash) is not None
        in_window = blocks - self._first_in_window(blocks * self._block_size)
        return has_state and window_run >= in_window

    def _first_in_window(self, position: int) -> int:
        """The first window block that a query at this position reads. With no window, that is its own."""
        return max(0, position - max(0, self._capacity.window - 1)) // self._block_size

    def _hash_at(self, seq: Sequence, position: int) -> bytes:
        return self._hash(seq, position // self._block_size - 1)

    def _publish_window(self, seq: Sequence, own: _Holdings, position: int) -> None:
        for index in range(self._first_in_window(position), position // self._block_size):
            self._windows.publish(own.window_blocks[index - own.first_window_block], self._hash(seq, index))

    def _state_claim(self, seq: Sequence) -> int:
        """A confirmed state, one for each plan in flight, and one to run a token again whose mask was late."""
        if not self._capacity.num_states:
            return 0
        return 1 + self._capacity.steps_in_flight + (seq.sampling.constraint is not None)

    def _states_to_write(self, seq: Sequence, chunk: Chunk) -> list[int]:
        if not self._capacity.num_states:
            return []
        own, end = self._held[seq.seq_id], chunk.start + chunk.count
        first = end - len(chunk.draft) - (chunk.samples > 0 and seq.sampling.constraint is not None)
        first = max(first, chunk.start + 1)
        branches = [at for at in own.branches if chunk.start < at < first][: self._spare_states]
        self._borrow(own, branches)
        return [*branches, *range(first, end + 1)]

    def _borrow(self, own: _Holdings, positions: list[int]) -> None:
        own.borrowed += positions
        self._spare_states -= len(positions)

    def _renew_latest_snapshot(self, seq: Sequence, own: _Holdings) -> None:
        """Steps write their states to fresh slots, so one that falls on a block boundary is a snapshot for free."""
        boundary = own.confirmed - own.confirmed % self._block_size
        if not self._caching or boundary not in own.states:
            return
        if self._states.find(block_hash := self._hash_at(seq, boundary)) is None:
            if own.latest_snapshot:
                self._states.unpublish(own.latest_snapshot)
            self._states.publish(own.states[boundary], block_hash)
            own.latest_snapshot = block_hash


def _share(pool: BlockPool, hashes: list[bytes]) -> list[int]:
    blocks = [block for block in map(pool.find, hashes) if block is not None]
    pool.share(blocks)
    return blocks

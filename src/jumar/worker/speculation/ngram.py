"""Drafts from the sequence's own text: whatever followed its last few tokens when they came before."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import cycle, islice

from jumar.worker.host_inputs import DeviceArray
from jumar.worker.speculation.proposer import Advance, Proposer

_MOST_CANDIDATES = 16


class NgramIndex:
    """Chains the places where each n-gram of the shortest length ends, as a compressor's match finder does."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest
        self._latest: dict[int, int] = {}  # by an n-gram's hash
        self._earlier = array("i", [0] * shortest)  # by a place, the same n-gram's place before it, or 0
        self._distance = 0  # how far back the last match was

    def continuation(self, tokens: list[int], length: int, count: int) -> list[int]:
        """A draft of what follows tokens[:length], which may only grow from call to call."""
        if length <= self._shortest:
            return []
        self._extend(tokens, length)
        best, source = self._shortest - 1, 0
        for end in islice(self._candidates(length), _MOST_CANDIDATES):
            most, matched = min(self._longest, end), 0
            while matched < most and tokens[end - matched - 1] == tokens[length - matched - 1]:
                matched += 1
            if matched > best:
                best, source = matched, end
                if best == self._longest:
                    break
        if not source:
            return []
        self._distance = length - source
        # A copy that catches up with its source goes round again.
        return list(islice(cycle(tokens[source : min(length, source + count)]), count))

    def _extend(self, tokens: list[int], length: int) -> None:
        latest, earlier, first = self._latest, self._earlier, len(self._earlier)
        columns = (tokens[first - back : length - back + 1] for back in range(1, self._shortest + 1))
        for end, key in enumerate(map(hash, zip(*columns, strict=True)), first):
            earlier.append(latest.get(key, 0))
            latest[key] = end

    def _candidates(self, length: int) -> Iterator[int]:
        """Where to draft from. A copy in progress goes on from where it was, even if a later match exists."""
        if self._distance:
            yield length - self._distance
        end = length
        while end := self._earlier[end]:
            yield end


class NgramProposer(Proposer):
    def __init__(self, shortest: int, longest: int) -> None:
        self._lengths = shortest, longest
        self._indexes: dict[int, NgramIndex] = {}

    def propose(self, advances: Sequence[Advance], hidden: DeviceArray | None) -> dict[int, list[int]]:
        drafts = {}
        for advance in advances:
            if not advance.num_draft_tokens:
                continue
            if (index := self._indexes.get(advance.seq_id)) is None:
                index = self._indexes[advance.seq_id] = NgramIndex(*self._lengths)
            if draft := index.continuation(advance.tokens, advance.confirmed + 1, advance.num_draft_tokens):
                drafts[advance.seq_id] = draft
        return drafts

    def forget(self, seq_id: int) -> None:
        self._indexes.pop(seq_id, None)

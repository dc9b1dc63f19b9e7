"""Which replica gets a sequence: the least busy, unless another probably has much of its prompt cached."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile

from jumar.engine.messages import SequenceRequest
from jumar.steps import Capacity

# Prompts are compared in runs of this many tokens, whatever the size of a KV block.
_RUN = 16
_MOST_RUNS = 2**16  # remembered for each replica, in about 10 MiB
# Shares of a prompt are rounded down to eighths, so that a chat template's opening attracts nothing.
_GRADES = 8


@dataclass(slots=True)
class _Load:
    room: int
    """How many runs its KV cache can hold."""
    sequences: int = 0
    tokens: int = 0
    last_turn: int = 0
    runs: OrderedDict[int, None] = field(default_factory=OrderedDict)  # the next to be forgotten comes first


class Router:
    """Knows the replicas that are up. What it remembers of their caches is a guess, which costs only time."""

    def __init__(self, by_prefix: bool) -> None:
        self._by_prefix = by_prefix
        self._loads: dict[int, _Load] = {}
        self._turns = count(1)
        self._latest: object = None
        self._latest_runs: list[int] = []

    def join(self, replica: int, capacity: Capacity) -> None:
        self._loads[replica] = _Load(min(capacity.num_blocks * capacity.block_size // _RUN, _MOST_RUNS))

    def leave(self, replica: int) -> None:
        del self._loads[replica]

    def sequences(self, replica: int) -> int:
        return self._loads[replica].sequences

    def assign(self, request: SequenceRequest, among: Sequence[int]) -> int:
        """A whole prompt in the cache is worth a lead of two sequences, and of a quarter of the least load."""
        if self._by_prefix and (request.prompt, request.cache_keys) != self._latest:  # choices share theirs
            self._latest, self._latest_runs = (request.prompt, request.cache_keys), _runs(request)
        runs = self._latest_runs
        lead = 2 + min(map(self.sequences, among)) / 4

        def cost(replica: int) -> tuple[float, int, int]:
            load = self._loads[replica]
            cached = _RUN * len(list(takewhile(load.runs.__contains__, runs)))
            share = _GRADES * cached // len(request.prompt) / _GRADES
            return load.sequences - lead * share, load.tokens, load.last_turn

        chosen = min(among, key=cost)
        load = self._loads[chosen]
        load.sequences += 1
        load.tokens += len(request.prompt)
        load.last_turn = next(self._turns)
        for run in reversed(runs):  # as in the cache, a tail goes before its head
            load.runs[run] = None
            load.runs.move_to_end(run)
        while len(load.runs) > load.room:
            load.runs.popitem(last=False)
        return chosen

    def release(self, request: SequenceRequest, replica: int) -> None:
        load = self._loads[replica]
        load.sequences -= 1
        load.tokens -= len(request.prompt)

    def forget_prefixes(self) -> None:
        for load in self._loads.values():
            load.runs.clear()


def _runs(request: SequenceRequest) -> list[int]:
    """Each hash names the prompt up to a run's end, with its salt and images. The last token is never cached."""
    prompt, hashes, chained = request.prompt, [], 0
    for first in range(0, len(prompt) - _RUN, _RUN):
        keys = [key for start, end, key in request.cache_keys if start < first + _RUN and first < end]
        chained = hash((chained, *prompt[first : first + _RUN], *keys))
        hashes.append(chained)
    return hashes

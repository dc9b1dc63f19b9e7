"""Which replica runs each unfinished sequence, and all that another would need to resume it."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, takewhile

from jumar.engine.messages import SequenceRequest, SequenceUpdate
from jumar.errors import EngineError
from jumar.replicas.channel import Add
from jumar.replicas.quarantine import Loss, LossRecord
from jumar.steps import Capacity

# Prompts are compared in runs of this many tokens, whatever the size of a KV block.
_RUN = 16
_MOST_RUNS = 2**16  # remembered for each replica, in about 10 MiB
# Shares of a prompt are rounded down to eighths, so that a chat template's opening attracts nothing.
_GRADES = 8

Failures = dict[int, EngineError]
"""The errors of sequences that have been taken out of the table, by seq_id."""


@dataclass(slots=True)
class _ReplicaLoad:
    room: int
    """How many runs its KV cache can hold."""
    sequences: int = 0
    groups: Counter[int] = field(default_factory=Counter)
    tokens: int = 0
    last_turn: int = 0
    runs: OrderedDict[int, None] = field(default_factory=OrderedDict)  # in LRU order


class Router:
    """Picks the least busy replica, unless another probably has much of the prompt in its prefix cache.

    What it remembers of their caches is an estimate; a wrong one costs only time.
    """

    def __init__(self, by_prefix: bool) -> None:
        self._by_prefix = by_prefix
        self._loads: dict[int, _ReplicaLoad] = {}
        self._turns = count(1)
        self._latest: object = None
        self._latest_runs: list[int] = []

    def join(self, replica: int, capacity: Capacity) -> None:
        self._loads[replica] = _ReplicaLoad(
            min(capacity.num_blocks * capacity.block_size // _RUN, _MOST_RUNS)
        )

    def leave(self, replica: int) -> None:
        del self._loads[replica]

    def sequences(self, replica: int) -> int:
        return self._loads[replica].sequences

    def groups(self, replica: int) -> int:
        """How many clients' requests it has. Each sequence of an offline batch counts as one."""
        return len(self._loads[replica].groups)

    def assign(self, request: SequenceRequest, among: Sequence[int]) -> int:
        """Choose a replica. A fully cached prompt outweighs two sequences plus a quarter of the least load."""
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
        load.groups[_group(request)] += 1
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
        load.groups[group := _group(request)] -= 1
        if not load.groups[group]:
            del load.groups[group]
        load.tokens -= len(request.prompt)

    def forget_prefixes(self) -> None:
        for load in self._loads.values():
            load.runs.clear()


def _group(request: SequenceRequest) -> int:
    return request.seq_id if request.group is None else request.group


def _runs(request: SequenceRequest) -> list[int]:
    """Each hash names the prompt up to a run's end, with its salt and images. The last token is never cached."""
    prompt, hashes, chained = request.prompt, [], 0
    for first in range(0, len(prompt) - _RUN, _RUN):
        keys = [key for start, end, key in request.cache_keys if start < first + _RUN and first < end]
        chained = hash((chained, *prompt[first : first + _RUN], *keys))
        hashes.append(chained)
    return hashes


@dataclass(slots=True)
class _Entry:
    request: SequenceRequest
    generated: list[int] = field(default_factory=list)
    replica: int | None = None
    admitted: bool = False
    """Whether its present replica has scheduled it."""
    record: LossRecord | None = None

    def remainder(self) -> SequenceRequest:
        """The request that resumes it. Samples, penalties and masks depend only on the tokens so far."""
        if not self.generated:
            return self.request
        sampling = replace(self.request.sampling, prompt_logprobs=None)  # they came with the first token
        return replace(self.request, sampling=sampling, generated=tuple(self.generated))


class RequestTable:
    """The unfinished sequences. It does no I/O: the pool tells it what has happened, and sends what `place` returns."""

    def __init__(self, replicas: int, enable_prefix_caching: bool, priorities: bool = False) -> None:
        self._holds_back = replicas > 1 and not priorities  # only an engine's queue is ordered by priority
        self.router = Router(by_prefix=enable_prefix_caching and replicas > 1)
        self._capacities: dict[int, Capacity] = {}  # of the replicas that are up
        self._entries: dict[int, _Entry] = {}
        self._unplaced: OrderedDict[int, _Entry] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, seq_id: int) -> bool:
        return seq_id in self._entries

    @property
    def unplaced(self) -> Collection[int]:
        return self._unplaced.keys()

    def add(self, requests: Iterable[SequenceRequest]) -> None:
        for request in requests:
            self._entries[request.seq_id] = self._unplaced[request.seq_id] = _Entry(request)

    def remove(self, seq_id: int) -> int | None:
        """Forget a sequence, and return the replica that had it, if any. An unknown id is ignored."""
        self._unplaced.pop(seq_id, None)
        entry = self._entries.pop(seq_id, None)
        if entry is None or entry.replica is None:
            return None
        self.router.release(entry.request, entry.replica)
        return entry.replica

    def admit(self, seq_id: int) -> None:
        self._entries[seq_id].admitted = True

    def advance(self, update: SequenceUpdate) -> None:
        self._entries[update.seq_id].generated += update.tokens
        if update.finish_reason:
            self.remove(update.seq_id)

    def join(self, replica: int, capacity: Capacity) -> None:
        self._capacities[replica] = capacity
        self.router.join(replica, capacity)

    def lose(self, replica: int, loss: Loss) -> tuple[list[int], Failures]:
        """Take a replica out. Returns which of its sequences will go on elsewhere, and which have failed."""
        del self._capacities[replica]
        self.router.leave(replica)
        moved, failures = [], {}
        for seq_id, entry in list(self._entries.items()):
            if entry.replica != replica:
                continue
            error = _record_loss(entry, loss)
            entry.replica, entry.admitted = None, False
            if error:
                failures[seq_id] = error
                del self._entries[seq_id]
            else:
                moved.append(seq_id)
        if loss.alone in failures:
            for entry in self._entries.values():
                if entry.record:
                    entry.record.losses = 0  # now they are explained
        # In order of arrival, so that those who were interrupted come first.
        self._unplaced = OrderedDict(item for item in self._entries.items() if item[1].replica is None)
        return moved, failures

    def place(self, unresponsive: Collection[int] = ()) -> tuple[dict[int, Add], Failures]:
        """What to send to each replica, first come, first served."""
        commands: dict[int, Add] = {}
        failures: Failures = {}
        up = [replica for replica in self._capacities if replica not in unresponsive] or [*self._capacities]
        while up and self._unplaced:
            seq_id, entry = next(iter(self._unplaced.items()))
            context, roomy = self._roomiest(entry.request, up)
            request = entry.request
            needed = len(request.prompt) + len(entry.generated) + bool(request.max_tokens)
            if needed > context:
                self.remove(seq_id)
                failures[seq_id] = EngineError(
                    f"The request needs a context of {needed} tokens, but after a restart there is memory for "
                    f"only {context}. Shorten the prompt, or free some memory and restart the server."
                )
                continue
            if not (among := list(filter(self._has_room, roomy))):
                break
            del self._unplaced[seq_id]
            entry.replica = self.router.assign(request, among)
            command = commands.setdefault(entry.replica, Add([]))
            command.sequences.append(entry.remainder())
            record = entry.record
            if record and record.suspect_from is not None and record.generated == len(entry.generated):
                command.suspects[seq_id] = record.suspect_from
        return commands, failures

    def _roomiest(self, request: SequenceRequest, up: list[int]) -> tuple[int, list[int]]:
        """The replicas whose context holds the most of the whole answer. A restart may have shortened one."""
        contexts = {replica: self._capacities[replica].max_model_len for replica in up}
        context = min(len(request.prompt) + request.max_tokens, max(contexts.values()))
        return context, [replica for replica in up if contexts[replica] >= context]

    def _has_room(self, replica: int) -> bool:
        """Whether it queues at most half a batch. The rest stay here, for whichever is free or back first.

        A request's choices count once, or they would keep a newcomer from the engine that could give it a seat.
        """
        batch = self._capacities[replica].max_num_seqs
        return not self._holds_back or self.router.groups(replica) <= batch + batch // 2


def _record_loss(entry: _Entry, loss: Loss) -> EngineError | None:
    """Count the loss against the sequence. Returns its error, if it must not run again."""
    generated = len(entry.generated)
    latest_position = len(entry.request.prompt) + generated - 1
    if entry.record and loss.alone == entry.request.seq_id:
        # With steps overlapped, a suspect may have delivered a token and still be running alone.
        entry.record.generated = generated
        return entry.record.met_alone(loss)
    if entry.record is None or entry.record.generated < generated:
        entry.record = LossRecord(generated)
    if loss.alone is not None:
        return None
    return entry.record.met(loss, latest_position if entry.admitted else None)

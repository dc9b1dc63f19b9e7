"""Every unfinished sequence: where it runs, and all that another replica would need to go on with it."""

from collections import OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from jumar.engine.messages import SequenceRequest, SequenceUpdate
from jumar.errors import EngineError
from jumar.replicas.channel import Add
from jumar.replicas.quarantine import Loss, Record
from jumar.replicas.routing import Router
from jumar.steps import Capacity

Failures = dict[int, EngineError]
"""By seq_id. These sequences are no longer in the ledger."""


@dataclass(slots=True)
class _Entry:
    request: SequenceRequest
    generated: list[int] = field(default_factory=list)
    replica: int | None = None
    admitted: bool = False
    """By its present replica."""
    record: Record | None = None

    def remainder(self) -> SequenceRequest:
        """SamplingInputs, penalties and masks are functions of the tokens, so these are a sequence's whole state."""
        if not self.generated:
            return self.request
        sampling = replace(self.request.sampling, prompt_logprobs=None)  # they came with the first token
        return replace(self.request, sampling=sampling, generated=tuple(self.generated))


class RequestTable:
    """No I/O and no clock: the pool tells it what has happened, and sends what `place` returns."""

    def __init__(self, replicas: int, enable_prefix_caching: bool) -> None:
        self._several = replicas > 1
        self.router = Router(by_prefix=enable_prefix_caching and self._several)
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
        """The replica that has it, if any. An unknown id is ignored."""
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
        """Which of its sequences will go on elsewhere, and which have failed."""
        del self._capacities[replica]
        self.router.leave(replica)
        moved, failures = [], {}
        for seq_id, entry in list(self._entries.items()):
            if entry.replica != replica:
                continue
            error = _judge(entry, loss)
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
            if not (among := list(filter(self._has_seat, roomy))):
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

    def _has_seat(self, replica: int) -> bool:
        """A replica queues half a batch. The rest stay here, for whichever is free or back first."""
        batch = self._capacities[replica].max_num_seqs
        return not self._several or self.router.sequences(replica) <= batch + batch // 2


def _judge(entry: _Entry, loss: Loss) -> EngineError | None:
    generated = len(entry.generated)
    latest_position = len(entry.request.prompt) + generated - 1
    if entry.record and loss.alone == entry.request.seq_id:
        # With steps overlapped, a suspect may have delivered a token and still be on trial.
        entry.record.generated = generated
        return entry.record.met_alone(loss)
    if entry.record is None or entry.record.generated < generated:
        entry.record = Record(generated)
    if loss.alone is not None:
        return None
    return entry.record.met(loss, latest_position if entry.admitted else None)

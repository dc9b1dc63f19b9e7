"""The scheduler's policy, on plain numbers: whose prompt runs next, who gives up a seat, and how long a step is."""

import math
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter, mul

from jumar.steps import Chunk

STEP_SECONDS = 0.15
_SHARED_DECODE_STEPS = 3  # of one sequence; so on a slow model, prompts get two thirds of the time
_LONE_DECODE_STEPS = 32  # so that a step's fixed cost is a few percent of it
_FEWEST_ROWS = 8  # in a chunk that does not end its prompt
_LARGE_SHARE = 1 / 8  # of the seats; a group with less is one request among many, and keeps them
_MOST_PASSES = 2  # steps in a row, so the oldest prompt leads at least one step in three
_LEAST_COST = 1e-12  # seconds; a cost that had underflowed could never rise again
_OWED_A_SEAT, _OVERDUE = -2, -1  # sizes that go before any prompt's

by_rank = attrgetter("priority", "size", "arrival")
_by_age = attrgetter("priority", "arrival")
_start = attrgetter("start")


@dataclass(slots=True, eq=False)
class Ticket:
    """A sequence's place among the others. A group is one client's request, or None for an offline batch."""

    seq_id: int
    group: int | None
    priority: int
    arrival: int
    size: int = 0
    """The prompt tokens that it has left, and those of its group before it. Always 0 offline."""
    waits: bool = True
    choices: list["Ticket"] = field(default_factory=list)
    """The later choices of its prompt."""


class FairQueue:
    """Orders prompts by priority, and then shortest first, with turns for the oldest so that none starves."""

    def __init__(self) -> None:
        self.waiting: list[Ticket] = []  # by rank
        self.groups: Counter[int | None] = Counter()  # unfinished sequences
        self._seats: Counter[int | None] = Counter()  # those of them that are running
        self._by_age: list[Ticket] = []  # `waiting` again
        self._latest = self._latest_prompt = Ticket(0, None, 0, 0)
        self._passes = 0

    def enter(self, seq_id: int, group: int | None, priority: int, tokens: int, choice: int = 0) -> Ticket:
        """Queue a sequence that has so many tokens to run. A group's come one after another."""
        before = self._latest
        self._latest = ticket = Ticket(seq_id, group, priority, before.arrival + 1)
        if group is not None:
            ticket.size = tokens + (before.size if before.group == group else 0)
            if choice and self._latest_prompt.group == group:
                self._latest_prompt.choices.append(ticket)
            else:
                self._latest_prompt = ticket
        self.groups[group] += 1
        self._insert(ticket)
        return ticket

    def seat(self, ticket: Ticket) -> None:
        self._remove(ticket)
        self._seats[ticket.group] += 1

    def unseat(self, ticket: Ticket) -> None:
        """Put a preempted sequence back, ahead of those that have not begun."""
        _count_down(self._seats, ticket.group)
        ticket.size = 0
        self._insert(ticket)

    def leave(self, ticket: Ticket) -> None:
        if ticket.waits:
            self._remove(ticket)
        else:
            _count_down(self._seats, ticket.group)
        _count_down(self.groups, ticket.group)

    def serve(self, ticket: Ticket, left: int) -> None:
        """Note that a prompt has been given rows, and has so many left. Once it is done, its choices are short."""
        if ticket.group is not None:
            ticket.size = left
        if not left:
            for place, choice in enumerate(ticket.choices, 1):
                self._resize(choice, min(choice.size, place * _FEWEST_ROWS))

    def end_step(self, leader: Ticket, begun: Sequence[Ticket]) -> None:
        """Note which prompt went first, and which are unfinished. One that has been passed enough is next."""
        oldest = min([leader, *begun, *self._by_age[:1]], key=_by_age)
        self._passes = 0 if oldest is leader else self._passes + 1
        if self._passes >= _MOST_PASSES:
            # The oldest of all may be waiting for a prefix or an image of one that has begun.
            for ticket in oldest, min(begun, key=_by_age, default=oldest):
                self._resize(ticket, min(ticket.size, _OVERDUE))

    def claim_seat(self, running: Sequence[Ticket]) -> Ticket | None:
        """Find a group with two seats more than one that waits. That one moves to the front of the queue.

        Returns the sequence that should make way, which is its group's last in `running`.
        """
        seats, priority = self._seats, self.waiting[0].priority
        crowd = [(seats[each.group], at) for at, each in enumerate(running) if each.priority >= priority]
        most, last = max(crowd, default=(0, 0))
        if not any(seats[group] < min(most - 1, size) for group, size in self.groups.items()):
            return None
        for ticket in self.waiting:
            if ticket.priority > priority:
                break
            if seats[ticket.group] < most - 1:
                self._resize(ticket, _OWED_A_SEAT)
                return running[last]
        return None

    @property
    def is_uneven(self) -> bool:
        """Whether one of several groups has a large share of the seats."""
        seats = self._seats.values()
        return len(self.groups) > 1 and max(seats, default=0) > max(1, _LARGE_SHARE * sum(seats))

    def _resize(self, ticket: Ticket, size: int) -> None:
        if waits := ticket.waits:
            self._remove(ticket)
        ticket.size = size
        if waits:
            self._insert(ticket)

    def _insert(self, ticket: Ticket) -> None:
        ticket.waits = True
        insort(self.waiting, ticket, key=by_rank)
        insort(self._by_age, ticket, key=_by_age)

    def _remove(self, ticket: Ticket) -> None:
        ticket.waits = False
        for tickets, key in (self.waiting, by_rank), (self._by_age, _by_age):
            del tickets[bisect_left(tickets, key(ticket), key=key)]


def _count_down(counts: Counter[int | None], group: int | None) -> None:
    counts[group] -= 1
    if not counts[group]:
        del counts[group]


class StepTimes:
    """Predicts a step's time, as a sum of six costs that are learned from the steps that run."""

    def __init__(self, least_chunk: int = 1) -> None:
        self._fewest_rows = max(least_chunk, _FEWEST_ROWS)
        row = 1e-3  # a small model on a few cores; the first step corrects it
        self._costs = [8 * row, row, row / 1024, row, row / 4096, row / 2]
        """Seconds for a step, a sample, a cached token read, a prompt row, a query-key pair and a scored row."""
        self._has_measured = False

    def record(self, chunks: Sequence[Chunk], seconds: float) -> None:
        """Correct all costs alike, as a machine's speed varies, and each by its part in this step (NLMS)."""
        amounts = [1.0, len(chunks), sum(map(_start, chunks)), 0, 0, 0]
        for chunk in [chunk for chunk in chunks if chunk.count > 1]:
            amounts[3] += chunk.count
            amounts[4] += chunk.count * (chunk.start + chunk.count / 2)
            amounts[5] += chunk.count * chunk.score_prompt
        parts = list(map(mul, self._costs, amounts))
        predicted = sum(parts)
        ratio, common, own = max(seconds, 1e-6) / predicted, 1.0, 0.0
        if self._has_measured:
            ratio = min(max(ratio, 1 / 3), 3)  # any one step may have been held up
            common, own = 0.25, 0.25 * predicted / sum(map(mul, parts, parts))
        self._has_measured = True
        # The step's cost takes only the common correction. That anchors it, or unused costs would drift for ever.
        parts[0] = 0
        self._costs = [
            max(cost * ratio ** (common + own * part), _LEAST_COST)
            for cost, part in zip(self._costs, parts, strict=True)
        ]

    def for_prompts(self, decodes: Sequence[Chunk], alone: bool) -> float:
        """The seconds that prompts may add to a step. A group that is `alone` can only delay a newcomer."""
        step, sample, read = self._costs[:3]
        decoding = step + sample * len(decodes) + read * sum(map(_start, decodes))
        limit = max(STEP_SECONDS, (_LONE_DECODE_STEPS if alone else _SHARED_DECODE_STEPS) * (step + sample))
        return max(limit - decoding, decoding)  # half of a step, however many sequences decode

    def fit(self, seconds: float, start: int, wanted: int, scored: bool) -> tuple[int, float]:
        """How many of `wanted` rows from position `start` on to run in that time, and the time then left."""
        _, sample, read, row, pair, score = self._costs
        seconds = max(seconds - sample - read * start, 0)
        row += pair * start + score * scored
        # The root of: rows * row + rows**2 * pair / 2 = seconds.
        most = 2 * seconds / (row + math.sqrt(row * row + 2 * pair * seconds))
        if wanted > (count := max(int(most), self._fewest_rows)):
            return count, 0
        return wanted, seconds - wanted * (row + pair * wanted / 2)

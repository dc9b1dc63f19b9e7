"""How long drafts should be: their odds and their costs are learned from the steps that the engine runs."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from statistics import median

_ODDS_MEMORY = 200  # guesses at one level of streak
_STREAK_LEVELS = 7
_FRESH_STEPS = 32
_TIMINGS_KEPT = 5


class Odds:
    """The chance that a guess is right, by how many in a row were right before it.

    A streak tells copying from a chance match, and an easy passage from a hard one, whatever the proposer.
    """

    def __init__(self) -> None:
        self._chances = [1 - 1 / (2 + 2**level // 2) for level in range(_STREAK_LEVELS)]
        self._weights = [2] * _STREAK_LEVELS

    def chance(self, streak: int) -> float:
        return self._chances[_level(streak)]

    def record(self, streak: int, right: bool) -> None:
        level = _level(streak)
        self._weights[level] = weight = min(self._weights[level] + 1, _ODDS_MEMORY)
        self._chances[level] += (right - self._chances[level]) / weight


def _level(streak: int) -> int:
    return min(streak.bit_length(), _STREAK_LEVELS - 1)


class _Price:
    """A share of a plain step's time. Unpaid, it sinks until it is tried again, so no bad reading lasts."""

    def __init__(self) -> None:
        self._paid: deque[float] = deque(maxlen=_TIMINGS_KEPT)
        self._when = 0

    def record(self, share: float, now: int) -> None:
        self._paid.append(max(share, 0))
        self._when = now

    def expect(self, untried: float, now: int) -> float:
        return (median(self._paid) if self._paid else untried) * 0.5 ** ((now - self._when) // _FRESH_STEPS)


class _Timings:
    """Of decode steps with about one number of sequences."""

    def __init__(self) -> None:
        self.steps = 0
        self.plain: deque[tuple[int, float]] = deque(maxlen=_TIMINGS_KEPT)
        self.row = _Price()  # of verifying one draft token
        self.depth = _Price()  # of making every draft one token longer

    def plain_seconds(self) -> float | None:
        """None if it is time to measure again: contexts grow, and a machine's speed drifts."""
        fresh = [seconds for when, seconds in self.plain if self.steps - when < _FRESH_STEPS]
        return median(fresh) if fresh else None


class DraftLengthPolicy:
    def __init__(self) -> None:
        self.odds = Odds()
        self._timings: defaultdict[int, _Timings] = defaultdict(_Timings)

    def record_step(
        self, sequences: int, draft_rows: int, seconds: float, depth: int, drafting: float
    ) -> None:
        """A decode step took `seconds`, and then `drafting` more to make drafts of up to `depth` tokens."""
        timings = self._timings_for(sequences)
        if not draft_rows and seconds > 0:
            timings.plain.append((timings.steps, seconds))
        if plain := timings.plain_seconds():
            if draft_rows:
                timings.row.record((seconds / plain - 1) / draft_rows, timings.steps)
            if depth:
                timings.depth.record(drafting / plain / depth, timings.steps)
        timings.steps += 1

    def choose(self, sequences: int, offers: Sequence[tuple[int, int]], unmade: bool) -> list[int]:
        """For each offer of (streak, most tokens), the length that gives the batch the most tokens a second.

        `unmade` drafts have yet to be paid for.
        """
        timings = self._timings_for(sequences)
        if timings.plain_seconds() is None:
            return [0] * len(offers)
        row = timings.row.expect(0.5 / (sequences + 4), timings.steps)
        deeper = timings.depth.expect(0.1, timings.steps) if unmade else 0

        candidates = []
        for index, (streak, most) in enumerate(offers):
            chance = 1.0
            for length in range(1, most + 1):
                chance *= self.odds.chance(streak + length - 1)
                if chance <= row * sequences:  # the row would yield less than plain decoding does in its time
                    break
                candidates.append((-chance, length, index))
        candidates.sort()  # likeliest first, which keeps each draft's tokens in order

        tokens = best_rate = float(sequences)
        depth = best_rows = 0
        for rows, (negated, length, _) in enumerate(candidates, 1):
            tokens -= negated
            depth = max(depth, length)
            if (rate := tokens / (1 + row * rows + deeper * depth)) > best_rate:
                best_rate, best_rows = rate, rows
        lengths = [0] * len(offers)
        for _, length, index in candidates[:best_rows]:
            lengths[index] = length
        return lengths

    def _timings_for(self, sequences: int) -> _Timings:
        return self._timings[round(4 * math.log2(sequences))]

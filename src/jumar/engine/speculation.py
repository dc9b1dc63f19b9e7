"""The engine's side of speculation: it asks the workers for drafts, and passes on those that should save time.

Acceptance rates and costs are learned from the steps that run. The choice is made here because it rests on
timings, and every rank must get the same answer.
"""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from jumar.config.speculation import SpeculativeConfig
from jumar.engine.messages import DraftStats, SequenceUpdate
from jumar.engine.scheduler import Scheduler
from jumar.steps import StepPlan, StepResult

_RATE_MEMORY = 200  # draft tokens at one level of streak
_STREAK_LEVELS = 7
_FRESH_STEPS = 32
_TIMINGS_KEPT = 5


class AcceptanceRates:
    """The chance that a draft token is accepted, by its streak: how many in a row were accepted before it.

    A streak tells copying from a chance match, and an easy passage from a hard one, whatever the proposer.
    """

    def __init__(self) -> None:
        self._rates = [1 - 1 / (2 + 2**level // 2) for level in range(_STREAK_LEVELS)]
        self._weights = [2] * _STREAK_LEVELS

    def chance(self, streak: int) -> float:
        return self._rates[_level(streak)]

    def record(self, streak: int, accepted: bool) -> None:
        level = _level(streak)
        self._weights[level] = weight = min(self._weights[level] + 1, _RATE_MEMORY)
        self._rates[level] += (accepted - self._rates[level]) / weight


def _level(streak: int) -> int:
    return min(streak.bit_length(), _STREAK_LEVELS - 1)


class _Cost:
    """An estimate of a cost, as a share of a plain step's time.

    While no drafts run, the estimate decays, so that drafting is retried and no bad measurement lasts.
    """

    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=_TIMINGS_KEPT)
        self._when = 0

    def record(self, share: float, now: int) -> None:
        self._samples.append(max(share, 0))
        self._when = now

    def expect(self, untried: float, now: int) -> float:
        estimate = median(self._samples) if self._samples else untried
        return estimate * 0.5 ** ((now - self._when) // _FRESH_STEPS)


class _Timings:
    """What decode steps have cost at about one batch size."""

    def __init__(self) -> None:
        self.steps = 0
        self.plain: deque[tuple[int, float]] = deque(maxlen=_TIMINGS_KEPT)
        self.row = _Cost()  # of verifying one draft token
        self.depth = _Cost()  # of making every draft one token longer

    def plain_seconds(self) -> float | None:
        """The time of a step without drafts, or None if it is due to be measured again.

        Measurements expire because contexts grow, and a machine's speed drifts.
        """
        fresh = [seconds for when, seconds in self.plain if self.steps - when < _FRESH_STEPS]
        return median(fresh) if fresh else None


class DraftLengthPolicy:
    """Chooses how long drafts should be."""

    def __init__(self) -> None:
        self.acceptance = AcceptanceRates()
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

        With `unmade`, the drafts do not exist yet, so the cost of making them counts.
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
                chance *= self.acceptance.chance(streak + length - 1)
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


@dataclass(slots=True)
class _DraftHistory:
    """How a sequence's drafts have fared. One that is not verified still shows whether it was right."""

    streak: int = 0
    draft: list[int] = field(default_factory=list)


class Speculation:
    """Asks for drafts and schedules them. Call `prepare` before submitting a plan, `update` after the scheduler's."""

    def __init__(self, config: SpeculativeConfig, scheduler: Scheduler) -> None:
        self._config = config
        self._scheduler = scheduler
        self._policy = DraftLengthPolicy()
        self._histories: dict[int, _DraftHistory] = {}
        self._offered = False  # drafts came with the last result
        self._asked = False  # the last plan has a model make some
        self._drafts = self._draft_tokens = 0
        self._accepted = [0] * config.num_speculative_tokens

    def prepare(self, plan: StepPlan) -> None:
        for seq_id in plan.released:
            self._histories.pop(seq_id, None)
        config, sampling = self._config, [chunk for chunk in plan.chunks if chunk.samples]
        if 0 < len(sampling) <= (config.disable_by_batch_size or len(sampling)):
            if config.runs_a_model:
                streaks = (self._histories.get(chunk.seq_id, _DraftHistory()).streak for chunk in sampling)
                offers = [(streak, config.num_speculative_tokens) for streak in streaks]
                lengths = self._policy.choose(len(sampling), offers, unmade=True)
                for chunk, length in zip(sampling, lengths, strict=True):
                    chunk.num_draft_tokens = length and self._scheduler.look_ahead(chunk, length)
            else:
                for chunk in sampling:
                    chunk.num_draft_tokens = config.num_speculative_tokens
        self._asked = config.runs_a_model and any(chunk.num_draft_tokens for chunk in sampling)

    def update(
        self, plan: StepPlan, result: StepResult, updates: list[SequenceUpdate], seconds: float
    ) -> None:
        self._time(plan, result, seconds - result.drafting_seconds)
        self._count(plan, result)
        offered: list[tuple[int, _DraftHistory]] = []
        running = [update for update in updates if update.finish_reason is None]
        for update in running:
            history = self._histories.setdefault(update.seq_id, _DraftHistory())
            self._score_draft(history, update.tokens)
            history.draft = result.drafts.get(update.seq_id, [])
            if history.draft:
                offered.append((update.seq_id, history))
        lengths = [len(history.draft) for _, history in offered]
        if offered and not self._config.runs_a_model:
            offers = [(history.streak, len(history.draft)) for _, history in offered]
            lengths = self._policy.choose(len(running), offers, unmade=False)
        for (seq_id, history), length in zip(offered, lengths, strict=True):
            self._scheduler.propose(seq_id, history.draft[:length])
        self._offered = any(lengths)

    @property
    def drafting(self) -> bool:
        """Whether drafts are in use. Each builds on the latest result, so the next plan should wait for that."""
        return self._offered or self._asked

    def stats(self) -> DraftStats:
        return DraftStats(self._drafts, self._draft_tokens, tuple(self._accepted))

    def _score_draft(self, history: _DraftHistory, tokens: list[int]) -> None:
        if not history.draft:
            history.streak = 0
        for proposed, token in zip(history.draft, tokens, strict=False):
            self._policy.acceptance.record(history.streak, proposed == token)
            history.streak = history.streak + 1 if proposed == token else 0
            if not history.streak:
                break

    def _time(self, plan: StepPlan, result: StepResult, seconds: float) -> None:
        chunks = plan.chunks
        if chunks and not plan.admitted and all(chunk.count == chunk.samples for chunk in chunks):
            rows = sum(len(chunk.draft) for chunk in chunks)
            depth = max(chunk.num_draft_tokens for chunk in chunks)
            self._policy.record_step(len(chunks), rows, seconds, depth, result.drafting_seconds)

    def _count(self, plan: StepPlan, result: StepResult) -> None:
        for chunk, sampled in zip(plan.chunks, result.tokens, strict=True):
            if chunk.draft:
                self._drafts += 1
                self._draft_tokens += len(chunk.draft)
                for position in range(len(sampled) - 1):
                    self._accepted[position] += 1

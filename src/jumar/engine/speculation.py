"""The engine's side of speculation: it asks the workers for drafts, and passes on those that should pay.

The choice is made here because it rests on timings, and every rank must get the same answer.
"""

from collections import deque
from dataclasses import dataclass, field
from time import perf_counter

from jumar.config.speculation import SpeculativeConfig
from jumar.engine.draft_policy import DraftLengthPolicy
from jumar.engine.messages import DraftStats, SequenceUpdate
from jumar.engine.scheduler import Scheduler
from jumar.steps import StepPlan, StepResult


@dataclass(slots=True)
class _Record:
    """How a sequence's drafts have fared. One that is not verified still shows whether it was right."""

    streak: int = 0
    draft: list[int] = field(default_factory=list)


class Speculation:
    """Call `prepare` with each plan before it is submitted, and `update` after the scheduler's."""

    def __init__(self, config: SpeculativeConfig, scheduler: Scheduler) -> None:
        self._config = config
        self._scheduler = scheduler
        self._economy = DraftLengthPolicy()
        self._records: dict[int, _Record] = {}
        self._submitted: deque[tuple[StepPlan, float]] = deque()
        self._last_result = 0.0
        self._offered = self._asked = (
            False  # drafts came with the last result; the last plan has a model make some
        )
        self._drafts = self._draft_tokens = 0
        self._accepted = [0] * config.num_speculative_tokens

    def prepare(self, plan: StepPlan) -> None:
        for seq_id in plan.released:
            self._records.pop(seq_id, None)
        config, drawing = self._config, [chunk for chunk in plan.chunks if chunk.samples]
        if 0 < len(drawing) <= (config.disable_by_batch_size or len(drawing)):
            if config.runs_a_model:
                streaks = (self._records.get(chunk.seq_id, _Record()).streak for chunk in drawing)
                offers = [(streak, config.num_speculative_tokens) for streak in streaks]
                lengths = self._economy.choose(len(drawing), offers, unmade=True)
                for chunk, length in zip(drawing, lengths, strict=True):
                    chunk.num_draft_tokens = length and self._scheduler.look_ahead(chunk, length)
            else:
                for chunk in drawing:
                    chunk.num_draft_tokens = config.num_speculative_tokens
        self._asked = config.runs_a_model and any(chunk.num_draft_tokens for chunk in drawing)
        self._submitted.append((plan, perf_counter()))

    def update(self, plan: StepPlan, result: StepResult, updates: list[SequenceUpdate]) -> None:
        self._time(plan, result)
        self._count(plan, result)
        offered: list[tuple[int, _Record]] = []
        running = [update for update in updates if update.finish_reason is None]
        for update in running:
            record = self._records.setdefault(update.seq_id, _Record())
            self._judge(record, update.tokens)
            record.draft = result.drafts.get(update.seq_id, [])
            if record.draft:
                offered.append((update.seq_id, record))
        lengths = [len(record.draft) for _, record in offered]
        if offered and not self._config.runs_a_model:
            offers = [(record.streak, len(record.draft)) for _, record in offered]
            lengths = self._economy.choose(len(running), offers, unmade=False)
        for (seq_id, record), length in zip(offered, lengths, strict=True):
            self._scheduler.propose(seq_id, record.draft[:length])
        self._offered = any(lengths)

    @property
    def drafting(self) -> bool:
        """If so, the next plan should wait for the latest result, as each draft builds on it."""
        return self._offered or self._asked

    def stats(self) -> DraftStats:
        return DraftStats(self._drafts, self._draft_tokens, tuple(self._accepted))

    def _judge(self, record: _Record, tokens: list[int]) -> None:
        if not record.draft:
            record.streak = 0
        for guess, token in zip(record.draft, tokens, strict=False):
            self._economy.odds.record(record.streak, guess == token)
            record.streak = record.streak + 1 if guess == token else 0
            if not record.streak:
                break

    def _time(self, plan: StepPlan, result: StepResult) -> None:
        submitted, when = self._submitted.popleft()
        while submitted is not plan:  # those before it were lost to an error
            submitted, when = self._submitted.popleft()
        now = perf_counter()
        # A step that was launched behind another has had the device only since that one's result.
        seconds, self._last_result = now - max(when, self._last_result) - result.drafting_seconds, now
        chunks = plan.chunks
        if chunks and not plan.admitted and all(chunk.count == chunk.samples for chunk in chunks):
            rows, depth = (
                sum(len(chunk.draft) for chunk in chunks),
                max(chunk.num_draft_tokens for chunk in chunks),
            )
            self._economy.record_step(len(chunks), rows, seconds, depth, result.drafting_seconds)

    def _count(self, plan: StepPlan, result: StepResult) -> None:
        for chunk, drawn in zip(plan.chunks, result.tokens, strict=True):
            if chunk.draft:
                self._drafts += 1
                self._draft_tokens += len(chunk.draft)
                for position in range(len(drawn) - 1):
                    self._accepted[position] += 1

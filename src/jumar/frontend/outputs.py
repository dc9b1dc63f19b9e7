"""The output processor of `LLM` and the server: from the core's updates to deltas and final outputs.

Tokens are taken one by one, so the result does not depend on how updates are cut. Only this side sees stop
strings: the core may have run on past one, and whatever it delivers late is dropped.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from jumar.engine.messages import SequenceUpdate
from jumar.errors import EngineError, JumarError
from jumar.frontend.detokenizer import Detokenizer, StopFilter
from jumar.frontend.inputs import Request
from jumar.outputs import CompletionOutput, Logprob, RequestOutput
from jumar.replicas.channel import Admitted, Dropped, Moved, PoolEvent, StepReport
from jumar.replicas.quarantine import FatalRequestError
from jumar.steps import Pooled, ScoreArray, StepPlan, TokenScores
from jumar.tokenizer import Tokenizer


@dataclass
class ChoiceDelta(CompletionOutput):
    """Part or all of a choice. It has `scores` in place of `logprobs`, whose dicts take 25 times the memory."""

    scores: ScoreArray | None = None


class OutputProcessor:
    """Follows every unfinished choice of an engine, and hands what it gains to its `Generation`."""

    def __init__(self, abort: Callable[[list[int]], None], observer: "Observer | None" = None) -> None:
        """`abort` ends sequences in the engine."""
        self.observer = observer
        self.unfinished: dict[int, tuple[Generation, Progress]] = {}  # by seq_id
        self._abort = abort

    def add(self, generation: "Generation") -> None:
        self.unfinished.update((choice.seq_id, (generation, choice)) for choice in generation.choices)

    def process(self, updates: Iterable[SequenceUpdate]) -> None:
        now = time.monotonic()
        for update in updates:
            if update.seq_id not in self.unfinished:
                continue
            generation, choice = self.unfinished[update.seq_id]
            delta = choice.answers.absorb(update)
            if self.observer:
                self.observer.advanced(choice, len(delta.token_ids), now)
            choice.advance(len(delta.token_ids), now)
            if delta.finish_reason:
                if update.finish_reason is None:  # a stop string, which the core does not see
                    self._abort([update.seq_id])
                self._end(update.seq_id, delta.finish_reason)
            generation.advanced(choice.prompt_index, delta, update.error)

    def handle(self, event: StepPlan | PoolEvent) -> None:
        """Take in an event of the replicas, or the plan of a core in this process."""
        match event:
            case StepPlan(admitted=admitted) if admitted:
                self.handle(Admitted([admission.seq_id for admission in admitted], time.monotonic()))
            case Admitted(seq_ids, when):
                for choice in self._choices(seq_ids):
                    choice.scheduled = choice.scheduled or when
            case Moved(seq_ids, when):
                for choice in self._choices(seq_ids):
                    choice.moves.append(when)
            case StepReport(updates=updates):
                self.process(updates)
                if self.observer:
                    self.observer.stepped(event)
            case Dropped(seq_id, error) if seq_id in self.unfinished:
                generation, _ = self.unfinished[seq_id]
                generation.fail(str(error), type(error))
                self._end(seq_id, "error")
                if isinstance(error, FatalRequestError):  # before its other choices reach the next replica
                    self.abort(generation)

    def abort(self, generation: "Generation", reason: str = "abort") -> None:
        """End its unfinished choices, if it has any."""
        if seq_ids := [choice.seq_id for choice in generation.choices if choice.seq_id in self.unfinished]:
            self._abort(seq_ids)
            for seq_id in seq_ids:
                self._end(seq_id, reason)

    def _choices(self, seq_ids: Iterable[int]) -> list["Progress"]:
        return [self.unfinished[seq_id][1] for seq_id in seq_ids if seq_id in self.unfinished]

    def _end(self, seq_id: int, reason: str) -> None:
        _, choice = self.unfinished.pop(seq_id)
        if self.observer:
            self.observer.ended(choice, reason)


class Generation(ABC):
    """The answers to one caller's prompts, as they grow. A subclass delivers them to that caller."""

    def __init__(self, requests: Sequence[Request], tokenizer: Tokenizer | None, arrived: float) -> None:
        self.assemblers = [OutputAssembler(request, tokenizer) for request in requests]
        self.sequences = [sequence for request in requests for sequence in request.sequences]
        queued = time.monotonic()
        self.choices = [
            Progress(sequence.seq_id, index, assembler, arrived, queued)
            for index, assembler in enumerate(self.assemblers)
            for sequence in assembler.request.sequences
        ]

    @abstractmethod
    def advanced(self, prompt_index: int, delta: CompletionOutput, error: str | None) -> None:
        """A choice has gained `delta`. `error` is why it ended early, if it did."""

    @abstractmethod
    def fail(self, reason: str, kind: type[JumarError] = EngineError) -> None:
        """The answers will not be completed."""


@dataclass(slots=True)
class Progress:
    """One choice's way through the engine, for metrics and spans. Times are by `time.monotonic`."""

    seq_id: int
    prompt_index: int
    answers: "OutputAssembler"
    """Holds all the choices of its prompt."""
    arrived: float
    queued: float
    scheduled: float | None = None
    first_output: float | None = None
    last_output: float | None = None
    tokens: int = 0
    moves: list[float] = field(default_factory=list)
    """When it lost a replica, and went on elsewhere or after the restart."""

    def advance(self, tokens: int, now: float) -> None:
        self.first_output = self.first_output or now
        self.last_output = now
        self.tokens += tokens


def phase_seconds(choices: Sequence[Progress]) -> dict[str, float]:
    """The duration of each phase that was reached. It begins with the first choice and ends with the last."""
    arrived, queued = choices[0].arrived, choices[0].queued
    scheduled = min(filter(None, (choice.scheduled for choice in choices)), default=None)
    first = min(filter(None, (choice.first_output for choice in choices)), default=None)
    last = max(filter(None, (choice.last_output for choice in choices)), default=None)
    phases = {
        "queue": (queued, scheduled),
        "prefill": (scheduled, first),
        "decode": (first, last),
        "inference": (scheduled, last),
        "first_token": (arrived, first),
        "e2e": (arrived, last),
    }
    return {name: end - start for name, (start, end) in phases.items() if start and end}


class Observer:
    """What metrics and tracing hear from the output processor. A subclass overrides what it needs."""

    def stepped(self, step: StepReport) -> None:
        """A replica has run a step."""

    def advanced(self, progress: Progress, tokens: int, now: float) -> None:
        """Called before `progress` takes in these tokens."""

    def ended(self, progress: Progress, reason: str) -> None:
        """`reason` is a finish reason, "abort" or "error"."""


class OutputAssembler:
    """Collects one request's choices."""

    def __init__(self, request: Request, tokenizer: Tokenizer | None) -> None:
        self.request = request
        self.prompt_scores = ScoreArray()
        self.num_cached_tokens: int | None = None
        """With `prompt_scores`, known from the first choice's first update on."""
        self.pooled: Pooled | None = None
        self._tokenizer = tokenizer if request.params.detokenize else None
        self._choices = {
            sequence.seq_id: _Choice(index, request, self._tokenizer)
            for index, sequence in enumerate(request.sequences)
        }
        self._unfinished = len(self._choices)
        self._unread: set[int] = set()
        self._has_streamed = False

    @property
    def finished(self) -> bool:
        return not self._unfinished

    def absorb(self, update: SequenceUpdate) -> ChoiceDelta:
        """What the update adds to its choice, which must be unfinished.

        Exactly one delta of each choice has a finish reason. If the update had none, a stop string ended the
        choice, and the caller must abort the sequence.
        """
        choice = self._choices[update.seq_id]
        if choice.index == 0 and self.num_cached_tokens is None:
            self.num_cached_tokens, self.pooled = update.cached_tokens, update.pooled
            if update.prompt_scores is not None:
                self.prompt_scores = update.prompt_scores
        delta = choice.absorb(update)
        self._unread.add(update.seq_id)
        self._unfinished -= delta.finished()
        return delta

    def unread(self) -> list[ChoiceDelta]:
        """For each choice that has grown since the last call, its deltas joined into one.

        Nothing comes out before the first choice has reported, as that brings the prompt's logprobs.
        """
        if self.num_cached_tokens is None:
            return []
        unread, self._unread = self._unread, set()
        return [self._choices[seq_id].unread() for seq_id in sorted(unread)]

    def token_counts(self) -> list[int]:
        return [choice.token_count for choice in self._choices.values()]

    def answers(self) -> list[ChoiceDelta]:
        """Everything so far: each choice is its deltas, joined."""
        return [choice.since(0, 0) for choice in self._choices.values()]

    def output(self, deltas: Sequence[ChoiceDelta] | None = None) -> RequestOutput:
        """The same in the form of the Python API; or only `deltas`, of which the first bring the prompt's logprobs."""
        prompt_logprobs = None
        if self.request.params.prompt_logprobs is not None and not (deltas and self._has_streamed):
            prompt_logprobs = [None, *(_logprobs(scores, self._tokenizer) for scores in self.prompt_scores)]
        self._has_streamed |= bool(deltas)
        return RequestOutput(
            request_id=self.request.request_id,
            prompt=self.request.prompt.text,
            prompt_token_ids=self.request.prompt.token_ids,
            prompt_logprobs=prompt_logprobs,
            outputs=[_completion(answer, self._tokenizer) for answer in deltas or self.answers()],
            finished=self.finished,
            num_cached_tokens=self.num_cached_tokens,
        )


class _Choice:
    """One choice's tokens, logprobs and text so far."""

    def __init__(self, index: int, request: Request, tokenizer: Tokenizer | None) -> None:
        self.index = index
        self._params = params = request.params
        self._eos_token_ids = request.eos_token_ids
        self._tokenizer = tokenizer
        prompt = request.prompt
        markers = prompt.plan.marker_ids.values() if prompt.plan else ()
        self._detokenizer = tokenizer and Detokenizer(
            tokenizer, prompt.token_ids, params.skip_special_tokens, kept=tuple(markers)
        )
        self._stops = StopFilter(params.stop or (), params.include_stop_str_in_output)
        self._pieces: list[str] = []
        self._token_ids: list[int] = []
        self._scores = ScoreArray()
        self._cumulative_logprob = 0.0
        self._finish_reason: str | None = None
        self._stop_reason: int | str | None = None
        self._read = (0, 0)
        """The pieces and tokens that `unread` has given out."""

    @property
    def token_count(self) -> int:
        return len(self._token_ids)

    def absorb(self, update: SequenceUpdate) -> ChoiceDelta:
        first_piece, first_token = len(self._pieces), len(self._token_ids)
        for position, token in enumerate(update.tokens):
            self._token_ids.append(token)
            is_stop_token = update.finish_reason == "stop" and position == len(update.tokens) - 1
            self._detokenize(token, shown=not is_stop_token or self._params.include_stop_str_in_output)
            if self._finish_reason:
                break
        if update.scores:
            taken = update.scores[: len(self._token_ids) - first_token]
            self._scores.extend(taken)
            for scores in taken:
                self._cumulative_logprob += scores.logprob
        if update.finish_reason and not self._finish_reason:
            self._finish(update)
        return self.since(first_piece, first_token)

    def unread(self) -> ChoiceDelta:
        read, self._read = self._read, (len(self._pieces), len(self._token_ids))
        return self.since(*read)

    def since(self, first_piece: int, first_token: int) -> ChoiceDelta:
        scored = self._params.logprobs is not None
        return ChoiceDelta(
            index=self.index,
            text="".join(self._pieces[first_piece:]),
            token_ids=self._token_ids[first_token:],
            cumulative_logprob=self._cumulative_logprob if scored else None,
            logprobs=None,
            scores=self._scores[first_token:] if scored else None,
            finish_reason=self._finish_reason,
            stop_reason=self._stop_reason,
        )

    def _detokenize(self, token: int, shown: bool) -> None:
        if not (self._tokenizer and self._detokenizer):
            return
        if shown and not self._detokenizer.skips(token):
            self._write(self._detokenizer.push(token))
        elif self._params.stop and token in self._tokenizer.special_ids:
            self._write(self._tokenizer.token_bytes(token).decode(errors="replace"), hidden=True)

    def _write(self, text: str, hidden: bool = False) -> None:
        may_stop = len(self._token_ids) > self._params.min_tokens
        self._pieces.append(self._stops.push(text, may_stop, hidden))
        if self._stops.matched is not None:
            self._finish_reason, self._stop_reason = "stop", self._stops.matched

    def _finish(self, update: SequenceUpdate) -> None:
        self._finish_reason = update.finish_reason
        if update.stop_token not in self._eos_token_ids:
            self._stop_reason = update.error or update.stop_token
        if self._detokenizer:
            self._write(self._detokenizer.flush())
            self._pieces.append(self._stops.flush())


def _completion(answer: ChoiceDelta, tokenizer: Tokenizer | None) -> CompletionOutput:
    fields = dict(vars(answer))
    if (array := fields.pop("scores")) is not None:
        fields["logprobs"] = [_logprobs(scores, tokenizer) for scores in array]
    return CompletionOutput(**fields)


def _logprobs(scores: TokenScores, tokenizer: Tokenizer | None) -> dict[int, Logprob]:
    def entry(token: int, logprob: float, rank: int) -> Logprob:
        text = tokenizer.token_bytes(token).decode(errors="replace") if tokenizer else None
        return Logprob(logprob, rank, text)

    table = {scores.token: entry(scores.token, scores.logprob, scores.rank)}
    for rank, (token, logprob) in enumerate(zip(scores.top_tokens, scores.top_logprobs, strict=True), 1):
        table[token] = entry(token, logprob, rank)
    return table

"""Turns the scheduler's plans into results, and keeps each sequence's tokens and blocks.

It works on host values and imports no torch: all device work is asked of a `StepRunner` and the other parts.

A step is launched, and its results are read later. In between, the next step may be launched too. Its input
tokens are then not on the host yet, so they are carried over from the earlier step's samples on the device.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from time import perf_counter
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from jumar.steps import HUGE, NOT_FINITE, Admission, Chunk, SamplingSpec, ScoreArray, StepPlan, StepResult
from jumar.worker.host_inputs import Carried, DeviceArray, Edits, Sample, Segment, SequenceState
from jumar.worker.masks import LATE, Grammars, Masker, StepMasks
from jumar.worker.sampler import SETTINGS, as_settings
from jumar.worker.speculation.proposer import Advance, Proposer

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from jumar.ops.transfers import Download
    from jumar.worker.buffers import InputBuffers
    from jumar.worker.penalties import Penalties
    from jumar.worker.pipeline import StageLinks
    from jumar.worker.pooler import PendingPools, Pooler
    from jumar.worker.sampler import PendingScores, Sampler
    from jumar.worker.shard import StepOutputs

_UINT64 = 2**64 - 1


class StepRunner(Protocol):
    """The device's side of a step. It takes and gives host values, apart from the outputs that it is handed back,
    and leaves waiting to the downloads."""

    is_last_stage: bool
    sampler: Sampler

    def run(
        self,
        segments: Sequence[Segment],
        samples: Sequence[Sample],
        carried: Carried | None,
        admits: bool,
        amend: Callable[[InputBuffers], None] | None,
        /,
        *,
        reads_all: bool = ...,
    ) -> StepOutputs: ...

    @property
    def download(self) -> Callable[[DeviceArray], Download]: ...

    def probe_rows(self, outputs: StepOutputs, rows: int) -> Download: ...

    def copy_hidden(self, outputs: StepOutputs, rows: int) -> DeviceArray: ...

    def new_penalties(self, outputs: StepOutputs) -> Penalties: ...


class InputFeed(Protocol):
    """Puts into a step's inputs what token ids do not say: images, or token types."""

    def follow(self, plan: StepPlan) -> None: ...

    def amend(self, chunks: Sequence[Chunk], buffers: InputBuffers) -> None: ...


class PlanRunner:
    """Runs plans: one at a time with `execute`, or overlapped with `launch` and then `finish`, in the same order."""

    def __init__(
        self,
        model: StepRunner,
        proposer: Proposer | None = None,
        grammars: Grammars | None = None,
        pooler: Pooler | None = None,
        feed: InputFeed | None = None,
        links: StageLinks | None = None,
    ) -> None:
        self._model = model
        self._proposer = proposer
        self._drafts_from_hidden = bool(proposer and proposer.takes_hidden_states)
        self._grammars = grammars
        self._pooler = pooler
        self._feed = feed
        self._links = links
        self._penalties: Penalties | None = None
        self._sequences: dict[int, SequenceState] = {}
        self._awaited: Sequence[str] = ()  # the latest plan's grammars
        self._unfinished: deque[InFlightStep | Exception | None] = deque()  # None: a plan with no result

    def execute(self, plan: StepPlan) -> StepResult:
        return self._conclude(self._start(plan))

    def launch(self, plan: StepPlan) -> None:
        """Start a plan. `finish` raises any error, for later plans too, as they may build on this one."""
        if self._unfinished and isinstance(self._unfinished[-1], Exception):
            self._unfinished.append(self._unfinished[-1])
            return
        try:
            self._unfinished.append(self._start(plan))
        except Exception as error:
            self._unfinished.append(error)

    def finish(self) -> StepResult:
        step = self._unfinished.popleft()
        if isinstance(step, Exception):
            raise step
        return self._conclude(step)

    def abandon(self) -> None:
        """Forget the unfinished steps. Their sequences must be released before they run again."""
        self._unfinished.clear()

    def _start(self, plan: StepPlan) -> InFlightStep | None:
        model, chunks = self._model, plan.chunks
        rows = sum([chunk.count for chunk in chunks])
        if self._links:
            self._links.receive(rows)
        self._awaited = plan.grammars
        if plan.released or plan.admitted or plan.grammars:
            self._follow(plan)
        if not chunks:
            return None

        sequences = [self._sequences[chunk.seq_id] for chunk in chunks]
        amend = partial(self._feed.amend, chunks) if self._feed else None
        if not model.is_last_stage:
            for chunk, sequence in zip(chunks, sequences, strict=True):
                sequence.tokens += chunk.new_tokens  # sampled by the last stage
            outputs = model.run(_lay_out(chunks, sequences)[0], (), None, bool(plan.admitted), amend)
            if self._links:
                self._links.send(outputs, rows)
            return None

        carried = self._carry(chunks, sequences) if self._unfinished else None
        segments, samples, edits, scoring = _lay_out(chunks, sequences)
        reads_all = self._drafts_from_hidden or (scoring and any(chunk.score_prompt for chunk in chunks))
        outputs = model.run(segments, samples, carried, bool(plan.admitted), amend, reads_all=reads_all)
        masks = self._resample(chunks, sequences, outputs, edits, scoring) if edits.samples else None
        step = InFlightStep(chunks, sequences, outputs.tokens, model.download(outputs.tokens), masks)
        if rows > len(samples):
            step.row_probes = model.probe_rows(outputs, rows)
        if scoring:
            self._score(step, outputs)
        if self._drafts_from_hidden:
            step.hidden = model.copy_hidden(outputs, rows)
        if self._pooler:
            step.pooled = self._pooler.pool(chunks, outputs.hidden)
        return step

    def _follow(self, plan: StepPlan) -> None:
        """Take in all of a plan but its chunks. Most steps skip this, as every call costs them a cache miss."""
        for seq_id in plan.released:
            self._sequences.pop(seq_id, None)
            if self._proposer:
                self._proposer.forget(seq_id)
        for new in plan.admitted:
            spec = new.sampling
            sequence = _new_state(new)
            if spec.constraint and self._grammars:
                sequence.masker = Masker(self._grammars, spec, new.prompt_len)
            if sequence.penalized_until or sequence.masker:
                unplaced = make_sample(0, spec, 0)._replace(key=_choice_key(spec.seed, spec.choice))
                sequence.settings = as_settings([unplaced]).tobytes()
            self._sequences[new.seq_id] = sequence
        if plan.grammars and self._grammars:
            self._grammars.prepare(plan.grammars, idle=not plan.chunks)
        if self._penalties:
            self._penalties.follow(plan)
        if self._pooler:
            self._pooler.follow(plan)
        if self._feed:
            self._feed.follow(plan)

    def _conclude(self, step: InFlightStep | None) -> StepResult:
        result = step.read() if step else StepResult([])
        if self._awaited and self._grammars:
            result.grammars = list(filter(self._grammars.is_ready, self._awaited))
        if step and self._proposer:
            started = perf_counter()
            result.drafts = self._proposer.propose(self._advances(step, result), step.hidden)
            result.drafting_seconds = perf_counter() - started
        return result

    def _advances(self, step: InFlightStep, result: StepResult) -> list[Advance]:
        advances, row = [], 0
        for chunk, own, accepted in zip(step.chunks, step.sequences, result.tokens, strict=True):
            # If a later plan has released the sequence, its blocks may be another's by now.
            if self._sequences.get(chunk.seq_id) is own and (accepted or chunk.count > chunk.samples):
                span = chunk.start, chunk.start + chunk.count - chunk.samples + len(accepted)
                wanted = chunk.num_draft_tokens if accepted else 0
                advances.append(
                    Advance(chunk.seq_id, own.tokens, *span, row, own.blocks, own.sampling, wanted)
                )
            row += chunk.count
        return advances

    def _in_flight(self) -> list[InFlightStep]:
        return [step for step in self._unfinished if isinstance(step, InFlightStep)]

    def _read_unfinished(self) -> None:
        for step in self._in_flight():
            step.read()

    def _carry(self, chunks: list[Chunk], sequences: list[SequenceState]) -> Carried | None:
        """Find the input tokens that are still on the device, or wait for them if they cannot be carried."""
        if not (in_flight := self._in_flight()):
            return None
        latest = in_flight[-1].next_token_samples()
        carried, row = Carried(in_flight[-1].sampled, [], []), 0
        for chunk, sequence in zip(chunks, sequences, strict=True):
            if chunk.start + chunk.count - len(chunk.draft) > len(sequence.tokens):
                if chunk.count > 1 or chunk.start > len(sequence.tokens) or chunk.seq_id not in latest:
                    self._read_unfinished()
                    return None
                carried.rows.append(row)
                carried.samples.append(latest[chunk.seq_id])
            row += chunk.count
        return carried if carried.rows else None

    def _resample(
        self,
        chunks: list[Chunk],
        sequences: list[SequenceState],
        outputs: StepOutputs,
        edits: Edits,
        scoring: bool,
    ) -> StepMasks | None:
        """Sample again where biases, penalties or masks apply. Only some masks need the latest token on the host."""
        masks = penalties = None
        if self._grammars and (maskers := [own.masker for own in edits.sequences if own.masker]):
            if any(masker.reads_answer for masker in maskers):
                self._read_unfinished()  # only now, so that the device has this step to go on with
            masks = StepMasks(self._grammars, chunks, [(own.masker, own.tokens) for own in sequences])
        if any(own.penalized_until for own in edits.sequences):
            penalties = self._penalties = self._penalties or self._model.new_penalties(outputs)
        settings, by_sample = _edit_settings(edits), masks.by_sample if masks else {}
        self._model.sampler.resample(outputs, edits, settings, penalties, by_sample, scoring)
        if masks and masks.has_grammar:
            self._model.sampler.settle(outputs, masks.late)
        return masks

    def _score(self, step: InFlightStep, outputs: StepOutputs) -> None:
        """Launch the work for the logprobs that are asked for."""
        sampler = self._model.sampler
        samples: list[int] = []
        counts: list[int] = []
        prompt_scores = []
        row = sample = 0
        for chunk, own in zip(step.chunks, step.sequences, strict=True):
            if (best := own.sampling.logprobs) is not None:
                samples += range(sample, sample + chunk.samples)
                counts += [best] * chunk.samples
            if chunk.score_prompt:
                following = own.tokens[chunk.start + 1 : min(chunk.start + chunk.count + 1, own.prompt_len)]
                parts = sampler.score_prompt(outputs, row, following, own.sampling.prompt_logprobs or 0)
                prompt_scores.append((chunk.seq_id, parts))
            row += chunk.count
            sample += chunk.samples
        step.prompt_scores = prompt_scores
        if samples:
            step.scores = sampler.score_samples(outputs, samples, counts)


@dataclass(slots=True)
class InFlightStep:
    """A step that the device has been given, and the downloads that its result is read from."""

    chunks: list[Chunk]
    sequences: list[SequenceState]
    sampled: DeviceArray
    """Valid until the next step runs."""
    download: Download
    masks: StepMasks | None
    scores: PendingScores | None = None
    """For every sample of the sequences that asked."""
    prompt_scores: Sequence[tuple[int, list[PendingScores]]] = ()
    pooled: PendingPools | None = None
    row_probes: Download | None = None
    """Only if some rows sample nothing."""
    hidden: DeviceArray | None = None
    """A copy, for a proposer that takes them."""
    result: StepResult | None = None

    def next_token_samples(self) -> dict[int, int]:
        """Map each seq_id to the sample that is its next token, unless that depends on verifying a draft."""
        samples, sample = {}, 0
        for chunk in self.chunks:
            if chunk.samples == 1:
                samples[chunk.seq_id] = sample
            sample += chunk.samples
        return samples

    def read(self) -> StepResult:
        """Wait for the device, and give each sequence its new tokens."""
        if self.result is not None:
            return self.result
        (sampled,) = self.download()
        scores = self.scores() if self.scores else []
        result = StepResult([])
        sample = scored = 0
        for chunk, sequence in zip(self.chunks, self.sequences, strict=True):
            accepted = sampled[sample : sample + chunk.samples]
            sample += chunk.samples
            if chunk.draft:
                accepted = _accept(accepted, chunk.draft)
            result.tokens.append(accepted)
            if accepted:
                if sequence.sampling.logprobs is not None:
                    result.scores[chunk.seq_id] = ScoreArray.of(scores[scored : scored + len(accepted)])
                    scored += chunk.samples
                if accepted[-1] < 0:  # LATE, or NO_TOKEN: the logits were not finite
                    late = accepted[-1] == LATE
                    accepted.clear()
                    if late or chunk.draft:
                        continue  # a wrong draft token may cause NaN, as attention weighs its own by 0
                    result.failures[chunk.seq_id] = NOT_FINITE
                    accepted = [0]  # for a step that is planned before the engine knows
                sequence.tokens[chunk.start + chunk.count - len(chunk.draft) :] = accepted
        for seq_id, parts in self.prompt_scores:
            result.prompt_scores[seq_id] = ScoreArray.of(entry for part in parts for entry in part())
        if self.pooled:
            result.pooled = self.pooled()
        if self.masks:
            result.failures |= self.masks.failures(self.chunks, result.tokens)
        if self.row_probes:
            result.failures |= dict.fromkeys(self._not_finite(self.row_probes()[0], result), NOT_FINITE)
        self.result = result
        return result

    def _not_finite(self, probes: list[float], result: StepResult) -> Iterator[int]:
        """The sequences whose prompts gave NaN or infinity, where no sample would show it."""
        row = 0
        for chunk in self.chunks:
            values = probes[row : row + chunk.count - chunk.samples]
            row += chunk.count
            scores, pooled = result.prompt_scores.get(chunk.seq_id, ()), result.pooled.get(chunk.seq_id)
            if (
                not math.isfinite(sum(values))
                or any(math.isnan(entry.logprob) for entry in scores)
                or (pooled is not None and not np.isfinite(pooled).all())
            ):
                yield chunk.seq_id


def _accept(sampled: list[int], draft: Sequence[int]) -> list[int]:
    """The samples up to and including the first that departs from the draft."""
    for index, draft_token in enumerate(draft):
        if sampled[index] != draft_token:
            return sampled[: index + 1]
    return sampled


def _lay_out(
    chunks: list[Chunk], sequences: list[SequenceState]
) -> tuple[list[Segment], list[Sample], Edits, bool]:
    """A step's rows, its samples, those that need edits, and whether any logprobs are asked for."""
    segments, edits = [], Edits([], [], [], [])
    edited, edited_samples, edited_rows, positions = edits
    samples: list[Sample] = []
    rows, scoring = 0, False
    for chunk, sequence in zip(chunks, sequences, strict=True):
        spec, draft = sequence.sampling, chunk.draft
        if chunk.new_blocks:
            sequence.blocks.extend(chunk.new_blocks)
        known = chunk.start + chunk.count - len(draft)
        tokens = sequence.tokens[chunk.start : known] or [0]  # holds the place of a carried token
        tokens += draft
        segments.append(Segment(tokens, chunk.start, sequence.blocks, chunk.hybrid, chunk.adapter_slot))
        rows += chunk.count
        scoring = scoring or spec.logprobs is not None or chunk.score_prompt
        for i in range(chunk.samples):
            row = rows - chunk.samples + i
            if known + i < sequence.penalized_until or sequence.masker:
                edited.append(sequence)
                edited_samples.append(len(samples))
                edited_rows.append(row)
                positions.append(known + i)
                # Its token is replaced. A mask may hide a broken row, so there a greedy sample looks first.
                samples.append(Sample(row, 0.0 if sequence.masker else -1.0))
            else:
                samples.append(make_sample(row, spec, known + i))
    return segments, samples, edits, scoring


def make_sample(row: int, spec: SamplingSpec, position: int) -> Sample:
    """How to sample the token at `position`. For batch invariance, the key hashes only (seed, choice, position)."""
    if spec.temperature == 0:
        return Sample(row)
    key = _mix(_choice_key(spec.seed, spec.choice), position)
    return Sample(row, min(spec.temperature, HUGE), spec.top_k, spec.top_p, spec.min_p, key)


@lru_cache(maxsize=4096)
def _choice_key(seed: int, choice: int) -> int:
    return _mix(_mix(0, seed), choice)


def _mix(key: Any, value: Any) -> Any:
    """SplitMix64, with its state advanced by `value`. Both are ints, or arrays of uint64."""
    key = key + (value + 1) * 0x9E3779B97F4A7C15 & _UINT64
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 & _UINT64
    key = (key ^ key >> 27) * 0x94D049BB133111EB & _UINT64
    return key ^ key >> 31


def _edit_settings(edits: Edits) -> NDArray[Any]:
    """The `SETTINGS` of what `make_sample` would give, without a call for each row."""
    settings = np.frombuffer(bytearray().join([own.settings for own in edits.sequences]), SETTINGS)
    settings["key"] = _mix(settings["key"], np.array(edits.positions, np.uint64))
    return settings


def _new_state(new: Admission) -> SequenceState:
    spec = new.sampling
    counts_tokens = bool(spec.repetition_penalty != 1 or spec.presence_penalty or spec.frequency_penalty)
    bans_stops = bool(spec.min_tokens and spec.stop_token_ids) and spec.constraint is None
    until = new.prompt_len + spec.min_tokens if bans_stops else 0
    penalized_until = math.inf if counts_tokens or spec.logit_bias else until
    return SequenceState(
        new.seq_id, new.tokens, new.prompt_len, spec, penalized_until, counts_tokens, bans_stops
    )

"""Runs the scheduler's plans: keeps each sequence's tokens and blocks, and turns logits into results.

A step is launched, and its results are read later. In between, the next step may be launched too. Its input
tokens are then not on the host yet, so they are carried over from the earlier step's draws on the device.
"""

from collections import deque
from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np
from torch import Tensor

from jumar.ops.transfers import Transfers
from jumar.steps import Chunk, StepPlan, StepResult
from jumar.worker.buffers import Carried, Draw, Segment
from jumar.worker.dispatcher import Dispatcher
from jumar.worker.images import ImageFeed
from jumar.worker.launched import InFlightStep, SequenceState
from jumar.worker.masks.batch import Masks, StepMasks
from jumar.worker.pooler import Pooler
from jumar.worker.sampler import EditedDraw, PendingScores, Sampler, edits_logits, make_draw
from jumar.worker.speculation.proposer import Advance, Proposer
from jumar.worker.step import StepOutputs

_PROMPT_ROWS_AT_ONCE = 64  # their logits take 37 MiB at a vocabulary of 152,000


class _Edit(NamedTuple):
    """A draw that depends on its sequence's history."""

    sample: int
    sequence: SequenceState
    known: int
    draft: Sequence[int]


class Runner:
    """Call `execute` for each plan; or `launch` for each, and later `finish` for each, in the same order."""

    def __init__(
        self, dispatcher: Dispatcher, transfers: Transfers, proposer: Proposer | None = None
    ) -> None:
        self._dispatcher = dispatcher
        self._proposer = proposer
        self._model = dispatcher.step.model
        self._transfers = transfers
        self.pooler: Pooler | None = None
        self.masks: Masks | None = None
        self.images: ImageFeed | None = None
        self._sampler = Sampler(dispatcher.step.ops, transfers)
        self._sequences: dict[int, SequenceState] = {}
        self._awaited: Sequence[str] = ()  # the latest plan's grammars
        self._unfinished: deque[InFlightStep | Exception | None] = deque()  # None for a plan without chunks

    def execute(self, plan: StepPlan) -> StepResult:
        return self._conclude(self._start(plan))

    def launch(self, plan: StepPlan) -> None:
        """An error waits for its turn in `finish`. Later plans may build on its step, so they fail with it."""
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
        self._awaited = plan.grammars
        if plan.released or plan.admitted or plan.grammars:
            self._follow(plan)
        if not (chunks := plan.chunks):
            return None

        sequences = [self._sequences[chunk.seq_id] for chunk in chunks]
        carried = self._carry(chunks, sequences) if self._unfinished else None
        segments, draws, edits, scoring = _lay_out(chunks, sequences)
        amend = partial(self.images.amend, chunks) if self.images else None
        outputs = self._dispatcher.run(segments, draws, carried, bool(plan.admitted), amend)
        masks = None
        if edits:
            self._read_unfinished()  # only now, so that the device has this step to go on with
            masks = (
                self.masks.for_step(chunks, [own.tokens for own in sequences]) if self.masks else StepMasks()
            )
            self._sampler.redraw(
                outputs.logits, outputs.tokens, list(map(_with_history, edits)), masks.by_sample
            )
        step = InFlightStep(chunks, sequences, outputs.tokens, self._transfers.download(outputs.tokens))
        step.masks = masks
        if (rows := sum([chunk.count for chunk in chunks])) > len(draws):
            step.row_probes = self._transfers.download(outputs.hidden[:rows, 0].float().contiguous())
        if scoring:
            self._score(step, outputs)
        if self._proposer and self._proposer.takes_hidden_states:
            step.hidden = outputs.hidden[:rows].clone()
        if self.pooler:
            step.pooled = self.pooler.pool(chunks, outputs.hidden)
        return step

    def _follow(self, plan: StepPlan) -> None:
        """Take in all of a plan but its chunks. Most steps skip this, as every call costs them a cache miss."""
        for seq_id in plan.released:
            self._sequences.pop(seq_id, None)
            if self._proposer:
                self._proposer.forget(seq_id)
        for new in plan.admitted:
            may_edit = edits_logits(new.sampling, generated=0)
            self._sequences[new.seq_id] = SequenceState(new.tokens, new.prompt_len, new.sampling, may_edit)
        if self.pooler:
            self.pooler.follow(plan)
        if self.masks:
            self.masks.follow(plan)
        if self.images:
            self.images.follow(plan)

    def _conclude(self, step: InFlightStep | None) -> StepResult:
        result = step.read() if step else StepResult([])
        if self._awaited and self.masks:
            result.grammars = self.masks.compiled(self._awaited)
        if step and self._proposer:
            started = perf_counter()
            result.drafts = self._proposer.propose(self._advances(step, result), step.hidden)
            result.drafting_seconds = perf_counter() - started
        return result

    def _advances(self, step: InFlightStep, result: StepResult) -> list[Advance]:
        advances, row = [], 0
        for chunk, own, drawn in zip(step.chunks, step.sequences, result.tokens, strict=True):
            # If a later plan has released the sequence, its blocks may be another's by now.
            if self._sequences.get(chunk.seq_id) is own and (drawn or not chunk.samples):
                span = chunk.start, chunk.start + chunk.count - chunk.samples + len(drawn)
                advances.append(
                    Advance(
                        chunk.seq_id, own.tokens, *span, row, own.blocks, own.sampling, chunk.num_draft_tokens
                    )
                )
            row += chunk.count
        return advances

    def _in_flight(self) -> list[InFlightStep]:
        return [step for step in self._unfinished if isinstance(step, InFlightStep)]

    def _read_unfinished(self) -> None:
        for step in self._in_flight():
            step.read()

    def _carry(self, chunks: list[Chunk], sequences: list[SequenceState]) -> Carried | None:
        """Where the device has the tokens that the host lacks. If it lacks one too, the host waits for them."""
        if not (in_flight := self._in_flight()):
            return None
        latest = in_flight[-1].certain_draws()
        carried, row = Carried(in_flight[-1].drawn, [], []), 0
        for chunk, sequence in zip(chunks, sequences, strict=True):
            if chunk.start + chunk.count - len(chunk.draft) > len(sequence.tokens):
                if chunk.count > 1 or chunk.seq_id not in latest:
                    self._read_unfinished()
                    return None
                carried.rows.append(row)
                carried.samples.append(latest[chunk.seq_id])
            row += chunk.count
        return carried if carried.rows else None

    def _score(self, step: InFlightStep, outputs: StepOutputs) -> None:
        samples: list[int] = []
        counts: list[int] = []
        prompt_scores = []
        row = sample = 0
        for chunk, sequence in zip(step.chunks, step.sequences, strict=True):
            if (best := sequence.sampling.logprobs) is not None:
                samples += range(sample, sample + chunk.samples)
                counts += [best] * chunk.samples
            if chunk.score_prompt:
                hidden = outputs.hidden[row : row + chunk.count]
                prompt_scores.append((chunk.seq_id, self._score_prompt(sequence, chunk.start, hidden)))
            row += chunk.count
            sample += chunk.samples
        step.prompt_scores = prompt_scores
        if samples:
            step.scores = self._sampler.score_samples(outputs.logits, outputs.tokens, samples, counts)

    def _score_prompt(self, sequence: SequenceState, start: int, hidden: Tensor) -> list[PendingScores]:
        following = sequence.tokens[start + 1 : min(start + len(hidden) + 1, sequence.prompt_len)]
        parts = []
        for first in range(0, len(following), _PROMPT_ROWS_AT_ONCE):
            tokens = self._transfers.upload(
                np.array(following[first : first + _PROMPT_ROWS_AT_ONCE], np.int32)
            )
            logits = self._model.logits(hidden[first : first + len(tokens)])
            parts.append(
                self._sampler.score(logits, tokens, [sequence.sampling.prompt_logprobs or 0] * len(tokens))
            )
        return parts


def _lay_out(
    chunks: list[Chunk], sequences: list[SequenceState]
) -> tuple[list[Segment], list[Draw], list[_Edit], bool]:
    """The last value says whether any logprobs are asked for."""
    segments, edits = [], []
    draws: list[Draw] = []
    rows, scoring = 0, False
    for chunk, sequence in zip(chunks, sequences, strict=True):
        spec, draft = sequence.sampling, chunk.draft
        if chunk.new_blocks:
            sequence.blocks.extend(chunk.new_blocks)
        known = chunk.start + chunk.count - len(draft)
        tokens = sequence.tokens[chunk.start : known] or [0]  # holds the place of a carried token
        tokens += draft
        segments.append(Segment(tokens, chunk.start, sequence.blocks))
        rows += chunk.count
        scoring = scoring or spec.logprobs is not None or chunk.score_prompt
        for i in range(chunk.samples):
            row = rows - chunk.samples + i
            if sequence.may_edit and edits_logits(spec, known + i - sequence.prompt_len):
                edits.append(_Edit(len(draws), sequence, known, draft[:i]))
                draws.append(Draw(row))  # the cheapest draw, as its token is replaced
            else:
                draws.append(make_draw(row, spec, known + i))
    return segments, draws, edits, scoring


def _with_history(edit: _Edit) -> EditedDraw:
    sample, sequence, known, draft = edit
    history, spec = [*sequence.tokens[:known], *draft], sequence.sampling
    return EditedDraw(make_draw(sample, spec, len(history)), spec, history, sequence.prompt_len)

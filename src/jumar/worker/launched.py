"""A step that the device has been given, and how its result is read."""

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from jumar.ops.sampling import NO_TOKEN
from jumar.ops.transfers import Download
from jumar.steps import NOT_FINITE, Chunk, SamplingSpec, StepResult
from jumar.worker.masks.batch import StepMasks
from jumar.worker.pooler import PendingPools
from jumar.worker.sampler import PendingScores


@dataclass(slots=True)
class SequenceState:
    """A sequence, as a worker knows it."""

    tokens: list[int]
    """Those that have reached the host."""
    prompt_len: int
    sampling: SamplingSpec
    may_edit: bool
    """Whether any of its draws can need more than the graph does."""
    blocks: "array[int]" = field(default_factory=lambda: array("i"))


@dataclass(slots=True)
class InFlightStep:
    chunks: list[Chunk]
    sequences: list[SequenceState]
    drawn: Tensor
    """On the device, and valid until the next step runs."""
    download: Download
    scores: PendingScores | None = None
    """For every sample of the sequences that asked."""
    prompt_scores: Sequence[tuple[int, list[PendingScores]]] = ()
    pooled: PendingPools | None = None
    row_probes: Download | None = None
    """One value of each row's hidden state, if some rows draw nothing. The last norm spreads a NaN to all."""
    hidden: Tensor | None = None
    """A copy, for a proposer that takes them."""
    masks: StepMasks | None = None
    result: StepResult | None = None

    def certain_draws(self) -> dict[int, int]:
        """By seq_id, which sample is the sequence's next token. With a draft, only the host can tell."""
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
        (drawn,) = self.download()
        scores = self.scores() if self.scores else []
        result = StepResult([])
        sample = scored = 0
        for chunk, sequence in zip(self.chunks, self.sequences, strict=True):
            accepted = drawn[sample : sample + chunk.samples]
            sample += chunk.samples
            if chunk.draft:
                accepted = _accept(accepted, chunk.draft)
            result.tokens.append(accepted)
            if accepted:
                if sequence.sampling.logprobs is not None:
                    result.scores[chunk.seq_id] = scores[scored : scored + len(accepted)]
                    scored += chunk.samples
                if accepted[-1] == NO_TOKEN:
                    accepted.clear()
                    if chunk.draft:
                        continue  # a wrong guess may be the cause, as attention weighs its NaN by 0
                    result.failures[chunk.seq_id] = NOT_FINITE
                    accepted = [0]  # for a step that is planned before the engine knows
                sequence.tokens[chunk.start + chunk.count - len(chunk.draft) :] = accepted
        for seq_id, parts in self.prompt_scores:
            result.prompt_scores[seq_id] = [entry for part in parts for entry in part()]
        if self.pooled:
            result.pooled = self.pooled()
        if self.masks:
            result.failures |= self.masks.failures(self.chunks, result.tokens)
        if self.row_probes:
            result.failures |= dict.fromkeys(self._not_finite(self.row_probes()[0], result), NOT_FINITE)
        self.result = result
        return result

    def _not_finite(self, probes: list[float], result: StepResult) -> Iterator[int]:
        """The sequences whose prompts gave NaN or infinity, where no draw would show it."""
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


def _accept(drawn: list[int], draft: Sequence[int]) -> list[int]:
    """SamplingInputs count up to and including the first that departs from the draft."""
    for index, guess in enumerate(draft):
        if drawn[index] != guess:
            return drawn[: index + 1]
    return drawn

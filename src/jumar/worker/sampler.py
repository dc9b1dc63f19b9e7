"""Sampling work outside the graph, for the requests that ask for it: biases, penalties, masks and logprobs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from jumar.ops.types import SamplingInputs
from jumar.steps import TokenScores
from jumar.worker.host_inputs import Edits, Sample
from jumar.worker.masks import LATE, Mask

if TYPE_CHECKING:  # a cached start passes numpy's counterparts of these, and never imports torch
    from torch import Tensor

    from jumar.ops.group import Group
    from jumar.ops.operators import Operators
    from jumar.ops.transfers import Transfers
    from jumar.worker.penalties import Penalties
    from jumar.worker.shard import StepOutputs

PROMPT_ROWS_AT_ONCE = 64  # their logits take 37 MiB at a vocabulary of 152,000
SETTINGS = np.dtype([("temperature", "f4"), ("top_k", "i4"), ("top_p", "f4"), ("min_p", "f4"), ("key", "u8")])
"""A `Sample` without its row."""


def as_settings(samples: Sequence[Sample]) -> NDArray[Any]:
    return np.array([sample[1:] for sample in samples], SETTINGS)


def _as_words(masks: Sequence[Mask | None], vocab_size: int) -> NDArray[np.int32]:
    packed = np.full((len(masks), 4 * -(-vocab_size // 32)), 0xFF, np.uint8)
    for row, mask in enumerate(masks):
        if mask is not None:
            packed[row, : len(mask)] = mask
    return packed.view("<i4")


PendingScores = Callable[[], list[TokenScores]]


class Sampler:
    """Further work on a step's logits. None of it waits for the device."""

    def __init__(
        self,
        ops: Operators,
        transfers: Transfers,
        logits: Callable[[Tensor], Tensor],
        group: Group | None = None,
    ) -> None:
        """`logits` is the model's output head."""
        self._ops = ops
        self._transfers = transfers
        self._logits = logits
        self._group = group

    def draw(self, outputs: StepOutputs, samples: Sequence[Sample]) -> StepOutputs:
        """Where the operators draw after the step: replace the greedy tokens of the samples with a temperature."""
        if drawn := [index for index, sample in enumerate(samples) if sample.temperature > 0]:
            rows, inputs = self._upload(drawn, as_settings([samples[index] for index in drawn]))
            tokens = self._ops.sample(self._ops.take_rows(outputs.logits, rows), inputs)
            self._ops.put_tokens(outputs.tokens, rows, tokens)
        return outputs

    def resample(
        self,
        outputs: StepOutputs,
        edits: Edits,
        settings: NDArray[Any],
        penalties: Penalties | None,
        masks: Mapping[int, Mask],
        keep_logits: bool,
    ) -> None:
        """Replace some of the step's tokens by samples from edited logits. The step's logits may be overwritten."""
        logits, sampled, samples = outputs.logits, outputs.tokens, edits.samples
        rows, inputs = self._upload(samples, settings)
        if samples[-1] - samples[0] == len(samples) - 1 and not keep_logits:
            edited = logits[samples[0] : samples[-1] + 1]
        else:
            edited = self._ops.take_rows(logits, rows)
        edited = penalties.apply(edited, edits) if penalties else self._ops.as_float(edited)
        if masks:
            allowed = _as_words([masks.get(sample) for sample in samples], logits.shape[1])
            edited = self._ops.mask_logits(edited, self._transfers.upload(allowed))
        if self._ops.draws_after_step and not settings["temperature"].any():
            tokens = self._ops.greedy(edited)
        else:
            tokens = self._ops.sample(edited, inputs)
        self._ops.put_tokens(sampled, rows, tokens, keep_broken=bool(masks))

    def _upload(self, samples: Sequence[int], settings: NDArray[Any]) -> tuple[Tensor, SamplingInputs]:
        """Some of the step's samples and their `SETTINGS`, in one copy."""
        *columns, keys = (settings[name] for name in Sample._fields[1:])
        words = keys.copy().view(np.int32).reshape(-1, 2)
        rows, *uploaded = self._transfers.upload_all(np.array(samples, np.int32), *columns, words)
        return rows, SamplingInputs(*uploaded)

    def settle(self, outputs: StepOutputs, late: Sequence[int]) -> None:
        """Mark the samples whose masks were late, and give every rank the first one's tokens."""
        tokens, group = outputs.tokens, self._group
        if late:
            rows, marks = self._transfers.upload_all(
                np.array(late, np.int32), np.full(len(late), LATE, np.int32)
            )
            self._ops.put_tokens(tokens, rows, marks)
        if group and group.size > 1:
            tokens.copy_(group.all_gather(tokens.float()[None], len(tokens))[0])  # fp32 holds any token id

    def score_prompt(
        self, outputs: StepOutputs, first_row: int, following: list[int], count: int
    ) -> list[PendingScores]:
        """The logprobs of the prompt tokens that follow the rows from `first_row` on."""
        parts = []
        for done in range(0, len(following), PROMPT_ROWS_AT_ONCE):
            tokens = self._transfers.upload(np.array(following[done : done + PROMPT_ROWS_AT_ONCE], np.int32))
            logits = self._logits(outputs.hidden[first_row + done : first_row + done + len(tokens)])
            parts.append(self._score(logits, tokens, [count] * len(tokens)))
        return parts

    def score_samples(
        self, outputs: StepOutputs, samples: Sequence[int], counts: Sequence[int]
    ) -> PendingScores:
        """The logprobs of some of the step's sampled tokens."""
        rows = self._transfers.upload(np.array(samples, np.int32))
        tokens = self._ops.take_tokens(outputs.tokens, rows)
        return self._score(self._ops.take_rows(outputs.logits, rows), tokens, counts)

    def _score(self, logits: Tensor, tokens: Tensor, counts: Sequence[int]) -> PendingScores:
        """For each token, its logprob in its row of `logits`, and that row's counts[i] best."""
        download = self._transfers.download(tokens, *self._ops.score(logits, tokens, max(counts)))
        return lambda: [
            TokenScores(token, logprob, rank, ids[:k], values[:k])
            for k, token, logprob, rank, ids, values in zip(counts, *download(), strict=True)
        ]

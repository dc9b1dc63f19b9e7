"""The parts of sampling that differ from request to request: keys, penalties, masks and logprobs."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from jumar.ops.operators import Operators
from jumar.ops.sampling import NO_TOKEN
from jumar.ops.transfers import Transfers
from jumar.ops.types import SamplingInputs
from jumar.steps import SamplingSpec, TokenScores
from jumar.worker.buffers import Draw
from jumar.worker.masks.masker import Mask

_MASK = 2**64 - 1
_HUGE = 1e30  # extreme settings and logits stop here, short of fp32's infinity, as two of those make a NaN


def _mix(state: int, value: int) -> int:
    """SplitMix64's finalizer, over a state advanced by `value`."""
    x = state + (value + 1) * 0x9E3779B97F4A7C15 & _MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return x ^ x >> 31


def make_draw(row: int, spec: SamplingSpec, position: int) -> Draw:
    """The draw for the token at `position`."""
    if spec.temperature == 0:
        return Draw(row)
    key = _mix(_mix(_mix(0, spec.seed), spec.choice), position)
    return Draw(row, min(spec.temperature, _HUGE), spec.top_k, spec.top_p, spec.min_p, key)


def edits_logits(spec: SamplingSpec, generated: int) -> bool:
    return spec.constraint is not None or _shifts_logits(spec, generated)


def _shifts_logits(spec: SamplingSpec, generated: int) -> bool:
    penalized = spec.repetition_penalty != 1 or spec.presence_penalty or spec.frequency_penalty
    return bool(penalized or spec.logit_bias or (_bans_stops(spec, generated) and spec.stop_token_ids))


def _bans_stops(spec: SamplingSpec, generated: int) -> bool:
    """A constraint's mask does that itself, since it knows whether any other token is left."""
    return generated < spec.min_tokens and spec.constraint is None


class EditedDraw(NamedTuple):
    draw: Draw
    """Its row counts among the step's logits."""
    spec: SamplingSpec
    history: list[int]
    prompt_len: int


def _edits(edited: EditedDraw, vocabulary: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """The tokens whose logits change, and for each a bias, a repetition penalty and a final shift."""
    _, spec, history, prompt_len = edited
    generated, counts = np.unique(np.array(history[prompt_len:], np.int64), return_counts=True)
    seen = np.array(history if spec.repetition_penalty != 1 else [], np.int64)
    biased = np.array([token for token, _ in spec.logit_bias], np.int64)
    too_early = _bans_stops(spec, len(history) - prompt_len)
    banned = np.array(list(spec.stop_token_ids) if too_early else [], np.int64)
    tokens = np.unique(np.concatenate([generated, seen, biased, banned]))
    bias, repetition, shift = edits = np.zeros((3, len(tokens)), np.float32)
    bias[tokens.searchsorted(biased)] = [value for _, value in spec.logit_bias]
    repetition[:] = np.where(np.isin(tokens, seen), min(spec.repetition_penalty, _HUGE), 1)
    shift[tokens.searchsorted(generated)] = -spec.presence_penalty - spec.frequency_penalty * counts
    shift[tokens.searchsorted(banned)] = -np.inf
    # A draft, or a config's end-of-sequence id, may name a token that this model does not have.
    known = (tokens >= 0) & (tokens < vocabulary)
    return tokens[known], edits[:, known]


def _as_words(masks: Sequence[Mask | None], vocabulary: int) -> NDArray[np.int32]:
    packed = np.full((len(masks), 4 * -(-vocabulary // 32)), 0xFF, np.uint8)
    for row, mask in enumerate(masks):
        if mask is not None:
            packed[row, : len(mask)] = mask
    return packed.view("<i4")


PendingScores = Callable[[], list[TokenScores]]


class Sampler:
    """Further work on a step's logits. None of it waits for the device."""

    def __init__(self, ops: Operators, transfers: Transfers) -> None:
        self._ops = ops
        self._transfers = transfers

    def redraw(
        self,
        logits: Tensor,
        drawn: Tensor,
        requests: Sequence[EditedDraw],
        masks: Mapping[int, Mask] | None = None,
    ) -> None:
        """Replace some of `drawn` by draws after biases, penalties and masks. `logits` stays the model's own."""
        placed = self._transfers.upload
        samples, temperature, top_k, top_p, min_p, keys = zip(*(r.draw for r in requests), strict=True)
        rows = placed(np.array(samples, np.int32))
        copies = self._ops.take_rows(logits, rows).float()
        self._shift(copies, requests)
        if masks:
            allowed = _as_words([masks.get(sample) for sample in samples], logits.shape[1])
            copies = self._ops.mask_logits(copies, placed(allowed))
        draws = SamplingInputs(
            placed(np.array(temperature, np.float32)),
            placed(np.array(top_k, np.int32)),
            placed(np.array(top_p, np.float32)),
            placed(np.array(min_p, np.float32)),
            placed(np.array(keys, np.uint64).view(np.int32).reshape(-1, 2)),
        )
        broken = drawn.index_select(0, rows) == NO_TOKEN  # an edit may have hidden the cause
        drawn.index_copy_(0, rows.long(), self._ops.sample(copies, draws).masked_fill(broken, NO_TOKEN))

    def _shift(self, logits: Tensor, requests: Sequence[EditedDraw]) -> None:
        placed, vocabulary = self._transfers.upload, logits.shape[1]
        rows = [
            row for row, r in enumerate(requests) if _shifts_logits(r.spec, len(r.history) - r.prompt_len)
        ]
        if not rows:
            return
        tokens, edits = zip(*(_edits(requests[row], vocabulary) for row in rows), strict=True)
        index = placed(
            np.concatenate([own + row * vocabulary for row, own in zip(rows, tokens, strict=True)])
        )
        bias, repetition, shift = placed(np.concatenate(edits, axis=1))
        values = logits.view(-1).index_select(0, index) + bias
        values = torch.where(values > 0, values / repetition, values * repetition)
        logits.view(-1).index_copy_(0, index, values.nan_to_num().clamp(-_HUGE, _HUGE) + shift)

    def score_samples(
        self, logits: Tensor, drawn: Tensor, samples: Sequence[int], counts: Sequence[int]
    ) -> PendingScores:
        rows = self._transfers.upload(np.array(samples, np.int32))
        tokens = drawn.index_select(0, rows).clamp(min=0)  # NO_TOKEN has no logit
        return self.score(self._ops.take_rows(logits, rows), tokens, counts)

    def score(self, logits: Tensor, tokens: Tensor, counts: Sequence[int]) -> PendingScores:
        """For each token, its logprob in its row of `logits`, and that row's counts[i] best."""
        download = self._transfers.download(tokens, *self._ops.score(logits, tokens, max(counts)))
        return lambda: [
            TokenScores(token, logprob, rank, ids[:k], values[:k])
            for k, token, logprob, rank, ids, values in zip(counts, *download(), strict=True)
        ]

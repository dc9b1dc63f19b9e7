"""Sampling work outside the graph, for the requests that ask for it: biases, penalties, masks and logprobs."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from jumar.models.decoder import CausalLM
from jumar.ops.sampling import NO_TOKEN
from jumar.ops.transfers import Transfers
from jumar.ops.types import SamplingInputs
from jumar.steps import TokenScores
from jumar.worker.host_inputs import HUGE, EditedSample
from jumar.worker.masks import Mask
from jumar.worker.shard import StepOutputs

_PROMPT_ROWS_AT_ONCE = 64  # their logits take 37 MiB at a vocabulary of 152,000


def _edits(edited: EditedSample, vocab_size: int) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """The tokens whose logits change, and for each a bias, a repetition penalty and a final shift."""
    spec, history, prompt_len = edited.spec, edited.history, edited.prompt_len
    generated, counts = np.unique(np.array(history[prompt_len:], np.int64), return_counts=True)
    seen = np.array(history if spec.repetition_penalty != 1 else [], np.int64)
    biased = np.array([token for token, _ in spec.logit_bias], np.int64)
    banned = np.array(list(spec.stop_token_ids) if edited.bans_stops else [], np.int64)
    tokens = np.unique(np.concatenate([generated, seen, biased, banned]))
    bias, repetition, shift = edits = np.zeros((3, len(tokens)), np.float32)
    bias[tokens.searchsorted(biased)] = [value for _, value in spec.logit_bias]
    repetition[:] = np.where(np.isin(tokens, seen), min(spec.repetition_penalty, HUGE), 1)
    shift[tokens.searchsorted(generated)] = -spec.presence_penalty - spec.frequency_penalty * counts
    shift[tokens.searchsorted(banned)] = -np.inf
    # A draft, or a config's end-of-sequence id, may name a token that this model does not have.
    known = (tokens >= 0) & (tokens < vocab_size)
    return tokens[known], edits[:, known]


def _as_words(masks: Sequence[Mask | None], vocab_size: int) -> NDArray[np.int32]:
    packed = np.full((len(masks), 4 * -(-vocab_size // 32)), 0xFF, np.uint8)
    for row, mask in enumerate(masks):
        if mask is not None:
            packed[row, : len(mask)] = mask
    return packed.view("<i4")


PendingScores = Callable[[], list[TokenScores]]


class Sampler:
    """Further work on a step's logits. None of it waits for the device."""

    def __init__(self, model: CausalLM, transfers: Transfers) -> None:
        self._model = model
        self._ops = model.context.ops
        self._transfers = transfers

    def resample(
        self, outputs: StepOutputs, requests: Sequence[EditedSample], masks: Mapping[int, Mask]
    ) -> None:
        """Replace some of the step's tokens by samples from edited logits. Its logits stay the model's own."""
        logits, sampled = outputs.logits, outputs.tokens
        upload = self._transfers.upload
        samples, temperature, top_k, top_p, min_p, keys = zip(*(r.sample for r in requests), strict=True)
        rows = upload(np.array(samples, np.int32))
        copies = self._ops.take_rows(logits, rows).float()
        self._shift(copies, requests)
        if masks:
            allowed = _as_words([masks.get(sample) for sample in samples], logits.shape[1])
            copies = self._ops.mask_logits(copies, upload(allowed))
        sampling = SamplingInputs(
            upload(np.array(temperature, np.float32)),
            upload(np.array(top_k, np.int32)),
            upload(np.array(top_p, np.float32)),
            upload(np.array(min_p, np.float32)),
            upload(np.array(keys, np.uint64).view(np.int32).reshape(-1, 2)),
        )
        broken = sampled.index_select(0, rows) == NO_TOKEN  # an edit may have hidden the cause
        sampled.index_copy_(0, rows.long(), self._ops.sample(copies, sampling).masked_fill(broken, NO_TOKEN))

    def _shift(self, logits: Tensor, requests: Sequence[EditedSample]) -> None:
        upload, vocab_size = self._transfers.upload, logits.shape[1]
        rows = [row for row, request in enumerate(requests) if request.shifts_logits]
        if not rows:
            return
        tokens, edits = zip(*(_edits(requests[row], vocab_size) for row in rows), strict=True)
        index = upload(
            np.concatenate([own + row * vocab_size for row, own in zip(rows, tokens, strict=True)])
        )
        bias, repetition, shift = upload(np.concatenate(edits, axis=1))
        values = logits.view(-1).index_select(0, index) + bias
        values = torch.where(values > 0, values / repetition, values * repetition)
        logits.view(-1).index_copy_(0, index, values.nan_to_num().clamp(-HUGE, HUGE) + shift)

    def score_prompt(
        self, outputs: StepOutputs, first_row: int, following: list[int], count: int
    ) -> list[PendingScores]:
        """The logprobs of the prompt tokens that follow the rows from `first_row` on."""
        parts = []
        for done in range(0, len(following), _PROMPT_ROWS_AT_ONCE):
            tokens = self._transfers.upload(np.array(following[done : done + _PROMPT_ROWS_AT_ONCE], np.int32))
            logits = self._model.logits(outputs.hidden[first_row + done : first_row + done + len(tokens)])
            parts.append(self._score(logits, tokens, [count] * len(tokens)))
        return parts

    def score_samples(
        self, outputs: StepOutputs, samples: Sequence[int], counts: Sequence[int]
    ) -> PendingScores:
        """The logprobs of some of the step's sampled tokens."""
        rows = self._transfers.upload(np.array(samples, np.int32))
        tokens = outputs.tokens.index_select(0, rows).clamp(min=0)  # NO_TOKEN has no logit
        return self._score(self._ops.take_rows(outputs.logits, rows), tokens, counts)

    def _score(self, logits: Tensor, tokens: Tensor, counts: Sequence[int]) -> PendingScores:
        """For each token, its logprob in its row of `logits`, and that row's counts[i] best."""
        download = self._transfers.download(tokens, *self._ops.score(logits, tokens, max(counts)))
        return lambda: [
            TokenScores(token, logprob, rank, ids[:k], values[:k])
            for k, token, logprob, rank, ids, values in zip(counts, *download(), strict=True)
        ]

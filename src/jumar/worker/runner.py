"""Runs the scheduler's plans: keeps each sequence's tokens and blocks, and turns logits into results."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from jumar.config.sampling import SamplingSpec
from jumar.steps import Chunk, StepPlan, StepResult, TokenScores
from jumar.worker.buffers import Draw, Segment
from jumar.worker.dispatcher import Dispatcher
from jumar.worker.sampler import EditedDraw, edits_logits, make_draw, sample_edited, score_tokens

_PROMPT_ROWS_AT_ONCE = 64  # their logits take 37 MiB at a vocabulary of 152,000


@dataclass(slots=True)
class _Sequence:
    tokens: list[int]
    prompt_len: int
    sampling: SamplingSpec
    blocks: "array[int]" = field(default_factory=lambda: array("i"))


class Runner:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._model = dispatcher.step.model
        self._ops = dispatcher.step.ops
        self._sequences: dict[int, _Sequence] = {}

    def execute(self, plan: StepPlan) -> StepResult:
        for seq_id in plan.released:
            self._sequences.pop(seq_id, None)
        for new in plan.admitted:
            self._sequences[new.seq_id] = _Sequence(new.tokens, new.prompt_len, new.sampling)
        if not plan.chunks:
            return StepResult([])

        segments, draws, edited = self._lay_out(plan.chunks)
        outputs = self._dispatcher.run(segments, draws)
        drawn = outputs.tokens[: len(draws)].tolist()
        if edited:
            for request, token in zip(edited, sample_edited(self._ops, outputs.logits, edited), strict=True):
                drawn[request.draw.row] = token

        result = StepResult([])
        scored: list[tuple[int, int, int]] = []  # seq_id, row of the logits, how many of the best
        row = sample = 0
        for chunk in plan.chunks:
            sequence = self._sequences[chunk.seq_id]
            accepted = _accept(drawn[sample : sample + chunk.samples], chunk.draft)
            result.tokens.append(accepted)
            if accepted:
                sequence.tokens[chunk.start + chunk.count - len(chunk.draft) :] = accepted
            if (best := sequence.sampling.logprobs) is not None:
                scored += [(chunk.seq_id, sample + i, best) for i in range(len(accepted))]
            if chunk.score_prompt:
                hidden = outputs.hidden[row : row + chunk.count]
                result.prompt_scores[chunk.seq_id] = self._score_prompt(sequence, chunk.start, hidden)
            row += chunk.count
            sample += chunk.samples
        if scored:
            seq_ids, rows, counts = zip(*scored, strict=True)
            scores = score_tokens(self._ops, outputs.logits, [drawn[r] for r in rows], counts, rows)
            for seq_id, entry in zip(seq_ids, scores, strict=True):
                result.scores.setdefault(seq_id, []).append(entry)
        return result

    def _lay_out(self, chunks: list[Chunk]) -> tuple[list[Segment], list[Draw], list[EditedDraw]]:
        segments, edited = [], []
        draws: list[Draw] = []
        rows = 0
        for chunk in chunks:
            sequence = self._sequences[chunk.seq_id]
            sequence.blocks.extend(chunk.new_blocks)
            known = chunk.start + chunk.count - len(chunk.draft)
            segments.append(
                Segment([*sequence.tokens[chunk.start : known], *chunk.draft], chunk.start, sequence.blocks)
            )
            rows += chunk.count
            spec = sequence.sampling
            for i in range(chunk.samples):
                row, position = rows - chunk.samples + i, known + i
                if edits_logits(spec, position - sequence.prompt_len):
                    history = [*sequence.tokens[:known], *chunk.draft[:i]]
                    edited.append(
                        EditedDraw(make_draw(len(draws), spec, position), spec, history, sequence.prompt_len)
                    )
                    draws.append(Draw(row))  # the cheapest draw, as its token is replaced
                else:
                    draws.append(make_draw(row, spec, position))
        return segments, draws, edited

    def _score_prompt(self, sequence: _Sequence, start: int, hidden: Tensor) -> list[TokenScores]:
        following = sequence.tokens[start + 1 : min(start + len(hidden) + 1, sequence.prompt_len)]
        scores = []
        for first in range(0, len(following), _PROMPT_ROWS_AT_ONCE):
            tokens = following[first : first + _PROMPT_ROWS_AT_ONCE]
            logits = self._model.logits(hidden[first : first + len(tokens)])
            scores += score_tokens(
                self._ops, logits, tokens, [sequence.sampling.prompt_logprobs or 0] * len(tokens)
            )
        return scores


def _accept(drawn: list[int], draft: Sequence[int]) -> list[int]:
    """Draws count up to and including the first that departs from the draft."""
    for index, guess in enumerate(draft):
        if drawn[index] != guess:
            return drawn[: index + 1]
    return drawn

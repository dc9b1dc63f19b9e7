"""Drafts from a smaller model with the same tokenizer, whose KV layers lie on the target's blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from torch import Tensor

from jumar.ops.transfers import Transfers
from jumar.steps import Capacity
from jumar.worker.buffers import Segment
from jumar.worker.dispatcher import Dispatcher
from jumar.worker.speculation.passes import draw_drafts
from jumar.worker.speculation.proposer import Advance, Proposer


@dataclass(slots=True)
class _Written:
    """How far the draft model's KV of one sequence goes."""

    certain: int
    guessed: list[int] = field(default_factory=list)
    """The tokens whose KV follows."""

    def settle(self, tokens: list[int], confirmed: int) -> None:
        for guess, token in zip(self.guessed, tokens[self.certain : confirmed], strict=False):
            if guess != token:
                break
            self.certain += 1
        self.guessed = []


class DraftModelProposer(Proposer):
    """While no drafts are wanted it falls behind, and catches up only as each block fills."""

    def __init__(
        self, dispatcher: Dispatcher, transfers: Transfers, capacity: Capacity, context: int, vocabulary: int
    ) -> None:
        """`context` is the draft model's own. `vocabulary` counts the tokens that both models have."""
        self._dispatcher = dispatcher
        self._transfers = transfers
        self._capacity = capacity
        self._context = context
        self._vocabulary = vocabulary
        self._written: dict[int, _Written] = {}

    def propose(self, advances: Sequence[Advance], hidden: Tensor | None) -> dict[int, list[int]]:
        admits = any(advance.seq_id not in self._written for advance in advances)
        drafting: list[Advance] = []
        leading: list[Segment] = []
        others: list[Segment] = []
        for advance in advances:
            written = self._written.setdefault(advance.seq_id, _Written(advance.start))
            written.settle(advance.tokens, advance.confirmed)
            confirmed = min(advance.confirmed, self._context)
            if guesses := min(advance.guesses, self._context - confirmed):
                drafting.append(advance._replace(guesses=guesses))
                leading.append(self._catch_up(advance, written, confirmed + 1))
            elif written.certain < confirmed - confirmed % self._capacity.block_size:
                others.append(self._catch_up(advance, written, confirmed))
        if not (leading or others):
            return {}
        segments = self._run_surplus(leading + others)
        drafts = draw_drafts(self._dispatcher, self._transfers, drafting, segments, admits)
        for seq_id, draft in drafts.items():
            self._written[seq_id].guessed = draft[:-1]  # the last was drawn, and not run
        return {seq_id: list(takewhile(self._vocabulary.__gt__, draft)) for seq_id, draft in drafts.items()}

    def forget(self, seq_id: int) -> None:
        self._written.pop(seq_id, None)

    def _catch_up(self, advance: Advance, written: _Written, end: int) -> Segment:
        start, written.certain = written.certain, end
        tokens = [token if token < self._vocabulary else 0 for token in advance.tokens[start:end]]
        return Segment(tokens, start, advance.blocks)

    def _run_surplus(self, segments: list[Segment]) -> list[Segment]:
        """Run the segments' first rows until the rest fit in one step. Each keeps its last."""
        most = self._capacity.max_num_batched_tokens
        while (surplus := sum(len(segment.tokens) for segment in segments) - most) > 0:
            room, heads = min(surplus, most), []
            for index, (tokens, start, blocks) in enumerate(segments):
                if count := min(room, len(tokens) - 1):
                    heads.append(Segment(tokens[:count], start, blocks))
                    segments[index] = Segment(tokens[count:], start + count, blocks)
                    room -= count
            self._dispatcher.run(heads, [])
        return segments

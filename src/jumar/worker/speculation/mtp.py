"""Drafts from the model's own multi-token prediction head, whose KV layer lies on the target's blocks."""

from collections.abc import Sequence

from torch import Tensor, nn

from jumar.models.mtp import PredictionHead
from jumar.ops.transfers import Transfers
from jumar.worker.buffers import Segment, StepInputs
from jumar.worker.dispatcher import Dispatcher
from jumar.worker.speculation.passes import draw_drafts, pick_rows
from jumar.worker.speculation.proposer import Advance, Proposer
from jumar.worker.step import Step


class HeadFeed(nn.Module):
    """The hidden states come as replacements. In a made-up batch, which has none, embeddings stand in."""

    def forward(self, head: PredictionHead, inputs: StepInputs) -> Tensor:
        ops, embeddings = head.context.ops, head.embed(inputs.tokens)
        copy = ops.scale(embeddings, 1.0)  # as `replace_rows` may overwrite it
        return head.combine(embeddings, ops.replace_rows(copy, inputs.replaced, inputs.replacements))


def head_step(target: Step, name: str) -> Step:
    return Step(PredictionHead(target.model), name, HeadFeed())


class HeadProposer(Proposer):
    """The head reads every confirmed position, drafts wanted or not, as the hidden states do not last.

    Its KV at a position depends on the next token. So the last entry of a prefix that is shared may be for
    another sequence's token, which can only cost a guess.
    """

    takes_hidden_states = True

    def __init__(self, dispatcher: Dispatcher, transfers: Transfers) -> None:
        self._dispatcher = dispatcher
        self._transfers = transfers
        self._seen: set[int] = set()

    def propose(self, advances: Sequence[Advance], hidden: Tensor | None) -> dict[int, list[int]]:
        if hidden is None or not advances:
            return {}
        admits = any(advance.seq_id not in self._seen for advance in advances)
        self._seen.update(advance.seq_id for advance in advances)
        drafting = [advance for advance in advances if advance.guesses]
        segments: list[Segment] = []
        rows: list[int] = []
        for advance in drafting + [advance for advance in advances if not advance.guesses]:
            start, count = advance.start, advance.confirmed - advance.start
            segments.append(Segment(advance.tokens[start + 1 : start + 1 + count], start, advance.blocks))
            rows += range(advance.first_row, advance.first_row + count)
        hidden = pick_rows(self._transfers, hidden, rows)
        return draw_drafts(self._dispatcher, self._transfers, drafting, segments, admits, hidden)

    def forget(self, seq_id: int) -> None:
        self._seen.discard(seq_id)

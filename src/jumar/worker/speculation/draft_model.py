"""Drafts from a second model, whose KV layers lie on the target's blocks.

That is a smaller model with the same tokenizer, or the target's own multi-token prediction (MTP) head.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, takewhile

import numpy as np
from torch import Tensor

from jumar.ops.transfers import Download
from jumar.ops.types import NO_TOKEN
from jumar.worker.buffers import InputBuffers
from jumar.worker.host_inputs import Carried, Segment
from jumar.worker.model_runner import ModelRunner
from jumar.worker.runner import make_sample
from jumar.worker.speculation.proposer import Advance, Proposer


@dataclass(slots=True)
class _DraftProgress:
    """How far the draft model's KV of one sequence goes."""

    certain: int
    drafted: list[int] = field(default_factory=list)
    """The tokens whose KV follows."""

    def settle(self, tokens: list[int], confirmed: int) -> None:
        for drafted, token in zip(self.drafted, tokens[self.certain : confirmed], strict=False):
            if drafted != token:
                break
            self.certain += 1
        self.drafted = []


class DraftModelProposer(Proposer):
    """Runs a smaller model. While no drafts are wanted it falls behind, and catches up only as each block fills."""

    def __init__(self, model: ModelRunner, target_vocab_size: int) -> None:
        config, options = model.spec.model, model.spec.options
        self._model = model
        self._max_model_len = min(config.max_model_len, options.max_model_len or config.max_model_len)
        self._vocab_size = min(config.vocab_size, target_vocab_size)  # the tokens that both models have
        self._written: dict[int, _DraftProgress] = {}

    def propose(self, advances: Sequence[Advance], hidden: Tensor | None) -> dict[int, list[int]]:
        admits = any(advance.seq_id not in self._written for advance in advances)
        drafting: list[Advance] = []
        leading: list[Segment] = []
        others: list[Segment] = []
        for advance in advances:
            written = self._written.setdefault(advance.seq_id, _DraftProgress(advance.start))
            written.settle(advance.tokens, advance.confirmed)
            confirmed = min(advance.confirmed, self._max_model_len)
            if count := min(advance.num_draft_tokens, self._max_model_len - confirmed):
                drafting.append(advance._replace(num_draft_tokens=count))
                leading.append(self._catch_up(advance, written, confirmed + 1))
            elif written.certain < confirmed - confirmed % self._model.capacity.block_size:
                others.append(self._catch_up(advance, written, confirmed))
        if not (leading or others):
            return {}
        segments = self._run_surplus(leading + others)
        drafts = sample_drafts(self._model, drafting, segments, admits)
        for seq_id, draft in drafts.items():
            self._written[seq_id].drafted = draft[:-1]  # the last was sampled, and not run
        return {seq_id: list(takewhile(self._vocab_size.__gt__, draft)) for seq_id, draft in drafts.items()}

    def forget(self, seq_id: int) -> None:
        self._written.pop(seq_id, None)

    def _catch_up(self, advance: Advance, written: _DraftProgress, end: int) -> Segment:
        start, written.certain = written.certain, end
        tokens = [token if token < self._vocab_size else 0 for token in advance.tokens[start:end]]
        return Segment(tokens, start, advance.blocks)

    def _run_surplus(self, segments: list[Segment]) -> list[Segment]:
        """Run the segments' first rows until the rest fit in one step. Each keeps its last."""
        most = self._model.capacity.max_num_batched_tokens
        while (surplus := sum(len(segment.tokens) for segment in segments) - most) > 0:
            room, heads = min(surplus, most), []
            for index, (tokens, start, blocks, _, _) in enumerate(segments):
                if count := min(room, len(tokens) - 1):
                    heads.append(Segment(tokens[:count], start, blocks))
                    segments[index] = Segment(tokens[count:], start + count, blocks)
                    room -= count
            self._model.run(heads, [])
        return segments


class HeadProposer(Proposer):
    """Runs the MTP head on every confirmed position, drafts wanted or not, as the hidden states do not last.

    Its KV at a position depends on the next token. So the last entry of a prefix that is shared may be for
    another sequence's token, which can only cost a draft token.
    """

    takes_hidden_states = True

    def __init__(self, model: ModelRunner) -> None:
        self._model = model
        self._seen: set[int] = set()

    def propose(self, advances: Sequence[Advance], hidden: Tensor | None) -> dict[int, list[int]]:
        if hidden is None or not advances:
            return {}
        admits = any(advance.seq_id not in self._seen for advance in advances)
        self._seen.update(advance.seq_id for advance in advances)
        drafting = [advance for advance in advances if advance.num_draft_tokens]
        segments: list[Segment] = []
        rows: list[int] = []
        for advance in drafting + [advance for advance in advances if not advance.num_draft_tokens]:
            start, count = advance.start, advance.confirmed - advance.start
            segments.append(Segment(advance.tokens[start + 1 : start + 1 + count], start, advance.blocks))
            rows += range(advance.first_row, advance.first_row + count)
        hidden = _pick_rows(self._model, hidden, rows)
        return sample_drafts(self._model, drafting, segments, admits, hidden)

    def forget(self, seq_id: int) -> None:
        self._seen.discard(seq_id)


def _pick_rows(model: ModelRunner, x: Tensor, rows: list[int]) -> Tensor:
    return x.index_select(0, model.transfers.upload(np.array(rows, np.int64)))


def _feed(hidden: Tensor, buffers: InputBuffers) -> None:
    buffers.replace_embeddings(0, hidden)


def sample_drafts(
    model: ModelRunner,
    drafting: list[Advance],
    segments: list[Segment],
    admits: bool,
    hidden: Tensor | None = None,
) -> dict[int, list[int]]:
    """Run one pass a token, each fed on the device by the one before. `drafting` owns the first segments.

    A sample has the key that the target's will have, so the two agree wherever their distributions are close.
    With `hidden`, the first pass is fed those rows too, and each later one the hidden states of the one before.
    """
    passes: list[tuple[list[Advance], Download]] = []
    carried = None
    while segments:
        ends = accumulate(len(segment.tokens) for segment in segments)
        samples = [
            make_sample(end - 1, advance.sampling, advance.confirmed + len(passes) + 1)
            for advance, end in zip(drafting, ends, strict=False)
        ]
        amend = None if hidden is None else partial(_feed, hidden)
        outputs = model.run(segments, samples, carried, admits and not passes, amend)
        if not drafting:
            break
        passes.append((drafting, model.download(outputs.tokens[: len(samples)])))
        kept = [index for index, advance in enumerate(drafting) if advance.num_draft_tokens > len(passes)]
        drafting, going_on = [drafting[s] for s in kept], [segments[s] for s in kept]
        segments = [Segment([0], start + len(tokens), blocks) for tokens, start, blocks, _, _ in going_on]
        carried = Carried(outputs.tokens, list(range(len(kept))), kept)
        if hidden is not None and kept:
            hidden = _pick_rows(model, outputs.hidden, [samples[index].row for index in kept])
    drafts: dict[int, list[int]] = {}
    for members, download in passes:
        for advance, token in zip(members, download()[0], strict=True):
            drafts.setdefault(advance.seq_id, []).append(token)
    return {seq_id: list(takewhile(NO_TOKEN.__ne__, draft)) for seq_id, draft in drafts.items()}

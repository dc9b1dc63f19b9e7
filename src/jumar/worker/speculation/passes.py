"""A model's passes over its own guesses."""

from functools import partial
from itertools import accumulate, takewhile

import numpy as np
from torch import Tensor

from jumar.ops.sampling import NO_TOKEN
from jumar.ops.transfers import Download, Transfers
from jumar.worker.buffers import Carried, InputBuffers, Segment
from jumar.worker.dispatcher import Dispatcher
from jumar.worker.sampler import make_draw
from jumar.worker.speculation.proposer import Advance


def pick_rows(transfers: Transfers, x: Tensor, rows: list[int]) -> Tensor:
    return x.index_select(0, transfers.upload(np.array(rows, np.int64)))


def _feed(hidden: Tensor, buffers: InputBuffers) -> None:
    buffers.replace_embeddings(0, hidden)


def draw_drafts(
    dispatcher: Dispatcher,
    transfers: Transfers,
    drafting: list[Advance],
    segments: list[Segment],
    admits: bool,
    hidden: Tensor | None = None,
) -> dict[int, list[int]]:
    """One pass a token, each fed on the device by the one before. `drafting` owns the first segments.

    A draw has the key that the target's will have, so the two agree wherever their distributions are close.
    With `hidden`, the first pass is fed those rows too, and each later one the hidden states of the one before.
    """
    passes: list[tuple[list[Advance], Download]] = []
    carried = None
    while segments:
        ends = accumulate(len(segment.tokens) for segment in segments)
        draws = [
            make_draw(end - 1, advance.sampling, advance.confirmed + len(passes) + 1)
            for advance, end in zip(drafting, ends, strict=False)
        ]
        amend = None if hidden is None else partial(_feed, hidden)
        outputs = dispatcher.run(segments, draws, carried, admits and not passes, amend)
        if not drafting:
            break
        passes.append((drafting, transfers.download(outputs.tokens[: len(draws)])))
        samples = [sample for sample, advance in enumerate(drafting) if advance.guesses > len(passes)]
        drafting, going_on = [drafting[s] for s in samples], [segments[s] for s in samples]
        segments = [Segment([0], start + len(tokens), blocks) for tokens, start, blocks in going_on]
        carried = Carried(outputs.tokens, list(range(len(samples))), samples)
        if hidden is not None and samples:
            hidden = pick_rows(transfers, outputs.hidden, [draws[sample].row for sample in samples])
    drafts: dict[int, list[int]] = {}
    for members, download in passes:
        for advance, token in zip(members, download()[0], strict=True):
            drafts.setdefault(advance.seq_id, []).append(token)
    return {seq_id: list(takewhile(NO_TOKEN.__ne__, draft)) for seq_id, draft in drafts.items()}

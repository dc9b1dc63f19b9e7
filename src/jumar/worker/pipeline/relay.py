"""Runs plans on a stage that draws no tokens. It learns those of the last stage from later plans."""

from array import array
from functools import partial

from jumar.steps import StepPlan
from jumar.worker.buffers import Segment
from jumar.worker.dispatcher import Dispatcher
from jumar.worker.images import ImageFeed
from jumar.worker.step import StepOutputs


class Relay:
    def __init__(self, dispatcher: Dispatcher, images: ImageFeed | None) -> None:
        self._dispatcher = dispatcher
        self._images = images
        self._sequences: dict[int, tuple[list[int], array[int]]] = {}  # tokens and blocks

    def run(self, plan: StepPlan) -> StepOutputs | None:
        for seq_id in plan.released:
            self._sequences.pop(seq_id, None)
        for new in plan.admitted:
            self._sequences[new.seq_id] = new.tokens, array("i")
        if self._images:
            self._images.follow(plan)
        if not plan.chunks:
            return None

        segments = []
        for chunk in plan.chunks:
            tokens, blocks = self._sequences[chunk.seq_id]
            tokens += chunk.drawn
            blocks.extend(chunk.new_blocks)
            known = tokens[chunk.start : chunk.start + chunk.count - len(chunk.draft)]
            segments.append(Segment([*known, *chunk.draft], chunk.start, blocks))
        amend = partial(self._images.amend, plan.chunks) if self._images else None
        return self._dispatcher.run(segments, (), None, bool(plan.admitted), amend)

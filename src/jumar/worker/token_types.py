"""Token types, which tell an encoder which text of a pair each token is from."""

from collections.abc import Sequence

from jumar.steps import Chunk, StepPlan
from jumar.worker.buffers import InputBuffers


class TokenTypeFeed:
    """Writes each row's type as its position along the second axis. Every chunk is a whole prompt."""

    def __init__(self, types: int) -> None:
        self._second_type = min(1, types - 1)
        self._second_texts: dict[int, int] = {}  # by seq_id, where each begins

    def follow(self, plan: StepPlan) -> None:
        for seq_id in plan.released:
            self._second_texts.pop(seq_id, None)
        for new in plan.admitted:
            if (pooling := new.sampling.pooling) and pooling.second_text is not None:
                self._second_texts[new.seq_id] = pooling.second_text

    def amend(self, chunks: Sequence[Chunk], buffers: InputBuffers) -> None:
        types: list[int] = []
        for chunk in chunks:
            first = self._second_texts.get(chunk.seq_id, chunk.count)
            types += [0] * first + [self._second_type] * (chunk.count - first)
        buffers.replace_positions([(0, [(), types])])

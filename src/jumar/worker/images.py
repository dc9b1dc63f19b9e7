"""What images change in a step's inputs: some rows' embeddings, and the rotary positions of all later rows."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
from torch import Tensor, nn

from jumar.models.decoder import VisionTower
from jumar.steps import Chunk, PlacedImage, StepPlan
from jumar.worker.buffers import InputBuffers

_AXES = 3  # time, row and column


class _RopeLayout:
    """A sequence's M-RoPE positions.

    An image's tokens share one time, and count rows and columns from it. Text goes on after the longer side.
    """

    def __init__(self, images: Sequence[PlacedImage]) -> None:
        self.images = images
        self._table = np.tile(np.arange(images[-1].end, dtype=np.int32), (_AXES, 1))
        self._shift = 0
        for image, following in zip(images, [*images[1:], None], strict=True):
            grid = np.indices((1, image.rows, image.columns)).reshape(_AXES, -1)
            self._table[:, image.start : image.end] = grid + image.start + self._shift
            self._shift += max(image.rows, image.columns) - image.rows * image.columns
            self._table[:, image.end : following.start if following else None] += self._shift

    def positions(self, start: int, end: int) -> Sequence[Sequence[int]]:
        known = self._table.shape[1]
        text = range(max(start, known) + self._shift, end + self._shift)
        if start >= known:
            return (text,) * _AXES
        return [[*axis, *text] for axis in self._table[:, start:end].tolist()]


class ImageFeed:
    """Puts images into steps. The tower runs when a chunk first reaches one, and never if its KV is cached.

    An LRU cache keeps as many embeddings as the largest image has. The scheduler admits no prompt with
    images while another is amid its own, so the image that a step ends in is still there for the next.
    Every rank follows the same plans, so all run the tower together.
    """

    def __init__(self, model: nn.Module) -> None:
        """A pipeline's later stages have no tower, and need only the positions."""
        self._tower = next((child for child in model.children() if isinstance(child, VisionTower)), None)
        self._layouts: dict[int, _RopeLayout] = {}
        self._recent: OrderedDict[bytes, Tensor] = OrderedDict()

    def follow(self, plan: StepPlan) -> None:
        for seq_id in plan.released:
            self._layouts.pop(seq_id, None)
        for new in plan.admitted:
            if new.images:
                self._layouts[new.seq_id] = _RopeLayout(new.images)

    def amend(self, chunks: Sequence[Chunk], buffers: InputBuffers) -> None:
        """Put images' embeddings and positions into buffers that have been filled as for text."""
        moved, row = [], 0
        for chunk in chunks:
            if layout := self._layouts.get(chunk.seq_id):
                start, end = chunk.start, chunk.start + chunk.count
                moved.append((row, layout.positions(start, end)))
                for image in layout.images if self._tower and start < layout.images[-1].end else ():
                    first, last = max(start, image.start), min(end, image.end)
                    if first < last:
                        embeddings = self._embeddings(image)[first - image.start : last - image.start]
                        buffers.replace_embeddings(row + first - start, embeddings)
            row += chunk.count
        if moved:
            buffers.replace_positions(moved)

    def _embeddings(self, image: PlacedImage) -> Tensor:
        assert self._tower
        recent = self._recent
        if image.digest not in recent:
            room = self._tower.images.most_tokens - (image.end - image.start)
            while recent and sum(map(len, recent.values())) > room:
                recent.popitem(last=False)
            recent[image.digest] = self._tower(image)
        recent.move_to_end(image.digest)
        return recent[image.digest]

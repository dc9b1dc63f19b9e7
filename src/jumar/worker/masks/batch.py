"""The masks of a step's draws, as the runner asks for them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from jumar.steps import Chunk, StepPlan
from jumar.worker.masks.grammars import Grammars
from jumar.worker.masks.masker import Mask, Masker


@dataclass(slots=True)
class StepMasks:
    by_sample: dict[int, Mask] = field(default_factory=dict)
    faults: list[tuple[int, int, str]] = field(default_factory=list)
    """A chunk's index, the first of its draws that has no mask, and why."""

    def failures(self, chunks: Sequence[Chunk], accepted: Sequence[Sequence[int]]) -> dict[int, str]:
        """By seq_id. A fault behind a rejected draft token is none."""
        return {chunks[index].seq_id: why for index, draw, why in self.faults if draw < len(accepted[index])}


class Masks:
    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._maskers: dict[int, Masker] = {}

    def follow(self, plan: StepPlan) -> None:
        for seq_id in plan.released:
            self._maskers.pop(seq_id, None)
        for new in plan.admitted:
            if new.sampling.constraint:
                self._maskers[new.seq_id] = Masker(self._grammars, new.sampling, new.prompt_len)
        if plan.grammars:
            self._grammars.prepare(plan.grammars, idle=not plan.chunks)

    def compiled(self, grammars: Sequence[str]) -> list[str]:
        return list(filter(self._grammars.is_ready, grammars))

    def for_step(self, chunks: Sequence[Chunk], tokens: Sequence[list[int]]) -> StepMasks:
        """`tokens` are each chunk's sequence, up to its draft."""
        step, sample = StepMasks(), 0
        for index, chunk in enumerate(chunks):
            if chunk.samples and (masker := self._maskers.get(chunk.seq_id)):
                masks, fault = masker.masks(tokens[index], chunk.draft)
                step.by_sample.update(enumerate(masks, sample))
                if fault:
                    step.faults.append((index, len(masks), fault))
            sample += chunk.samples
        return step

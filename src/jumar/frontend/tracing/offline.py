"""The spans of one call of the offline engine: one for each prompt, under the caller's current span."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jumar.frontend.observer import Progress
from jumar.frontend.outputs import OutputAssembler
from jumar.outputs import CompletionOutput
from jumar.steps import StepPlan

if TYPE_CHECKING:
    from jumar.frontend.tracing.tracer import Tracer


class TracedCall:
    def __init__(
        self, tracer: "Tracer", model_name: str, assemblers: Sequence[OutputAssembler], arrived: float
    ) -> None:
        self._tracer = tracer
        self._model_name = model_name
        self._arrived = arrived
        self._unrecorded = dict.fromkeys(assemblers)
        self._failed: set[OutputAssembler] = set()
        queued = time.monotonic()
        self.progress = {
            sequence.seq_id: Progress(assembler, arrived, queued)
            for assembler in assemblers
            for sequence in assembler.request.sequences
        }

    def planned(self, plan: StepPlan) -> None:
        for admission in plan.admitted:
            if progress := self.progress.get(admission.seq_id):
                progress.admit(0, time.monotonic())

    def advanced(self, seq_id: int, delta: CompletionOutput) -> None:
        progress = self.progress[seq_id]
        progress.advance(len(delta.token_ids), time.monotonic())
        if delta.finish_reason == "error":
            self._failed.add(progress.answers)
        if progress.answers.finished:
            self._record(progress.answers, "error" if progress.answers in self._failed else None)

    def interrupted(self, cause: BaseException) -> None:
        for assembler in list(self._unrecorded):
            self._record(assembler, "error" if isinstance(cause, Exception) else "abort")

    def _record(self, assembler: OutputAssembler, error: str | None) -> None:
        del self._unrecorded[assembler]
        request = assembler.request
        self._tracer.record(
            self._arrived,
            [self.progress[sequence.seq_id] for sequence in request.sequences],
            {"gen_ai.request.id": request.request_id, "gen_ai.response.model": self._model_name},
            error,
        )

"""The server's end of the replicas: requests in, and deltas out."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from jumar.config.model import ModelConfig
from jumar.engine.messages import SequenceUpdate
from jumar.errors import EngineError, NonFiniteError, RequestError
from jumar.frontend.generation import Generation
from jumar.frontend.inputs import CheckedRequest, InputProcessor
from jumar.frontend.observer import Observer, Progress
from jumar.frontend.outputs import OutputAssembler
from jumar.loading.tokenizer import Tokenizer
from jumar.replicas.channel import StepReport
from jumar.replicas.pool import Pool
from jumar.replicas.process import EngineProcesses
from jumar.replicas.quarantine import FatalRequestError
from jumar.steps import NOT_FINITE


@dataclass(slots=True)
class _Live:
    generation: Generation
    prompt_index: int
    progress: Progress


class EngineClient:
    """Used from one event loop, once `start` has returned. An answer is assembled here, wherever it runs."""

    def __init__(self, processes: EngineProcesses, model: ModelConfig, tokenizer: Tokenizer | None) -> None:
        self.options = processes.options
        self.model = model
        self.tokenizer = tokenizer
        self.observer: Observer | None = None
        self.pool = Pool(processes, self)
        self._closed_because: str | None = None
        self._live: dict[int, _Live] = {}

    async def start(self) -> None:
        """Wait until every replica has loaded, or raise what kept one from that."""
        await self.pool.start()
        self.capacity = self.pool.capacity
        self.inputs = InputProcessor(self.options, self.model, self.tokenizer, self.capacity.max_model_len)

    @property
    def unfinished(self) -> int:
        """How many choices are running or waiting."""
        return len(self._live)

    def image_bytes(self) -> int:
        """What the unfinished requests' images take."""
        images = {
            image for live in self._live.values() for image in live.progress.answers.request.prompt.images
        }
        return sum(image.patches.nbytes for image in images if image.patches is not None)

    def submit(self, requests: Sequence[CheckedRequest], arrived: float) -> Generation:
        """The caller must `abort` what it gets, unless it has seen it finish."""
        self.check_alive()
        admitted = [self.inputs.admit(request) for request in requests]
        generation = Generation([OutputAssembler(request, self.tokenizer) for request in admitted])
        now = time.monotonic()
        for index, assembler in enumerate(generation.assemblers):
            for sequence in assembler.request.sequences:
                progress = Progress(assembler, arrived, queued=now)
                generation.choices.append(progress)
                self._live[sequence.seq_id] = _Live(generation, index, progress)
        self.pool.add(sequence for request in admitted for sequence in request.sequences)
        return generation

    def abort(self, generation: Generation) -> None:
        """Harmless if it is over."""
        generation.fail("The request was aborted.")
        unfinished = (
            seq_id for assembler in generation.assemblers for seq_id in assembler.unfinished_seq_ids()
        )
        if seq_ids := [seq_id for seq_id in unfinished if seq_id in self._live]:
            self.pool.abort(seq_ids)
            for seq_id in seq_ids:
                self._end(seq_id, "abort")

    def check_alive(self) -> None:
        if self._closed_because:
            raise EngineError(self._closed_because)
        self.pool.check_alive()

    def close(self, reason: str) -> None:
        """Hang up, which ends the replicas. Unfinished requests fail with `reason`."""
        if self._closed_because:
            return
        self._closed_because = reason
        self.pool.close()
        self.inputs.close()
        for seq_id in list(self._live):
            self.failed(seq_id, EngineError(reason))

    def admitted(self, seq_id: int, replica: int, when: float) -> None:
        self._live[seq_id].progress.admit(replica, when)

    def stepped(self, step: StepReport) -> None:
        now = time.monotonic()
        for update in step.updates:
            if live := self._live.get(update.seq_id):
                self._take_update(live, update, now)
        if self.observer:
            self.observer.stepped(step)

    def moved(self, seq_id: int) -> None:
        self._live[seq_id].progress.moves.append(time.monotonic())

    def failed(self, seq_id: int, error: EngineError) -> None:
        generation = self._live[seq_id].generation
        generation.fail(str(error), type(error))
        self._end(seq_id, "error")
        if isinstance(error, FatalRequestError):  # before its other choices are sent to the next replica
            self.abort(generation)

    def _take_update(self, live: _Live, update: SequenceUpdate, now: float) -> None:
        delta = live.progress.answers.absorb(update)
        assert delta is not None
        if self.observer:
            self.observer.advanced(live.progress, len(delta.token_ids), now)
        live.progress.advance(len(delta.token_ids), now)
        if update.error == NOT_FINITE:
            which = f"Input {live.prompt_index}: " if len(live.generation.assemblers) > 1 else ""
            live.generation.fail(which + NOT_FINITE, NonFiniteError)
        elif update.error:
            live.generation.fail(update.error, RequestError)
        else:
            live.generation.grew(live.prompt_index)
        if delta.finish_reason:
            if update.finish_reason is None:  # a stop string, which the core does not see
                self.pool.abort([update.seq_id])
            self._end(update.seq_id, delta.finish_reason)

    def _end(self, seq_id: int, reason: str) -> None:
        progress = self._live.pop(seq_id).progress
        if self.observer:
            self.observer.ended(progress, reason)

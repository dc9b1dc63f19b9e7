"""The server's end of an engine process: requests in, deltas out, and a watch on its health."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from jumar.config.deadlines import TIME_TO_BLAME, call_deadline, step_deadline
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.engine.assembly import OutputAssembler
from jumar.engine.channel import (
    Abort,
    Add,
    AskGraphs,
    Command,
    Failed,
    FrameReader,
    Graphs,
    Ready,
    Step,
    frame,
)
from jumar.engine.generation import Generation
from jumar.engine.inputs import CheckedRequest, InputProcessor
from jumar.engine.messages import SequenceUpdate
from jumar.engine.observer import Observer, Progress
from jumar.engine.process import EngineProcess
from jumar.errors import EngineError, JumarError, RequestError
from jumar.loading.tokenizer import Tokenizer
from jumar.logs import log

_READ_BYTES = 2**16


@dataclass(slots=True)
class _Live:
    generation: Generation
    prompt_index: int
    progress: Progress


class EngineClient:
    """Used from one event loop, once `start` has returned. When the engine is lost, calls raise `EngineError`."""

    def __init__(
        self, process: EngineProcess, options: EngineOptions, model: ModelConfig, tokenizer: Tokenizer | None
    ) -> None:
        self.options = options
        self.model = model
        self.tokenizer = tokenizer
        self.observer: Observer | None = None
        self.failure: str | None = None
        self.last_graph_report: dict[str, Any] = {}
        self._process = process
        self._step_deadline = step_deadline()
        self._call_deadline = call_deadline()
        self._live: dict[int, _Live] = {}
        self._stepping = False
        """Stays true after an abort, until the engine has reported again."""
        self._graphs_arrived: asyncio.Event | None = None
        """While a report is being asked for. Callers share it, so they cost the engine one call a step."""
        self._silent_since = 0.0

    async def start(self) -> None:
        """Wait until the engine has loaded, or raise what kept it from that."""
        self._reader, self._writer = await asyncio.open_connection(sock=self._process.channel)
        self._frames = FrameReader()
        first, *_ = await self._receive()
        if isinstance(first, Failed):
            raise first.error
        assert isinstance(first, Ready)
        self.capacity = first.capacity
        self.inputs = InputProcessor(self.options, self.model, self.tokenizer, self.capacity.max_model_len)
        self._tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._watch())]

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
        self._send(Add([sequence for request in admitted for sequence in request.sequences]))
        self._stepping = True
        now = time.monotonic()
        for index, assembler in enumerate(generation.assemblers):
            for sequence in assembler.request.sequences:
                progress = Progress(assembler, arrived, queued=now)
                self._live[sequence.seq_id] = _Live(generation, index, progress)
        return generation

    def abort(self, generation: Generation) -> None:
        """Harmless if it is over."""
        generation.fail("The request was aborted.")
        unfinished = (
            seq_id for assembler in generation.assemblers for seq_id in assembler.unfinished_seq_ids()
        )
        if seq_ids := [seq_id for seq_id in unfinished if seq_id in self._live]:
            self._send(Abort(seq_ids))
            for seq_id in seq_ids:
                self._end(seq_id, "abort")

    async def graph_report(self, timeout: float | None = None) -> dict[str, Any]:
        self.check_alive()
        if self._graphs_arrived is None:
            self._send(AskGraphs())
            self._graphs_arrived = asyncio.Event()
        timeout = timeout or self._call_deadline
        try:
            await asyncio.wait_for(self._graphs_arrived.wait(), timeout)
        except asyncio.TimeoutError:
            raise EngineError(f"The engine did not answer within {timeout:g} s (VLLM_RPC_TIMEOUT).") from None
        self.check_alive()
        return self.last_graph_report

    def check_alive(self) -> None:
        if self.failure:
            raise EngineError(self.failure)

    async def check_health(self) -> None:
        """A step may be long, so it has its own deadline. An idle engine, workers included, must answer now."""
        self.check_alive()
        if not self._stepping:
            await self.graph_report()

    def close(self, reason: str) -> None:
        """Hang up, which ends the engine. Unfinished requests fail with `reason`."""
        if self.failure:
            return
        self.failure = reason
        self._writer.transport.abort()
        self.inputs.close()
        for task in self._tasks:
            task.cancel()
        for seq_id, live in list(self._live.items()):
            live.generation.fail(reason)
            self._end(seq_id, "error")
        if self._graphs_arrived:
            self._graphs_arrived.set()

    def _send(self, command: Command) -> None:
        if not self._owes_a_report():
            self._silent_since = time.monotonic()
        self._writer.write(frame(command))

    def _owes_a_report(self) -> bool:
        return self._stepping or self._graphs_arrived is not None

    async def _receive(self) -> list[Any]:
        """At least one report."""
        with suppress(ConnectionError):
            while data := await self._reader.read(_READ_BYTES):
                self._silent_since = time.monotonic()
                if reports := self._frames.feed(data):
                    return reports
        fate = await asyncio.to_thread(self._process.fate)
        return [Failed(EngineError(f"the engine's process {fate}"))]

    async def _listen(self) -> None:
        try:
            while True:
                for report in await self._receive():
                    self._take(report)
        except JumarError as error:
            self._lose(str(error))
        except Exception as error:  # with nobody listening, every request would wait until the deadline
            log.exception("cannot read the engine's reports")
            self._lose(f"reading its reports raised {type(error).__name__}; see the server's log")

    async def _watch(self) -> None:
        # An engine with several ranks keeps the same deadline, and gets the time to name the one that hangs.
        patience = self._step_deadline + 2 * TIME_TO_BLAME * (self.options.tensor_parallel_size > 1)
        while not (self._owes_a_report() and time.monotonic() > self._silent_since + patience):
            await asyncio.sleep(min(self._step_deadline / 4, 1))
        self._lose(f"it was silent for {self._step_deadline:g} s (VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS)")

    def _lose(self, cause: str) -> None:
        log.error("the engine has stopped: %s", cause)
        # Later lines are a traceback, which is for the log and not for clients.
        headline = cause.partition("\n")[0].rstrip(".:")
        self.close(f"The engine has stopped: {headline}. Restart the server.")
        asyncio.get_running_loop().run_in_executor(None, self._process.stop)

    def _take(self, report: Step | Graphs | Failed) -> None:
        match report:
            case Step():
                self._take_step(report)
            case Graphs():
                assert self._graphs_arrived
                self.last_graph_report = report.report
                self._graphs_arrived.set()
                self._graphs_arrived = None
            case Failed():
                raise report.error

    def _take_step(self, step: Step) -> None:
        now = time.monotonic()
        for seq_id in step.admitted:
            if (live := self._live.get(seq_id)) and live.progress.scheduled is None:
                live.progress.scheduled = step.started
        for update in step.updates:
            if live := self._live.get(update.seq_id):
                self._take_update(live, update, now)
        self._stepping = bool(self._live or step.stats.running or step.stats.waiting)
        if self.observer:
            self.observer.stepped(step)

    def _take_update(self, live: _Live, update: SequenceUpdate, now: float) -> None:
        delta = live.progress.answers.absorb(update)
        assert delta is not None
        if self.observer:
            self.observer.advanced(live.progress, len(delta.token_ids), now)
        live.progress.advance(len(delta.token_ids), now)
        if update.error:
            live.generation.fail(update.error, RequestError)
        else:
            live.generation.grew(live.prompt_index)
        if delta.finish_reason:
            if update.finish_reason is None:  # a stop string, which the core does not see
                self._send(Abort([update.seq_id]))
            self._end(update.seq_id, delta.finish_reason)

    def _end(self, seq_id: int, reason: str) -> None:
        progress = self._live.pop(seq_id).progress
        if self.observer:
            self.observer.ended(progress, reason)

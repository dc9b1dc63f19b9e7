"""The front end's side of one replica: its channel, a watch on its health, and a new process when it is lost."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from jumar.config.deadlines import COLLECTIVE_GRACE, load_deadline, step_deadline
from jumar.engine.messages import EngineStats
from jumar.errors import EngineError, JumarError
from jumar.forks import close_after_fork
from jumar.logs import log
from jumar.replicas.channel import (
    Add,
    Admitted,
    Alone,
    AskGraphs,
    Command,
    Failed,
    FrameReader,
    Graphs,
    Ready,
    StepReport,
    frame,
)
from jumar.replicas.process import CLOSING_SECONDS, EngineProcesses
from jumar.replicas.quarantine import Loss
from jumar.replicas.totals import NO_STATS, after_restart, counters_only, total_stats

_READ_BYTES = 2**16
_TICK_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 30
_PROBATION_SECONDS = 60


class ReplicaListener(Protocol):
    def joined(self, replica: "Replica") -> None: ...

    def reported(self, replica: "Replica", report: Admitted | StepReport) -> None: ...

    def proved(self) -> None:
        """A replica has delivered something or stayed up for a while, so starting it was not in vain."""

    def lost(self, replica: "Replica", loss: Loss) -> None: ...


class Replica:
    def __init__(self, index: int, processes: EngineProcesses, keeper: ReplicaListener) -> None:
        self.index = index
        self.name = f"replica {index}" if processes.options.data_parallel_size > 1 else "the engine"
        self.up = False
        self.restarts = 0
        self.stepping = False
        """Stays true after an abort, until the engine has reported again."""
        self.graphs: dict[str, Any] = {}
        """The latest report, with the steps of earlier processes counted in."""
        self.trouble = ""
        """Why it was last lost, or last failed to start."""
        self._processes = processes
        self._keeper = keeper
        self._step_deadline = step_deadline()
        self._load_deadline = load_deadline()
        self._past_stats = self._stats = NO_STATS
        self._past_graphs: dict[str, Any] = {}
        self._failures = 0  # since it last proved itself
        self._streams: list[asyncio.StreamWriter] = []  # they close with these
        self._supervisor: asyncio.Task[None] | None = None
        self._graphs_arrived: asyncio.Future[bool] | None = None
        self._silence = 0.0

    async def start(self) -> None:
        """Wait until the first process has loaded, or raise what kept it from that."""
        await self._connect()
        self._supervisor = asyncio.create_task(self._supervise())
        self._keeper.joined(self)

    @property
    def stats(self) -> EngineStats:
        return total_stats([self._past_stats, self._stats])

    @property
    def unresponsive(self) -> bool:
        """It is idle, and yet has let a question wait."""
        return not self.stepping and self._silence > _TICK_SECONDS

    def send(self, command: Command) -> None:
        assert self.up
        if isinstance(command, Add):
            self._adds += 1
            self.stepping = True
        if not self._writer.is_closing():  # if it is, the loss is about to be reported
            self._writer.write(frame(command))

    def ask_graphs(self) -> "asyncio.Future[bool]":
        """Done when `graphs` is fresh, or with False if it is lost first. Callers share one question."""
        if self._graphs_arrived is None:
            self.send(AskGraphs())
            self._graphs_arrived = asyncio.get_running_loop().create_future()
        return self._graphs_arrived

    def close(self) -> None:
        """Hang up, which ends the engine."""
        if self._supervisor:
            self._supervisor.cancel()
        self._hang_up()

    async def _connect(self) -> None:
        channel = self._processes[self.index].channel
        self._reader, inbound = await asyncio.open_connection(sock=channel)
        self._streams = [inbound]
        self._frames = FrameReader()
        self._stalled = False
        (first,) = await self._receive()
        if isinstance(first, Failed):
            raise first.error
        assert isinstance(first, Ready)
        # A failed write closes its transport. Were that the reader's, a dead engine's last words would be lost.
        outbound = channel.dup()
        close_after_fork(outbound)
        _, self._writer = await asyncio.open_connection(sock=outbound)
        self._writer.transport.pause_reading()  # type: ignore[attr-defined]
        self._streams.append(self._writer)
        self.capacity = first.capacity
        self._stats = replace(NO_STATS, total_blocks=first.capacity.num_blocks)
        self.graphs = after_restart(first.graphs, self._past_graphs)
        self._adds, self._silence = 0, 0.0
        self._alone: int | None = None
        self.up = True

    def _hang_up(self) -> None:
        self.up = self.stepping = False
        self._past_stats, self._stats = counters_only(self.stats), NO_STATS
        self._past_graphs = self.graphs
        self._disconnect()
        self._answer_askers(False)

    def _disconnect(self) -> None:
        while self._streams:
            self._streams.pop().transport.abort()

    async def _supervise(self) -> None:
        while True:
            failure = await self._listen()
            log.error("%s has stopped: %s", self.name, failure.error)
            self._note(failure.error)
            self._hang_up()
            self._keeper.lost(self, Loss(self.trouble, failure.stalled, self._alone))
            started, context = time.monotonic(), self.capacity.max_model_len
            await self._restart(grace=0 if self._stalled else CLOSING_SECONDS)
            self.restarts += 1
            log.info("%s is back after %.1f s", self.name, time.monotonic() - started)
            if (shorter := self.capacity.max_model_len) < context:
                log.warning("%s now has memory for a context of only %s tokens", self.name, f"{shorter:,}")
            self._keeper.joined(self)

    async def _restart(self, grace: float) -> None:
        """Tries for ever: the memory or the host that is missing now may come back."""
        while True:
            await asyncio.to_thread(self._processes[self.index].stop, grace)
            await asyncio.sleep(pause_before_restart(self._failures))
            self._failures += 1
            try:
                self._processes.start(self.index)
                return await asyncio.wait_for(self._connect(), self._load_deadline)
            except asyncio.TimeoutError:
                cause = f"it was not ready within {self._load_deadline:g} s (JUMAR_LOAD_TIMEOUT_SECONDS)"
            except (JumarError, OSError) as error:
                cause = str(error)
            except Exception as error:  # nobody else would try again
                log.exception("cannot start %s", self.name)
                cause = f"starting it raised {type(error).__name__}; see the log"
            log.error("%s could not be restarted: %s", self.name, cause)
            self._note(cause)
            self._hang_up()

    def _note(self, trouble: object) -> None:
        # Later lines are a traceback, which is for the log and not for clients.
        self.trouble = str(trouble).partition("\n")[0].rstrip(".:")

    async def _listen(self) -> Failed:
        watch = asyncio.create_task(self._watch())
        try:
            while True:
                for report in await self._receive():
                    if isinstance(report, Failed):
                        return report
                    self._take(report)
        except Exception as error:  # with nobody listening, every request would wait for ever
            log.exception("cannot read the reports of %s", self.name)
            return Failed(EngineError(f"reading its reports raised {type(error).__name__}; see the log"))
        finally:
            watch.cancel()

    async def _receive(self) -> list[Any]:
        """At least one report."""
        with suppress(ConnectionError):
            while data := await self._reader.read(_READ_BYTES):
                self._silence = 0.0
                if reports := self._frames.feed(data):
                    return reports
        if self._stalled:
            cause = f"it was silent for {self._step_deadline:g} s (VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS)"
            return [Failed(EngineError(cause), stalled=True)]
        fate = await asyncio.to_thread(self._processes[self.index].fate)
        return [Failed(EngineError(f"the engine's process {fate}"))]

    async def _watch(self) -> None:
        """Counts ticks, not the clock, so that a pause of this process is not taken for the engine's."""
        # An engine with several ranks keeps the same deadline, and gets the time to name the one that hangs.
        patience = self._step_deadline + 2 * COLLECTIVE_GRACE * (self._processes.options.ranks > 1)
        tick, age = min(self._step_deadline / 4, _TICK_SECONDS), 0.0
        while self._silence <= patience:
            await asyncio.sleep(tick)
            age += tick
            if age >= _PROBATION_SECONDS:
                self._prove()
            if self.stepping or self._graphs_arrived:
                self._silence += tick
            else:
                self.ask_graphs()  # which reaches every worker, so a loss is found before a request meets it
        self._stalled = True
        self._disconnect()

    def _take(self, report: StepReport | Admitted | Alone | Graphs) -> None:
        match report:
            case StepReport(stats=stats):
                self._stats = stats
                self.stepping = bool(report.adds < self._adds or stats.running or stats.waiting)
                if report.updates:
                    self._prove()
                self._keeper.reported(self, report)
            case Admitted():
                self._keeper.reported(self, report)
            case Alone(seq_id):
                self._alone = seq_id
            case Graphs():
                self.graphs = after_restart(report.report, self._past_graphs)
                self._answer_askers(True)

    def _prove(self) -> None:
        self._failures = 0
        self._keeper.proved()

    def _answer_askers(self, answered: bool) -> None:
        if self._graphs_arrived:
            self._graphs_arrived.set_result(answered)
            self._graphs_arrived = None


def pause_before_restart(failures: int) -> float:
    """None at first, then 1, 2, 4 and so on seconds."""
    return min(2 ** min(failures, 10) // 2, _LONGEST_PAUSE_SECONDS)

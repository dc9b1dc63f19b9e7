"""Keeps one replica running, from the front end."""

import asyncio
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from jumar.config.environment import COLLECTIVE_GRACE, load_deadline, step_deadline
from jumar.engine.messages import EngineStats
from jumar.errors import EngineError, JumarError
from jumar.forks import close_after_fork
from jumar.logs import log
from jumar.replicas.adapters import SentAdapters
from jumar.replicas.channel import (
    READ_BYTES,
    Add,
    Admitted,
    Alone,
    Command,
    Control,
    ControlResult,
    Failed,
    FrameReader,
    Ready,
    StepReport,
    frame_in_pieces,
)
from jumar.replicas.process import CLOSING_SECONDS, EngineProcesses
from jumar.replicas.quarantine import Loss
from jumar.replicas.totals import NO_STATS, after_restart, counters_only, total_stats

_TICK_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 30
_PROBATION_SECONDS = 60

_Reply = asyncio.Future[ControlResult | None]
"""The result of a control call, or None if the replica was lost first."""


class Owner(Protocol):
    """Whom a replica tells what becomes of it: the pool."""

    def joined(self, replica: "Replica") -> None: ...

    def reported(self, replica: "Replica", report: Admitted | StepReport) -> None: ...

    def lost(self, replica: "Replica", loss: Loss) -> None: ...

    def end_outage(self) -> None: ...


class Replica:
    """The front end's side of one replica: its channel, a watchdog, and a new process when it is lost."""

    def __init__(self, index: int, processes: EngineProcesses, owner: Owner) -> None:
        self.index = index
        self.name = f"replica {index}" if processes.options.data_parallel_size > 1 else "the engine"
        self.up = False
        self.restarts = 0
        self.stepping = False
        """Whether it has work. Stays true after an abort, until the engine has reported again."""
        self.graphs: dict[str, Any] = {}
        """The latest report, with the steps of earlier processes counted in."""
        self.trouble = ""
        """Why it was last lost, or last failed to start."""
        self._processes = processes
        self._owner = owner
        self._step_deadline = step_deadline()
        self._load_deadline = load_deadline()
        self._past_stats = self._stats = NO_STATS
        self._past_graphs: dict[str, Any] = {}
        self._failures = 0  # restarts since it was last stable
        self._streams: list[asyncio.StreamWriter] = []  # closing these closes the channel
        self._supervisor: asyncio.Task[None] | None = None
        self._sender: asyncio.Task[None] | None = None
        self._calls: deque[tuple[str, _Reply]] = deque()  # control calls that await their results
        self._silence = 0.0

    async def start(self) -> None:
        """Wait until the first process has loaded, or raise what kept it from that."""
        await self._connect()
        self._supervisor = asyncio.create_task(self._supervise())
        self._owner.joined(self)

    @property
    def stats(self) -> EngineStats:
        return total_stats([self._past_stats, self._stats])

    @property
    def unresponsive(self) -> bool:
        """Whether it is idle, and yet has not answered a control call."""
        return not self.stepping and self._silence > _TICK_SECONDS

    def send(self, command: Command) -> None:
        assert self.up
        if isinstance(command, Add):
            self._adds += 1
            self.stepping = True
            command = replace(command, sequences=list(map(self._adapters.shorten, command.sequences)))
        for piece in frame_in_pieces(command):
            self._outbox.put_nowait(piece)

    def control(self, name: str, *args: Any) -> _Reply:
        """Send a control call. Graph reports are also the heartbeat, so their callers share a pending one."""
        for pending, reply in self._calls:
            if pending == name == "graph_report":
                return reply
        self.send(Control(name, args))
        reply = asyncio.get_running_loop().create_future()
        self._calls.append((name, reply))
        return reply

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
        # A failed write closes its transport. Were that the reader's, a dead engine's last report would be lost.
        outbound = channel.dup()
        close_after_fork(outbound)
        _, writer = await asyncio.open_connection(sock=outbound)
        writer.transport.pause_reading()  # type: ignore[attr-defined]
        self._streams.append(writer)
        self._outbox: asyncio.Queue[memoryview] = asyncio.Queue()
        self._sender = asyncio.create_task(self._send_pieces(writer))
        self.capacity = first.capacity
        self._stats = replace(NO_STATS, total_blocks=first.capacity.num_blocks)
        self.graphs = after_restart(first.graphs, self._past_graphs)
        self._adds, self._silence = 0, 0.0
        self._adapters = SentAdapters(self._processes.options.host_loras)
        self._alone: int | None = None
        self.up = True

    def _hang_up(self) -> None:
        self.up = self.stepping = False
        self._past_stats, self._stats = counters_only(self.stats), NO_STATS
        self._past_graphs = self.graphs
        self._disconnect()
        while self._calls:
            self._calls.popleft()[1].set_result(None)

    async def _send_pieces(self, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):  # the reader reports the loss
            while True:
                writer.write(await self._outbox.get())
                await writer.drain()

    def _disconnect(self) -> None:
        if self._sender:
            self._sender.cancel()
        while self._streams:
            self._streams.pop().transport.abort()

    async def _supervise(self) -> None:
        while True:
            failure = await self._listen()
            log.error("%s has stopped: %s", self.name, failure.error)
            self._note_trouble(failure.error)
            self._hang_up()
            self._owner.lost(self, Loss(self.trouble, failure.stalled, self._alone))
            started, context = time.monotonic(), self.capacity.max_model_len
            await self._restart(grace=0 if self._stalled else CLOSING_SECONDS)
            self.restarts += 1
            log.info("%s is back after %.1f s", self.name, time.monotonic() - started)
            if (shorter := self.capacity.max_model_len) < context:
                log.warning("%s now has memory for a context of only %s tokens", self.name, f"{shorter:,}")
            self._owner.joined(self)

    async def _restart(self, grace: float) -> None:
        """Start processes until one loads, as the memory or the host that is missing now may come back."""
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
            self._note_trouble(cause)
            self._hang_up()

    def _note_trouble(self, trouble: object) -> None:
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
        """Wait for at least one report. The end of the channel gives a `Failed`."""
        with suppress(ConnectionError):
            while data := await self._reader.read(READ_BYTES):
                self._silence = 0.0
                if reports := self._frames.feed(data):
                    return reports
        if self._stalled:
            cause = f"it was silent for {self._step_deadline:g} s (VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS)"
            return [Failed(EngineError(cause), stalled=True)]
        fate = await asyncio.to_thread(self._processes[self.index].fate)
        return [Failed(EngineError(f"the engine's process {fate}"))]

    async def _watch(self) -> None:
        """The watchdog. It counts ticks, so that a pause of this process is not taken for the engine's."""
        # An engine with several ranks keeps the same deadline, and gets the time to name the one that hangs.
        patience = self._step_deadline + 2 * COLLECTIVE_GRACE * (self._processes.options.ranks > 1)
        tick, age = min(self._step_deadline / 4, _TICK_SECONDS), 0.0
        while self._silence <= patience:
            await asyncio.sleep(tick)
            age += tick
            if age >= _PROBATION_SECONDS:
                self._mark_stable()
            if self.stepping or self._calls:
                self._silence += tick
            else:
                # This reaches every worker, so a loss is found before a request meets it.
                self.control("graph_report")
        self._stalled = True
        self._disconnect()

    def _take(self, report: StepReport | Admitted | Alone | ControlResult) -> None:
        match report:
            case StepReport(stats=stats):
                self._stats = stats
                self.stepping = bool(report.adds < self._adds or stats.running or stats.waiting)
                if report.updates:
                    self._mark_stable()
                self._owner.reported(self, report)
            case Admitted():
                self._owner.reported(self, report)
            case Alone(seq_id):
                self._alone = seq_id
            case ControlResult(value, refusal):
                name, reply = self._calls.popleft()
                if name == "graph_report" and not refusal:
                    self.graphs = after_restart(value, self._past_graphs)
                reply.set_result(report)

    def _mark_stable(self) -> None:
        """It has delivered a token or stayed up for a while, so it is in no crash loop."""
        self._failures = 0
        self._owner.end_outage()


def pause_before_restart(failures: int) -> float:
    """The backoff: none at first, then 1, 2, 4 and so on seconds."""
    return min(2 ** min(failures, 10) // 2, _LONGEST_PAUSE_SECONDS)

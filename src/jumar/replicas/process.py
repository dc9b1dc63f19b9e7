"""An engine core in a process of its own, where no HTTP or tokenizing can hold up a step."""

import logging
import os
import signal
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection

from jumar import errors
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.engine.core import EngineCore, make_core
from jumar.errors import EngineError, JumarError, StallError
from jumar.executor.startup import (
    check_room_for_replicas,
    describe_replicas,
    prepare_replicas,
    start_executor,
)
from jumar.forks import close_after_fork
from jumar.loading.hub import ModelSource
from jumar.logs import log
from jumar.models.registry import ModelRegistry
from jumar.processes import Child
from jumar.replicas.adapters import SentAdapters
from jumar.replicas.channel import (
    READ_BYTES,
    Abort,
    Add,
    Command,
    Control,
    ControlResult,
    Failed,
    FrameReader,
    Ready,
    Report,
    StepReport,
    frame,
)
from jumar.replicas.isolation import IsolatingExecutor
from jumar.steps import StepPlan

CLOSING_SECONDS = 2.0
"""The time that a healthy engine is given to close its workers."""


@dataclass(frozen=True)
class _StartSettings:
    """Fixed at the first start, so that a restart loads the same revision of the model on the same devices."""

    options: EngineOptions
    model: ModelConfig
    source: ModelSource
    models: Mapping[str, str | type]
    folder: str
    environment: Mapping[str, str]


class EngineProcess:
    """One engine's child process. It starts loading at once, and `channel` then brings `Ready` or `Failed`."""

    def __init__(self, settings: _StartSettings, replica: int, restart: bool) -> None:
        self._child = Child(partial(_main, settings, replica, restart))
        self.channel = _as_socket(self._child.connection)
        close_after_fork(self.channel)

    def fate(self) -> str:
        return self._child.fate()

    def stop(self, grace: float = 0) -> None:
        """An engine whose channel has closed gets `grace` seconds to close its workers."""
        self._child.stop(grace)


class EngineProcesses:
    """The latest process of each replica. None is started elsewhere, so `stop` leaves none behind."""

    def __init__(self, options: EngineOptions, model: ModelConfig, source: ModelSource) -> None:
        check_room_for_replicas(options)
        self.options = options
        # The overrides are already in `model`, and a function among them might not reach a child.
        portable = replace(options, hf_overrides=None)
        environment = os.environ | prepare_replicas(options)
        self._settings = _StartSettings(
            portable, model, source, ModelRegistry.registrations(), os.getcwd(), environment
        )
        self._latest: dict[int, EngineProcess] = {}
        if options.data_parallel_size > 1:
            log.info("%s", describe_replicas(options))
        try:
            for replica in range(options.data_parallel_size):
                self.start(replica)
        except BaseException:
            self.stop()
            raise

    def __getitem__(self, replica: int) -> EngineProcess:
        return self._latest[replica]

    def start(self, replica: int) -> None:
        """Start a process for the replica, whose earlier one must have been stopped."""
        self._latest[replica] = EngineProcess(self._settings, replica, restart=replica in self._latest)

    def stop(self, grace: float = 0) -> None:
        deadline = time.monotonic() + grace
        for process in self._latest.values():
            process.channel.close()
        for process in self._latest.values():
            process.stop(max(deadline - time.monotonic(), 0))


def _as_socket(connection: Connection) -> socket.socket:
    with connection:
        return socket.socket(fileno=os.dup(connection.fileno()))


def _main(settings: _StartSettings, replica: int, restart: bool, connection: Connection) -> None:
    # A service manager signals every process of the service, and the server needs this one to drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    channel = _as_socket(connection)
    channel.setblocking(True)
    options, model = settings.options, settings.model
    if options.data_parallel_size > 1:
        log.addFilter(partial(_name_replica, replica))
    os.environ.clear()
    os.environ.update(settings.environment)
    with suppress(OSError):
        os.chdir(settings.folder)
    try:
        for architecture, target in settings.models.items():
            ModelRegistry.register_model(architecture, target)
        executor = start_executor(options, model, settings.source, replica, restart)
        isolation = IsolatingExecutor(executor, partial(_send, channel))
        with closing(make_core(isolation, options, model)) as core:
            _send(channel, Ready(core.capacity, core.control("graph_report")))
            _EngineLoop(core, isolation, channel, SentAdapters(options.host_loras)).run()
    except _FrontEndGone:
        pass
    except JumarError as error:
        channel.sendall(frame(Failed(_as_public(error), isinstance(error, StallError))))
    except Exception as error:
        log.exception("the engine failed")
        summary = f"an unexpected {type(error).__name__} in the engine, whose traceback is in the log"
        channel.sendall(frame(Failed(EngineError(summary))))


def _name_replica(replica: int, record: logging.LogRecord) -> bool:
    record.msg = f"replica {replica}: {record.msg}"
    return True


def _as_public(error: JumarError) -> JumarError:
    """As a class of `errors`: unpickling a subclass would import its module, and perhaps torch, into the server."""
    if isinstance(error, StallError):
        return EngineError(str(error))
    return next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)(str(error))


class _FrontEndGone(Exception):
    pass


def _send(channel: socket.socket, report: Report) -> None:
    try:
        channel.sendall(frame(report))
    except ConnectionError:
        raise _FrontEndGone from None


class _EngineLoop:
    """Takes the commands that have arrived, runs one step and reports it, until the front end hangs up."""

    def __init__(
        self, core: EngineCore, isolation: IsolatingExecutor, channel: socket.socket, adapters: SentAdapters
    ) -> None:
        self._core = core
        self._adapters = adapters
        self._isolation = isolation
        self._channel = channel
        self._reader = FrameReader()
        self._adds = 0

    def run(self) -> None:
        while True:
            for command in self._commands(wait=not self._core.has_work()):
                self._execute(command)
            _send(self._channel, self._step())

    def _commands(self, wait: bool) -> Iterator[Command]:
        flags = 0 if wait else socket.MSG_DONTWAIT
        while True:
            try:
                data = self._channel.recv(READ_BYTES, flags)
            except BlockingIOError:
                return
            except ConnectionError:
                data = b""
            if not data:
                raise _FrontEndGone
            for command in self._reader.feed(data):
                flags = socket.MSG_DONTWAIT
                yield command

    def _execute(self, command: Command) -> None:
        match command:
            case Add(sequences):
                self._adds += 1
                self._isolation.note(command)
                for sequence in sequences:
                    self._core.add(self._adapters.restore(sequence))
            case Abort(seq_ids):
                self._core.abort(seq_ids)
                self._isolation.forget(seq_ids)
            case Control(name, args):
                try:
                    result = ControlResult(self._core.control(name, *args))
                except (errors.ConfigError, errors.RequestError) as refusal:
                    result = ControlResult(None, _as_public(refusal))
                _send(self._channel, result)

    def _step(self) -> StepReport:
        plans: list[StepPlan] = []
        updates = self._core.step(on_plan=plans.append)
        self._isolation.forget(update.seq_id for update in updates if update.finish_reason)
        tokens_run = sum(chunk.count for plan in plans for chunk in plan.chunks)
        return StepReport(self._adds, tokens_run, updates, self._core.stats())

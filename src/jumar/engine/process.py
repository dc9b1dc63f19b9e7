"""An engine core in a process of its own, where no HTTP or tokenizing can hold up a step."""

import os
import signal
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import partial
from multiprocessing.connection import Connection

from jumar import errors
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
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
from jumar.engine.core import EngineCore
from jumar.engine.startup import model_source, start_core
from jumar.errors import EngineError, JumarError
from jumar.logs import log
from jumar.models.registry import ModelRegistry
from jumar.processes import Child
from jumar.steps import StepPlan

_READ_BYTES = 2**16


class EngineProcess:
    """Starts loading at once. `channel` then brings `Ready` or `Failed`."""

    def __init__(self, options: EngineOptions, model: ModelConfig) -> None:
        self._child = Child(partial(_main, options, model, ModelRegistry.registrations()))
        self.channel = _as_socket(self._child.connection)

    def fate(self) -> str:
        return self._child.fate()

    def stop(self, grace: float = 0) -> None:
        """An engine whose channel has closed gets `grace` seconds to close its workers."""
        self._child.stop(grace)


def _as_socket(connection: Connection) -> socket.socket:
    with connection:
        return socket.socket(fileno=os.dup(connection.fileno()))


def _main(
    options: EngineOptions, model: ModelConfig, models: Mapping[str, str | type], connection: Connection
) -> None:
    # A service manager signals every process of the service, and the server needs this one to drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    channel = _as_socket(connection)
    try:
        for architecture, target in models.items():
            ModelRegistry.register_model(architecture, target)
        with closing(start_core(options, model, model_source(options))) as core:
            channel.sendall(frame(Ready(core.capacity)))
            _Loop(core, channel).run()
    except _ServerGone:
        pass
    except JumarError as error:
        channel.sendall(frame(Failed(_as_public(error))))
    except Exception as error:
        log.exception("the engine failed")
        summary = f"an unexpected {type(error).__name__} in the engine, whose traceback is in the log"
        channel.sendall(frame(Failed(EngineError(summary))))


def _as_public(error: JumarError) -> JumarError:
    """Unpickling a subclass would import its module, and perhaps torch, into the server."""
    return next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)(str(error))


class _ServerGone(Exception):
    pass


class _Loop:
    def __init__(self, core: EngineCore, channel: socket.socket) -> None:
        self._core = core
        self._channel = channel
        self._reader = FrameReader()

    def run(self) -> None:
        while True:
            for command in self._commands(wait=not self._core.has_work()):
                self._obey(command)
            self._send(self._step())

    def _commands(self, wait: bool) -> Iterator[Command]:
        flags = 0 if wait else socket.MSG_DONTWAIT
        while True:
            try:
                data = self._channel.recv(_READ_BYTES, flags)
            except BlockingIOError:
                return
            except ConnectionError:
                data = b""
            if not data:
                raise _ServerGone
            for command in self._reader.feed(data):
                flags = socket.MSG_DONTWAIT
                yield command

    def _obey(self, command: Command) -> None:
        match command:
            case Add(sequences):
                for sequence in sequences:
                    self._core.add(sequence)
            case Abort(seq_ids):
                self._core.abort(seq_ids)
            case AskGraphs():
                self._send(Graphs(self._core.graph_report()))

    def _step(self) -> Step:
        started = time.monotonic()
        plans: list[StepPlan] = []
        updates = self._core.step(on_plan=plans.append)
        admitted = [admission.seq_id for plan in plans for admission in plan.admitted]
        tokens_run = sum(chunk.count for plan in plans for chunk in plan.chunks)
        return Step(started, admitted, tokens_run, updates, self._core.stats())

    def _send(self, report: Graphs | Step) -> None:
        try:
            self._channel.sendall(frame(report))
        except ConnectionError:
            raise _ServerGone from None

"""The ranks of one engine, called as one: inside this process, or each in a child."""

import importlib
import os
import pickle
import tempfile
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue
from types import FrameType
from typing import Any

from jumar.config.environment import COLLECTIVE_GRACE, step_deadline
from jumar.errors import EngineError, JumarError, StallError
from jumar.graph_reports import CaptureFailure
from jumar.models.registry import ModelRegistry
from jumar.ops.group import PeerLost, Rendezvous
from jumar.processes import Child, Peer, limit_reads, send_before
from jumar.worker.spec import WorkerSpec
from jumar.worker.worker import Worker

# `signal` wraps these functions to look each handler up in an enum, which would cost a step tens of microseconds.
signal = importlib.import_module("_signal")


class WorkerLost(EngineError):
    """A worker died or overran its deadline. The whole group has been stopped."""


class WorkerHung(WorkerLost, StallError):
    """A worker overran its deadline."""


class WorkerGroup(ABC):
    @abstractmethod
    def send(self, method: str, *args: Any) -> None:
        """Start a `Worker` method on every rank. Children queue it behind earlier calls."""

    @abstractmethod
    def post(self, method: str, *args: Any) -> None:
        """Run a method that neither answers nor raises, before any later call."""

    @abstractmethod
    def receive(self, timeout: float | None = None, before_latest: int = 0) -> list[Any]:
        """Wait for each rank's result of the latest call, or of one that many before it. Earlier ones are lost."""

    @abstractmethod
    def close(self) -> None: ...

    @property
    def stopped(self) -> bool:
        return False

    def call(self, method: str, *args: Any, timeout: float | None = None) -> list[Any]:
        self.send(method, *args)
        return self.receive(timeout)


class InlineWorker(WorkerGroup):
    """A single worker in this process. A call runs when its result is asked for."""

    def __init__(self, spec: WorkerSpec) -> None:
        self.worker: Worker | None = Worker(spec)

    def send(self, method: str, *args: Any) -> None:
        self._call = method, args

    def post(self, method: str, *args: Any) -> None:
        getattr(self.worker, method)(*args)

    def receive(self, timeout: float | None = None, before_latest: int = 0) -> list[Any]:
        assert not before_latest
        method, args = self._call
        return [getattr(self.worker, method)(*args)]

    def close(self) -> None:
        self.worker = None


def _reading_ahead(connection: Connection) -> Callable[[], Any]:
    """Read calls on a thread, as a pipeline stage gets plans while it works.

    Otherwise the engine could block on sending a long plan, while the stage blocks on sending a long result.
    """
    calls: SimpleQueue[Any] = SimpleQueue()

    def read() -> None:
        try:
            while True:
                calls.put(connection.recv())
        except Exception as error:
            calls.put(error)

    def take() -> Any:
        if isinstance(call := calls.get(), Exception):
            raise call
        return call

    threading.Thread(target=read, daemon=True).start()
    return take


def _worker_name(spec: WorkerSpec, rank: int) -> str:
    stage = rank // spec.options.tensor_parallel_size
    return f"Worker {rank} (pipeline stage {stage})" if spec.stages else f"Worker {rank}"


def _serve(spec: WorkerSpec, rendezvous: Rendezvous, connection: Connection) -> None:
    worker, rank = None, rendezvous.rank
    next_call = _reading_ahead(connection) if spec.stages else connection.recv
    while True:
        number, method, args = next_call()
        try:
            if worker is None:
                ModelRegistry.run_plugins()
                worker = Worker(spec, rendezvous if rendezvous.size > 1 else None)
            reply = getattr(worker, method)(*args)
        except JumarError as error:
            reply = error
        except Exception as error:
            known = spec.backend.recognize(error)
            cause = f" {known.reason}. {known.remedy}" if known else ""
            reply = EngineError(
                f"{_worker_name(spec, rank)} failed in {method}:{cause}\n{traceback.format_exc()}"
            )
        if number is not None:
            connection.send((number, reply))


class HeldInterrupt:
    """Keeps Ctrl-C from cutting a message in two, after which neither side could find the next one.

    Within the block, a first Ctrl-C waits for its end. A second acts at once, in case the block hangs.
    """

    _handler: Callable[[int, FrameType | None], Any] | None = None
    _pressed = 0

    def __enter__(self) -> None:
        if callable(signal.getsignal(signal.SIGINT)):
            try:
                self._handler = signal.signal(signal.SIGINT, self._press)
            except ValueError:  # only the main thread may, and only it is interrupted
                return

    def __exit__(self, *error: object) -> None:
        if self._handler:
            signal.signal(signal.SIGINT, self._handler)
            if self._pressed == 1:
                self._handler(signal.SIGINT, None)

    def _press(self, number: int, frame: FrameType | None) -> None:
        self._pressed += 1
        if self._pressed > 1 and self._handler:
            self._handler(number, frame)


class ChildWorkers(WorkerGroup):
    """One child process for each rank. If one fails, all are stopped, as the others may wait for it for ever."""

    def __init__(self, specs: list[WorkerSpec]) -> None:
        self._timeout = step_deadline()
        self._until_connected = ExitStack()
        self.children: list[Peer] = []
        self._names = [_worker_name(spec, rank) for rank, spec in enumerate(specs)]
        self._number = 0
        self._answers: dict[int, dict[int, Any]] = {}  # by call, then by rank
        self._method = ""
        try:
            place, addresses = self._open_rendezvous()
            for rank, spec in enumerate(specs):
                rendezvous = Rendezvous(rank, len(specs), place, self._timeout, addresses)
                self.children.append(self._start(rank, partial(_serve, spec, rendezvous)))
                limit_reads(self.children[-1].connection, self._timeout)
        except BaseException:
            self.close(grace=0)
            raise

    def _open_rendezvous(self) -> tuple[str | tuple[str, int], tuple[str, ...]]:
        """The `place` and the `addresses` of their `Rendezvous`."""
        folder = self._until_connected.enter_context(tempfile.TemporaryDirectory(prefix="jumar-"))
        return os.path.join(folder, "ranks"), ()

    def _start(self, rank: int, main: Callable[[Connection], None]) -> Peer:
        return Child(main)

    def send(self, method: str, *args: Any) -> None:
        self._number += 1
        self._write(self._number, method, args)

    def post(self, method: str, *args: Any) -> None:
        self._write(None, method, args)

    def _write(self, number: int | None, method: str, args: tuple[Any, ...]) -> None:
        self._check_running()
        self._method = method
        message = pickle.dumps((number, method, args), pickle.HIGHEST_PROTOCOL)
        deadline = self._deadline(self._timeout)
        with HeldInterrupt():
            for rank, child in enumerate(self.children):
                try:
                    send_before(child.connection, message, deadline)
                except TimeoutError:
                    raise self._hung(rank, self._timeout) from None
                except OSError:
                    raise self._lost(f"{self._names[rank]} {child.fate()}") from None
                except BaseException:
                    self.close(grace=0)  # part of a call would put them out of step for good
                    raise

    def receive(self, timeout: float | None = None, before_latest: int = 0) -> list[Any]:
        self._check_running()
        deadline = None if timeout is None else self._deadline(timeout)
        wanted = self._number - before_latest
        # A stage that has answered is still watched: if it dies, rows that it has sent may never arrive.
        ranks = {child.connection: rank for rank, child in enumerate(self.children)}
        self._answers = {number: own for number, own in self._answers.items() if number >= wanted}
        replies = self._answers.setdefault(wanted, {})
        while len(replies) < len(ranks):
            ready = wait(list(ranks), None if deadline is None else max(0, deadline - time.monotonic()))
            if not ready:
                assert timeout is not None
                raise self._hung(min(set(ranks.values()).difference(replies)), timeout)
            for rank in [rank for connection, rank in ranks.items() if connection in ready]:
                number, reply = self._read(rank)
                if number < wanted:
                    continue
                # A rank that reports a lost peer is not at fault, so keep reading.
                if not isinstance(reply, PeerLost) and isinstance(reply, Exception | CaptureFailure):
                    if len(ranks) > 1:
                        self._stop_for(rank)
                    if isinstance(reply, Exception):
                        raise reply
                    if len(ranks) > 1:
                        return [replace(reply, reason=f"on rank {rank}, {reply.reason}")]
                self._answers.setdefault(number, {})[rank] = reply
        by_rank = [replies[rank] for rank in ranks.values()]
        for rank, reply in enumerate(by_rank):
            if isinstance(reply, PeerLost):  # the first, as one stalled stage stalls all later ones
                self._stop_for(rank)
                raise reply
        self._until_connected.close()
        return by_rank

    def _check_running(self) -> None:
        if self.stopped:
            raise EngineError("The engine's workers have stopped. Make a new LLM.")

    def _deadline(self, timeout: float) -> float:
        # Ranks that wait in a collective know who is late, so they get the time to say it.
        return time.monotonic() + timeout + COLLECTIVE_GRACE * (len(self.children) > 1)

    def _read(self, rank: int) -> tuple[int, Any]:
        with HeldInterrupt():
            try:
                message = self.children[rank].connection.recv_bytes()
            except BlockingIOError:
                raise self._hung(rank, self._timeout) from None
            except (EOFError, OSError):
                raise self._lost(f"{self._names[rank]} {self.children[rank].fate()}") from None
            except BaseException:
                self.close(grace=0)  # the rest of this reply would be taken for the next
                raise
        return pickle.loads(message)

    def _stop_for(self, failed: int) -> None:
        """A rank's error may be no more than that another has died, and then the death is what is raised."""
        others = {child.connection: rank for rank, child in enumerate(self.children) if rank != failed}
        time.sleep(0.05)
        for connection, rank in others.items():
            while connection.poll():
                self._read(rank)
        self.close(grace=0)

    @property
    def stopped(self) -> bool:
        return not self.children

    def _hung(self, rank: int, timeout: float) -> WorkerLost:
        return self._lost(f"{self._names[rank]} did not answer within {timeout:g} s", WorkerHung)

    def _lost(self, what: str, error: type[WorkerLost] = WorkerLost) -> WorkerLost:
        self.close(grace=0)
        return error(f"{what} during {self._method}.")

    def close(self, grace: float = 1.0) -> None:
        children, self.children = self.children, []
        for child in children:
            child.connection.close()
        for child in children:
            child.stop(grace)
        self._until_connected.close()

"""The pool behind the blocking interface of an engine core, for `LLM`, which has no event loop."""

import queue
from collections.abc import Callable, Iterable
from typing import Any

from jumar.engine.messages import EngineStats, SequenceRequest, SequenceUpdate
from jumar.errors import ConfigError
from jumar.replicas.channel import Dropped, PoolEvent, StepReport
from jumar.replicas.loop_thread import LoopThread
from jumar.replicas.pool import Pool
from jumar.replicas.process import CLOSING_SECONDS, EngineProcesses
from jumar.replicas.quarantine import FatalRequestError

_WAIT_SECONDS = 0.1  # then the caller gets to see whether it has been closed


class ThreadedPool:
    """Runs the pool on a thread, so that it restarts replicas between calls and Ctrl-C never lands inside it."""

    def __init__(self, processes: EngineProcesses) -> None:
        """Takes the processes over, and waits until they have loaded."""
        self._processes = processes
        try:
            self.pool = Pool(processes, self._enqueue)
        except BaseException:
            processes.stop()
            raise
        self._events: queue.SimpleQueue[PoolEvent] = queue.SimpleQueue()
        self._unsent: list[SequenceRequest] = []
        self._unfinished: set[int] = set()
        self._grace = 0.0
        self._thread = LoopThread(self.pool.close, lambda: processes.stop(self._grace))
        try:
            self._thread.submit(self.pool.start).result()
        except BaseException:
            self.close()
            raise
        self.capacity = self.pool.capacity
        self._grace = CLOSING_SECONDS

    def add(self, request: SequenceRequest) -> None:
        self._unfinished.add(request.seq_id)
        self._unsent.append(request)

    def abort(self, seq_ids: Iterable[int]) -> None:
        aborted = set(seq_ids)
        self._unfinished -= aborted
        self._unsent = [request for request in self._unsent if request.seq_id not in aborted]
        self._thread.post(self.pool.abort, aborted)

    def has_work(self) -> bool:
        return bool(self._unfinished)

    def step(self, on_event: Callable[[PoolEvent], object], /) -> list[SequenceUpdate]:
        """The updates of the next step of any replica, or none if another event came first."""
        if self._unsent:
            requests, self._unsent = self._unsent, []
            self._thread.post(self.pool.add, requests)
        try:
            event = self._events.get(timeout=_WAIT_SECONDS)
        except queue.Empty:
            return []
        match event:
            case StepReport(updates=updates):
                pass
            case Dropped(seq_id, FatalRequestError() as error):  # the rest of the batch goes on
                updates = [SequenceUpdate(seq_id, [], finish_reason="error", error=str(error))]
            case _:
                on_event(event)
                return []
        self._unfinished.difference_update(update.seq_id for update in updates if update.finish_reason)
        return updates

    def stats(self) -> EngineStats:
        return self.pool.stats()

    def control(self, name: str, *args: Any) -> Any:
        if name == "profile":
            raise ConfigError("A profile is of one replica, so leave out data_parallel_size.")
        return self._thread.submit(self.pool.control, name, *args).result()

    def close(self) -> None:
        self._thread.close("this LLM is closed; make a new one")

    def _enqueue(self, event: PoolEvent) -> None:
        if not isinstance(event, StepReport) or event.updates:  # heartbeats would pile up between calls
            self._events.put(event)

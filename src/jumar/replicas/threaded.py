"""A pool for a caller that has no event loop to lend. To `OfflineEngine` it looks like an engine core."""

import asyncio
import queue
import threading
import time
from collections.abc import Coroutine, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from jumar.engine.messages import EngineStats, SequenceRequest, SequenceUpdate
from jumar.errors import ConfigError, EngineError
from jumar.frontend.observer import Progress
from jumar.replicas.channel import StepReport
from jumar.replicas.pool import Pool
from jumar.replicas.process import CLOSING_SECONDS, EngineProcesses
from jumar.replicas.quarantine import FatalRequestError

_Result = TypeVar("_Result")
_WAIT_SECONDS = 0.1  # then the caller gets to see whether it has been closed


class ThreadedPool:
    """The pool has a thread of its own, so it mends itself between calls, and Ctrl-C never lands inside it."""

    def __init__(self, processes: EngineProcesses) -> None:
        """Takes the processes over, and waits until they have loaded."""
        self._processes = processes
        try:
            self.pool = Pool(processes, self)
        except BaseException:
            processes.stop()
            raise
        self.progress: Mapping[int, Progress] = {}
        """Of the sequences whose admissions and moves the caller wants noted."""
        self._news: queue.SimpleQueue[list[SequenceUpdate] | tuple[int, EngineError]] = queue.SimpleQueue()
        self._unsent: list[SequenceRequest] = []
        self._unfinished: set[int] = set()
        self._loop = asyncio.new_event_loop()
        self._closing = self._loop.create_future()
        self._grace = 0.0
        self._thread = threading.Thread(target=self._run, name="jumar-replicas", daemon=True)
        self._thread.start()
        try:
            self._call(self.pool.start())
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
        self._loop.call_soon_threadsafe(self.pool.abort, aborted)

    def has_work(self) -> bool:
        return bool(self._unfinished)

    def step(self) -> list[SequenceUpdate]:
        """The next step of any replica. After an exception the caller must abort its sequences."""
        if self._unsent:
            requests, self._unsent = self._unsent, []
            self._loop.call_soon_threadsafe(self.pool.add, requests)
        try:
            news = self._news.get(timeout=_WAIT_SECONDS)
        except queue.Empty:
            return []
        if isinstance(news, tuple):
            if news[0] in self._unfinished:
                raise EngineError(str(news[1]))
            return []
        self._unfinished.difference_update(update.seq_id for update in news if update.finish_reason)
        return news

    def stats(self) -> EngineStats:
        return self.pool.stats()

    def control(self, name: str, *args: Any) -> Any:
        if name == "profile":
            raise ConfigError("A profile is of one replica, so leave out data_parallel_size.")
        if name == "graph_report":
            return self._call(self.pool.graph_report())
        return self._loop.call_soon_threadsafe(getattr(self.pool, name), *args)

    def close(self) -> None:
        with suppress(RuntimeError):  # the loop has been closed before
            self._loop.call_soon_threadsafe(self._closing.cancel)
        # The garbage collector may drop an `LLM` on any thread.
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def admitted(self, seq_id: int, replica: int, when: float) -> None:
        if progress := self.progress.get(seq_id):
            progress.admit(replica, when)

    def moved(self, seq_id: int) -> None:
        if progress := self.progress.get(seq_id):
            progress.moves.append(time.monotonic())

    def stepped(self, step: StepReport) -> None:
        if step.updates:
            self._news.put(step.updates)

    def failed(self, seq_id: int, error: EngineError) -> None:
        if isinstance(error, FatalRequestError):  # the rest of the batch goes on
            self._news.put([SequenceUpdate(seq_id, [], finish_reason="error", error=str(error))])
        else:
            self._news.put((seq_id, error))

    def _call(self, coroutine: Coroutine[Any, Any, _Result]) -> _Result:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._live())
        finally:
            self._loop.close()
            self._processes.stop(self._grace)

    async def _live(self) -> None:
        await asyncio.wait([self._closing])
        self.pool.close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

"""An event loop on a thread of its own, which runs a pool for callers that have no loop, or have several."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from jumar.errors import EngineError
from jumar.forks import after_fork

_Result = TypeVar("_Result")


class LoopThread:
    """Starts work in the order in which it is given. Every call gets an answer, if only an `EngineError`."""

    def __init__(self, hang_up: Callable[[], object], clean_up: Callable[[], object]) -> None:
        """On closing, the thread calls `hang_up` on the loop, ends the loop, and then calls `clean_up`."""
        self.closed_because: str | None = None
        self._loop = asyncio.new_event_loop()
        self._closing = self._loop.create_future()
        self._lock = threading.RLock()  # a signal handler or the garbage collector may close inside a call
        self._thread = threading.Thread(
            target=self._run, args=(hang_up, clean_up), name="jumar-replicas", daemon=True
        )
        self._thread.start()
        after_fork(self, LoopThread._forked)

    def post(self, function: Callable[..., object], *args: Any) -> None:
        """Call the function on the loop, unless that has closed."""
        if not self.closed_because:
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(function, *args)

    def submit(self, function: Callable[..., Awaitable[_Result]], *args: Any) -> Future[_Result]:
        """Await the function on the loop. Cancelling the future cancels it."""

        async def answer() -> _Result:
            try:
                return await function(*args)
            except asyncio.CancelledError:
                if self.closed_because:  # it is not the caller who is being cancelled
                    raise EngineError(self.closed_because) from None
                raise

        with self._lock:
            if self.closed_because:
                raise EngineError(self.closed_because)
            return asyncio.run_coroutine_threadsafe(answer(), self._loop)

    def close(self, reason: str) -> None:
        with self._lock:
            if not self.closed_because:
                self.closed_because = reason
                self._loop.call_soon_threadsafe(self._closing.cancel)
        # The garbage collector may drop an engine on any thread.
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _forked(self) -> None:
        self._lock = threading.RLock()
        self.closed_because = "this engine belongs to the parent process; make a new one after the fork"

    def _run(self, hang_up: Callable[[], object], clean_up: Callable[[], object]) -> None:
        try:
            self._loop.run_until_complete(self._live(hang_up))
        finally:
            self._loop.close()
            clean_up()

    async def _live(self, hang_up: Callable[[], object]) -> None:
        await asyncio.wait([self._closing])
        hang_up()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

"""Runs a batch's requests through the server's own routes, many at a time and in bounded memory."""

import asyncio
import json
import signal
import sys
from collections import deque
from contextlib import closing
from typing import TYPE_CHECKING

from starlette.types import ASGIApp
from tqdm import tqdm

from jumar.config.server import ServerOptions
from jumar.errors import EngineError
from jumar.frontend.async_engine import AsyncEngine
from jumar.logs import log
from jumar.server.app import create_app
from jumar.server.batch_files import BatchFiles, Line
from jumar.server.bodies import encode
from jumar.server.direct import post
from jumar.server.errors import as_api_error
from jumar.server.served import ServedModel

if TYPE_CHECKING:
    from jumar.frontend.tracing.tracer import Tracer

# Records are written in order. These bound what may run or finish behind a slow request.
WINDOW_FACTOR = 16
WINDOW_BYTES = 2**27
_RETRY_SECONDS = 0.005


async def run_batch(
    engine: AsyncEngine, options: ServerOptions, tracer: "Tracer | None", files: BatchFiles, max_inflight: int
) -> None:
    """Answer what the output lacks. SIGTERM cancels this."""
    task = asyncio.current_task()
    assert task
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    await engine.start()
    try:
        app = create_app(ServedModel(engine, options), tracer)
        every = 0.1 if sys.stderr.isatty() else 10  # seconds; a log file keeps each redrawing
        with tqdm(
            total=files.total,
            initial=files.done,
            desc="Running batch",
            unit="request",
            mininterval=every,
            miniters=1,
        ) as bar:
            await BatchRunner(app, files, max_inflight, bar).run()
    finally:
        engine.close("The batch has ended.")


class BatchRunner:
    def __init__(self, app: ASGIApp, files: BatchFiles, max_inflight: int, bar: tqdm) -> None:  # type: ignore[type-arg]
        self._app = app
        self._files = files
        self._max_inflight = max_inflight
        self._bar = bar
        self._window: deque[asyncio.Task[bytes]] = deque()
        self._running = 0
        self._held_bytes = 0
        """Of the bodies that run, and the records that wait."""
        self._finished = asyncio.Event()
        self._queue_full = asyncio.Lock()
        self._has_warned = False

    async def run(self) -> None:
        try:
            with closing(self._files.unanswered()) as lines:
                for line in lines:
                    while self._is_full():
                        await self._write_finished()
                    self._running += 1
                    self._held_bytes += len(line.body)
                    self._window.append(asyncio.create_task(self._answer(line)))
            while self._window:
                await self._write_finished()
        finally:
            for task in self._window:
                task.cancel()
            await asyncio.gather(*self._window, return_exceptions=True)

    def _is_full(self) -> bool:
        return (
            self._running >= self._max_inflight
            or len(self._window) >= WINDOW_FACTOR * self._max_inflight
            or self._held_bytes >= WINDOW_BYTES
        )

    async def _write_finished(self) -> None:
        """Wait for any request to end, and write the records whose turn has come."""
        await self._finished.wait()
        self._finished.clear()
        while self._window and self._window[0].done():
            record = self._window.popleft().result()
            self._files.append(record)
            self._held_bytes -= len(record)

    async def _answer(self, line: Line) -> bytes:
        try:
            status, body = await self._respond(line)
            if status == 503:  # which is no result of this request, so the next run must repeat it
                raise EngineError(json.loads(body)["error"]["message"])
            if status >= 400 and not self._has_warned:
                self._has_warned = True
                log.warning("line %d has failed with status %d; its record says why", line.number, status)
            record = self._files.record(line, status, body)
            self._held_bytes += len(record) - len(line.body)
            self._bar.update()
            return record
        finally:
            self._running -= 1
            self._finished.set()

    async def _respond(self, line: Line) -> tuple[int, bytes]:
        if line.problem:
            return 400, encode(as_api_error(line.problem).body())
        while (reply := await post(self._app, line.url, line.body))[0] == 429:
            async with self._queue_full:  # they take turns, or retries would use up the event loop
                await asyncio.sleep(_RETRY_SECONDS)
        return reply

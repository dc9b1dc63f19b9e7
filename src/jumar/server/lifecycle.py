"""Runs the server from the engine's start to the end of the drain."""

import asyncio
import ctypes
import gc
import platform
import socket
import sys
import time
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from jumar.config.server import ServerOptions
from jumar.frontend.async_engine import AsyncEngine
from jumar.logs import log
from jumar.server.app import create_app
from jumar.server.listener import BACKLOG, Listener
from jumar.server.served import ServedModel

if TYPE_CHECKING:
    from jumar.frontend.tracing.tracer import Tracer

# Longer than the idle time after which common clients and load balancers drop a connection. If the server
# closed first, it could do so just as a request was being sent.
_KEEP_ALIVE_SECONDS = 75
# How long clients get to read their errors, once the drain has run out.
_FAREWELL_SECONDS = 1.0
_POLL_SECONDS = 0.05
# While a thread reads a large request, the event loop waits this long for the GIL after each system call.
_SWITCH_SECONDS = 0.001
_M_MMAP_THRESHOLD = -3


async def serve(
    engine: AsyncEngine,
    options: ServerOptions,
    listener: Listener,
    started: float,
    tracer: "Tracer | None",
) -> None:
    await engine.start()
    try:
        server = _Server(ServedModel(engine, options), listener, tracer)
        sys.setswitchinterval(_SWITCH_SECONDS)
        _keep_read_buffers_off_the_heap()
        gc.freeze()  # spares every later collection the walk over all that was imported
        log.info("ready in %.1f s at %s", time.perf_counter() - started, listener.url)
        await server.serve([listener.socket])
    finally:
        engine.close("The server has shut down.")


def _keep_read_buffers_off_the_heap() -> None:
    """asyncio allocates 256 KiB for each read, and shrinks it. On glibc's heap, that leaves ever more holes.

    glibc maps blocks of that size only until the first is freed, unless its threshold has been set.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**17)


def _with_read_deadline(seconds: float) -> type[asyncio.Protocol]:
    """uvicorn's protocol, which by itself waits for ever for headers, and for the rest of a refused body.

    The deadline for a body that a route reads is in `bodies.py`, which can still answer with an error.
    """

    class Protocol(AutoHTTPProtocol):  # type: ignore[valid-type, misc]
        _closer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:
            super().connection_made(transport)
            self._set_waiting(True)

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            self._set_waiting(self.cycle is None or self.cycle.response_complete)

        def connection_lost(self, exc: Exception | None) -> None:
            self._set_waiting(False)
            super().connection_lost(exc)

        def _set_waiting(self, waiting: bool) -> None:
            if waiting and not self._closer:
                self._closer = self.loop.call_later(seconds, self.transport.close)
            elif self._closer and not waiting:
                self._closer.cancel()
                self._closer = None

    return Protocol


class _Server(uvicorn.Server):
    """The first SIGTERM or SIGINT begins the drain, and the second ends it."""

    def __init__(self, served: ServedModel, listener: Listener, tracer: "Tracer | None") -> None:
        config = uvicorn.Config(
            create_app(served, tracer),
            http=_with_read_deadline(served.options.read_timeout),
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            log_config=None,
            log_level="error",
            access_log=False,
        )
        config.load()
        config.ssl = listener.tls  # made before the model was loaded, so that a wrong file cost no wait
        super().__init__(config)
        self._served = served
        self._drain_until = 0.0

    async def main_loop(self) -> None:
        if not self._served.options.disable_log_stats:
            self._summaries = asyncio.create_task(self._served.metrics.log_summaries())  # ends with the loop
        await super().main_loop()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        patience = 0 if self.should_exit else self._served.options.shutdown_timeout
        self._drain_until = time.monotonic() + patience
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("shutting down; answers in progress: %d", self._served.engine.unfinished)
        limit = asyncio.create_task(self._limit_drain())
        await super().shutdown(sockets)
        limit.cancel()

    async def _limit_drain(self) -> None:
        while time.monotonic() < self._drain_until:
            await asyncio.sleep(_POLL_SECONDS)
        self._served.engine.close("The server shut down before the answer was complete.")
        await asyncio.sleep(_FAREWELL_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()

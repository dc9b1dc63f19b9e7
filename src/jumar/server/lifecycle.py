"""Runs the server from the engine's start to the end of the drain."""

import asyncio
import gc
import socket
import sys
import time
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn

from jumar.config.server import ServerOptions
from jumar.frontend.async_engine import AsyncEngine
from jumar.logs import log
from jumar.server.app import create_app
from jumar.server.listener import BACKLOG, url_of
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


async def serve(
    engine: AsyncEngine,
    options: ServerOptions,
    listener: socket.socket,
    started: float,
    tracer: "Tracer | None",
) -> None:
    await engine.start()
    try:
        server = _Server(ServedModel(engine, options), tracer)
        sys.setswitchinterval(_SWITCH_SECONDS)
        gc.freeze()  # spares every later collection the walk over all that was imported
        log.info("ready in %.1f s at %s", time.perf_counter() - started, url_of(listener))
        await server.serve([listener])
    finally:
        engine.close("The server has shut down.")


class _Server(uvicorn.Server):
    """The first SIGTERM or SIGINT begins the drain, and the second ends it."""

    def __init__(self, served: ServedModel, tracer: "Tracer | None") -> None:
        config = uvicorn.Config(
            create_app(served, tracer),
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
        super().__init__(config)
        self._served = served
        self._drain_until = 0.0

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

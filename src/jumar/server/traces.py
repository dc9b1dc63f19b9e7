"""Gives each request for the model a span, however it ends."""

import time
from collections.abc import Collection
from typing import TYPE_CHECKING

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jumar.errors import JumarError
from jumar.frontend.async_engine import AsyncGeneration
from jumar.server.errors import as_api_error
from jumar.server.served import TRACED

if TYPE_CHECKING:
    from jumar.frontend.tracing.tracer import Attributes, Tracer


class TraceRequests:
    def __init__(self, app: ASGIApp, tracer: "Tracer", paths: Collection[str], model_name: str) -> None:
        self._app = app
        self._tracer = tracer
        self._paths = paths
        self._model_name = model_name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in self._paths:
            await self._app(scope, receive, send)
            return
        arrived = time.monotonic()
        exchange = scope[TRACED] = _Exchange(receive, send)
        exchange.attributes |= {"http.route": scope["path"], "gen_ai.response.model": self._model_name}
        error: str | None = "500"
        try:
            await self._app(scope, exchange.receive, exchange.send)
            error = await exchange.error()
        finally:
            headers = Headers(scope=scope)
            self._tracer.record(
                arrived,
                exchange.generation.choices if exchange.generation else (),
                exchange.attributes,
                error,
                {name: headers.getlist(name) for name in ("traceparent", "tracestate")},
            )


class _Exchange:
    """Watches what passes between a client and a route."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self.attributes: Attributes = {}
        self.generation: AsyncGeneration | None = None
        self._receive = receive
        self._send = send
        self._status = 0
        self._answered = self._abandoned = False

    def note_answer(self, response_id: str, generation: AsyncGeneration) -> None:
        self.attributes["gen_ai.request.id"] = response_id
        self.generation = generation

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect" and not self._answered:
            self._abandoned = True
        return message

    async def send(self, message: Message) -> None:
        if message["type"] != "http.response.start":
            self._answered = not message.get("more_body")
        elif not self._abandoned:
            self._status = self.attributes["http.response.status_code"] = message["status"]
        await self._send(message)

    async def error(self) -> str | None:
        """The span's error type, once the route has returned. A failed stream has its unstreamed status."""
        if self._abandoned:
            return "abort"
        if self._status >= 400:
            return str(self._status)
        try:
            if self.generation:
                await self.generation.finished()
        except JumarError as error:
            return str(as_api_error(error).status_code)
        return None

"""Gives each request for the model a span, however it ends."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from jumar.server.exchanges import CLIENT_LEFT, exchange_of

if TYPE_CHECKING:
    from jumar.frontend.tracing.tracer import Attributes, Tracer


class TraceRequests:
    def __init__(self, app: ASGIApp, tracer: "Tracer", paths: Collection[str], model_name: str) -> None:
        self._app = app
        self._tracer = tracer
        self._paths = paths
        self._model_name = model_name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = exchange_of(scope)
        if exchange.route not in self._paths:
            await self._app(scope, receive, send)
            return
        status = 500
        try:
            await self._app(scope, receive, send)
            status = await exchange.status()
        finally:
            attributes: Attributes = {"http.route": exchange.route, "gen_ai.response.model": self._model_name}
            if exchange.generation and exchange.response_id:
                attributes["gen_ai.request.id"] = exchange.response_id
            if exchange.sent_status:
                attributes["http.response.status_code"] = exchange.sent_status
            headers = Headers(scope=scope)
            self._tracer.record(
                exchange.arrived,
                exchange.generation.choices if exchange.generation else (),
                attributes,
                "abort" if status == CLIENT_LEFT else str(status) if status >= 400 else None,
                {name: headers.getlist(name) for name in ("traceparent", "tracestate")},
            )

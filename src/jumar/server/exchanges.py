"""Follows each HTTP request from its headers to its last byte, in any protocol: its id, its count and its log line."""

import json
import re
import time
import uuid
from collections.abc import Sequence

from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jumar.config.server import ServerOptions
from jumar.errors import JumarError
from jumar.frontend.async_engine import AsyncGeneration
from jumar.frontend.outputs import phase_seconds
from jumar.logs import log
from jumar.server.errors import as_api_error
from jumar.server.metrics import Metrics

CLIENT_LEFT = 499
"""nginx's status for a request whose client left before the end of the response."""
OTHER = "other"
"""Stands for a path or a method that the server lacks. The client's own could be a secret, or a new one each time."""

_KEY = "jumar.exchange"
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_USABLE_ID = re.compile(r"[!-~]{1,256}")
_BARE_WORD = re.compile(r"[\w.:/-]+", re.ASCII)


class Exchange:
    """Watches what passes between a client and a route."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, route: str, returns_id: bool) -> None:
        self.arrived = time.monotonic()
        self.method = scope["method"] if scope["method"] in _METHODS else OTHER
        self.route = route
        offered = dict(scope["headers"]).get(b"x-request-id", b"").decode("latin-1")
        self._has_clients_id = bool(_USABLE_ID.fullmatch(offered))
        self._random_id = uuid.uuid4().hex
        self.id = offered if self._has_clients_id else self._random_id
        self.response_id: str | None = None
        self.generation: AsyncGeneration | None = None
        self.sent_status = 0
        self._fault: dict[str, str | None] = {}
        self._returns_id = returns_id
        self._receive = receive
        self._send = send
        self._answered = self._abandoned = False

    def name_response(self, prefix: str, asked: str | None, unique: bool = False) -> str:
        """The id for the response's body. As in vLLM, X-Request-Id overrules the id that the body has `asked` for."""
        ending = asked if asked and not self._has_clients_id else self.id
        if _USABLE_ID.fullmatch(ending):
            self.id = ending
        self.response_id = f"{prefix}_{self._random_id}" if unique else f"{prefix}-{ending}"
        return self.response_id

    def note_failure(self, error: Exception) -> int:
        """Keeps the field and the code, and returns the status. The message may quote a prompt."""
        failure = as_api_error(error)
        self._fault = {"field": failure.param, "code": failure.code}
        return failure.status_code

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect" and not self._answered:
            self._abandoned = True
        return message

    async def send(self, message: Message) -> None:
        if message["type"] != "http.response.start":
            self._answered = not message.get("more_body")
        elif not self._abandoned:
            self.sent_status = message["status"]
            if self._returns_id:
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", self.id.encode())]
        await self._send(message)

    async def status(self) -> int:
        """How it ended, once the route has returned. A stream that failed has its unstreamed status."""
        if self._abandoned:
            return CLIENT_LEFT
        if self.generation and self.sent_status < 400:
            try:
                await self.generation.finished()
            except JumarError as error:
                return self.note_failure(error)
        return self.sent_status

    def log_line(self, status: int) -> str:
        facts: dict[str, object] = {"id": self.id}
        if status != CLIENT_LEFT:
            facts |= self._fault
        if self.generation:
            assemblers, choices = self.generation.assemblers, self.generation.choices
            facts["prompt_tokens"] = sum(len(assembler.request.prompt.token_ids) for assembler in assemblers)
            facts["cached_tokens"] = sum(assembler.num_cached_tokens or 0 for assembler in assemblers)
            facts["output_tokens"] = sum(choice.tokens for choice in choices)
            if (first_token := phase_seconds(choices).get("first_token")) is not None:
                facts["first_token"] = f"{first_token:.3f}s"
        facts["time"] = f"{time.monotonic() - self.arrived:.3f}s"
        pairs = (f"{name}={_quoted(str(value))}" for name, value in facts.items() if value is not None)
        return f"{self.method} {self.route} {status} {' '.join(pairs)}"


def exchange_of(scope: Scope) -> Exchange:
    return scope[_KEY]


class WatchExchanges:
    """The outermost layer, which sees every response. It finds the route itself, since a refused key reaches none."""

    def __init__(
        self, app: ASGIApp, routes: Sequence[Route], options: ServerOptions, metrics: Metrics
    ) -> None:
        self._app = app
        self._routes = routes
        self._options = options
        self._metrics = metrics
        self._quiet_routes = options.disable_access_log_for_endpoints.replace(",", " ").split()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A proxy may have taken the root path off, or not. Starlette takes it off once.
        root, path = self._options.root_path, scope["path"]
        if (route := self._route(path)) == OTHER and root and path.startswith(f"{root}/"):
            route = self._route(path := path.removeprefix(root))
        scope.update(root_path=root, path=root + path)
        exchange = scope[_KEY] = Exchange(
            scope, receive, send, route, self._options.enable_request_id_headers
        )
        status = 500
        try:
            await self._app(scope, exchange.receive, exchange.send)
            status = await exchange.status()
        finally:
            del scope[_KEY]  # an idle connection keeps its last scope, and would keep the answers with it
            self._metrics.count_http(exchange.method, route, status)
            if self._options.logs_requests and (status >= 400 or route not in self._quiet_routes):
                log.info("%s", exchange.log_line(status))

    def _route(self, path: str) -> str:
        return next((route.path_format for route in self._routes if route.path_regex.match(path)), OTHER)


def _quoted(text: str) -> str:
    return text if _BARE_WORD.fullmatch(text) else json.dumps(text)

"""The web application: each protocol's routes, those that describe the server, and the middleware."""

from contextlib import suppress
from typing import TYPE_CHECKING

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import ASGIApp, Scope

from jumar import __version__
from jumar.config.environment import allows_adapter_updates
from jumar.errors import EngineError, RequestError
from jumar.server.anthropic import errors as anthropic_errors
from jumar.server.anthropic import routes as messages
from jumar.server.auth import RequireApiKey
from jumar.server.bodies import Json, JsonResponse
from jumar.server.errors import ApiError, ErrorBody, as_api_error
from jumar.server.exchanges import OTHER, WatchExchanges, exchange_of
from jumar.server.fields import MESSAGES
from jumar.server.openai import chat, completions, pooling, scoring, tokens
from jumar.server.responses import routes as responses
from jumar.server.responses.store import ResponseStore
from jumar.server.served import Served, ServedModel
from jumar.server.traces import TraceRequests

if TYPE_CHECKING:
    from jumar.frontend.tracing.tracer import Tracer

# Seconds. A scrape that meets a long step goes on with the last known count of graph steps.
_SCRAPE_PATIENCE = 1.0
_LONGEST_PATH = 256
_HEADERS_FOR_SCRIPTS = ("X-Request-Id", "Retry-After", "X-Should-Retry")

status = APIRouter()


def create_app(served: ServedModel, tracer: "Tracer | None" = None) -> ASGIApp:
    app = FastAPI(
        title="Jumar",
        version=__version__,
        # These pages would load their scripts from another site. /openapi.json remains.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses={
            "4XX": {"model": ErrorBody, "description": "The request is refused."},
            "503": {"model": ErrorBody, "description": "No replica answers, or came back in time."},
        },
    )
    app.state.served = served
    app.state.response_store = ResponseStore(served.options.max_stored_response_bytes)
    own = list(app.routes)
    running = [
        chat.router,
        completions.router,
        pooling.router,
        scoring.router,
        responses.router,
        messages.router,
    ]
    others = [responses.stored, messages.counting, tokens.router, status]
    if served.engine.options.enable_lora and allows_adapter_updates():
        from jumar.server import adapters

        others.append(adapters.router)
    for router in (*running, *others):
        app.include_router(router)
        own += router.routes
    app.state.routes = routes = [route for route in own if isinstance(route, Route)]
    for kind in (HTTPException, RequestValidationError, RequestError, EngineError, Exception):
        app.add_exception_handler(kind, _respond_to_error)
    if tracer:  # inside the key's check, so that strangers cannot fill the collector
        paths = {route.path for router in running for route in router.routes if isinstance(route, Route)}
        app.add_middleware(TraceRequests, tracer=tracer, paths=paths, model_name=served.names[0])
    options = served.options
    if options.api_key:
        app.add_middleware(RequireApiKey, keys=options.api_key, refuse=_error_response)
    outer: ASGIApp = app
    if (
        options.allowed_origins
    ):  # outside the rest: a preflight has no key, and a page must be able to read a 500
        outer = CORSMiddleware(
            app,
            allow_origins=options.allowed_origins,
            allow_methods=["*"] if options.allowed_methods is None else options.allowed_methods,
            allow_headers=["*"] if options.allowed_headers is None else options.allowed_headers,
            allow_credentials=options.allow_credentials,
            expose_headers=_HEADERS_FOR_SCRIPTS,
        )
    return WatchExchanges(outer, routes, options, served.metrics)


async def _respond_to_error(request: Request, error: Exception) -> Response:
    exchange = exchange_of(request.scope)
    if isinstance(error, HTTPException) and (exchange.route == OTHER or error.status_code == 405):
        error = _no_route(request, error)
    return _error_response(request.scope, error)


def _error_response(scope: Scope, error: Exception) -> Response:
    """An error in the shape of the protocol to which the path belongs."""
    exchange, failure = exchange_of(scope), as_api_error(error)
    exchange.note_failure(failure)
    is_anthropic = scope["path"].removeprefix(scope["root_path"]).startswith(MESSAGES)
    body = anthropic_errors.error_body(failure, exchange.id) if is_anthropic else failure.body()
    return JsonResponse(body, failure.status_code, failure.headers)


def _no_route(request: Request, error: HTTPException) -> ApiError:
    asked = f"{request.method} {request.scope['path']}"[:_LONGEST_PATH]
    routes = ", ".join(
        f"{method} {request.scope['root_path']}{route.path_format}"
        for route in request.app.state.routes
        for method in sorted(route.methods - {"HEAD"})
    )
    message = f"There is no route {asked}. This server has {routes}."
    return ApiError(error.status_code, message, code="unknown_route", headers=error.headers)


@status.get("/v1/models")
async def list_models(served: Served) -> Response:
    """One entry for each of the model's names, and for each adapter."""
    cards = [_model_card(served, name) for name in (*served.names, *served.adapters)]
    return JsonResponse({"object": "list", "data": cards})


@status.get("/v1/models/{name:path}")
async def retrieve_model(name: str, served: Served) -> Response:
    """The entry for one name, which may hold slashes."""
    served.check_name(name)
    return JsonResponse(_model_card(served, name)) if name else await list_models(served)


def _model_card(served: ServedModel, name: str) -> Json:
    adapter = served.adapters.get(name)
    return {
        "id": name,
        "object": "model",
        "created": served.created,
        "owned_by": "jumar",
        "root": adapter.path if adapter else served.engine.options.model,
        "parent": served.names[0] if adapter else None,
        "max_model_len": served.inputs.max_model_len,
    }


@status.get("/v1/graphs")
async def graphs(served: Served) -> Response:
    """The graph mode and sizes in use, what was given up and why, and how many steps were replayed."""
    return JsonResponse(await served.engine.pool.control("graph_report"))


@status.post("/ping", include_in_schema=False)
@status.get("/ping", response_class=Response)
@status.head("/health", include_in_schema=False)
@status.get("/health", response_class=Response)
async def health(served: Served) -> Response:
    """200 while a replica works or is expected back, and 503 once none answers or has come back in time."""
    served.engine.check_alive()
    await served.engine.pool.check_health()
    return Response()


@status.get("/version")
async def version() -> Response:
    return JsonResponse({"version": __version__})


@status.get("/metrics", response_class=Response)
async def metrics(served: Served) -> Response:
    """Prometheus metrics under vLLM's names."""
    with suppress(EngineError):
        await served.engine.pool.control("graph_report", timeout=_SCRAPE_PATIENCE)
    return Response(served.metrics.render(), media_type="text/plain; version=0.0.4; charset=utf-8")

"""The web application: each protocol's routes, those that describe the server, and the middleware."""

from contextlib import suppress
from typing import TYPE_CHECKING

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from jumar import __version__
from jumar.errors import EngineError, RequestError
from jumar.server.auth import RequireApiKey
from jumar.server.bodies import JsonResponse, error_response
from jumar.server.errors import ErrorBody
from jumar.server.openai import chat, completions, pooling, tokens
from jumar.server.served import Served, ServedModel
from jumar.server.traces import TraceRequests

if TYPE_CHECKING:
    from jumar.frontend.tracing.tracer import Tracer

# Seconds. A scrape that meets a long step goes on with the last known count of graph steps.
_SCRAPE_PATIENCE = 1.0

status = APIRouter()


def create_app(served: ServedModel, tracer: "Tracer | None" = None) -> FastAPI:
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
    for module in (chat, completions, pooling, tokens):
        app.include_router(module.router)
    app.include_router(status)
    for kind in (HTTPException, RequestValidationError, RequestError, EngineError, Exception):
        app.add_exception_handler(kind, _respond_to_error)
    if tracer:  # inside the key's check, so that strangers cannot fill the collector
        routes = [route for module in (chat, completions, pooling) for route in module.router.routes]
        paths = {route.path for route in routes if isinstance(route, APIRoute)}
        app.add_middleware(TraceRequests, tracer=tracer, paths=paths, model_name=served.names[0])
    if served.options.api_key:
        app.add_middleware(RequireApiKey, keys=served.options.api_key)
    return app


async def _respond_to_error(_: Request, error: Exception) -> Response:
    return error_response(error)


@status.get("/v1/models")
async def list_models(served: Served) -> Response:
    """One entry for each of the model's names."""
    card = {
        "object": "model",
        "created": served.created,
        "owned_by": "jumar",
        "root": served.engine.options.model,
        "parent": None,
        "max_model_len": served.inputs.max_model_len,
    }
    return JsonResponse({"object": "list", "data": [{"id": name, **card} for name in served.names]})


@status.get("/v1/graphs")
async def graphs(served: Served) -> Response:
    """The graph mode and sizes in use, what was given up and why, and how many steps were replayed."""
    return JsonResponse(await served.engine.pool.control("graph_report"))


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

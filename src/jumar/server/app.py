"""The routes, put together."""

from typing import TYPE_CHECKING

from fastapi import FastAPI
from fastapi.routing import APIRoute

from jumar import __version__
from jumar.server import chat, completions, pooling, status, tokens
from jumar.server.auth import RequireApiKey
from jumar.server.errors import ErrorBody, handle_errors
from jumar.server.served import ServedModel
from jumar.server.traces import TraceRequests

if TYPE_CHECKING:
    from jumar.frontend.tracing.tracer import Tracer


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
    for module in (chat, completions, pooling, tokens, status):
        app.include_router(module.router)
    handle_errors(app)
    if tracer:  # inside the key's check, so that strangers cannot fill the collector
        routes = [route for module in (chat, completions, pooling) for route in module.router.routes]
        paths = {route.path for route in routes if isinstance(route, APIRoute)}
        app.add_middleware(TraceRequests, tracer=tracer, paths=paths, model_name=served.names[0])
    if served.options.api_key:
        app.add_middleware(RequireApiKey, keys=served.options.api_key)
    return app

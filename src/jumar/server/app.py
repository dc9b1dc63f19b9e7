"""The routes, put together."""

from fastapi import FastAPI

from jumar import __version__
from jumar.server import chat, completions, pooling, status, tokens
from jumar.server.auth import RequireApiKey
from jumar.server.errors import ErrorBody, handle_errors
from jumar.server.served import ServedModel


def create_app(served: ServedModel) -> FastAPI:
    app = FastAPI(
        title="Jumar",
        version=__version__,
        # These pages would load their scripts from another site. /openapi.json remains.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses={
            "4XX": {"model": ErrorBody, "description": "The request is refused."},
            "503": {"model": ErrorBody, "description": "The engine has died or stalled."},
        },
    )
    app.state.served = served
    for module in (chat, completions, pooling, tokens, status):
        app.include_router(module.router)
    handle_errors(app)
    if served.options.api_key:
        app.add_middleware(RequireApiKey, keys=served.options.api_key)
    return app

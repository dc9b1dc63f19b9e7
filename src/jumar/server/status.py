"""The routes that describe the server."""

from contextlib import suppress

from fastapi import APIRouter, Response

from jumar import __version__
from jumar.errors import EngineError
from jumar.server.encoding import JsonResponse
from jumar.server.served import Served

# Seconds. A scrape that meets a long step goes on with the last known count of graph steps.
_SCRAPE_PATIENCE = 1.0

router = APIRouter()


@router.get("/v1/models")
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


@router.get("/v1/graphs")
async def graphs(served: Served) -> Response:
    """The graph mode and sizes in use, what was given up and why, and how many steps were replayed."""
    return JsonResponse(await served.engine.pool.graph_report())


@router.head("/health", include_in_schema=False)
@router.get("/health", response_class=Response)
async def health(served: Served) -> Response:
    """200 while a replica works or is expected back, and 503 once none answers or has come back in time."""
    served.engine.check_alive()
    await served.engine.pool.check_health()
    return Response()


@router.get("/version")
async def version() -> Response:
    return JsonResponse({"version": __version__})


@router.get("/metrics", response_class=Response)
async def metrics(served: Served) -> Response:
    """Prometheus metrics under vLLM's names."""
    with suppress(EngineError):
        await served.engine.pool.graph_report(_SCRAPE_PATIENCE)
    return Response(served.metrics.render(), media_type="text/plain; version=0.0.4; charset=utf-8")

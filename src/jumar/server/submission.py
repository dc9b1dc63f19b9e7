"""A request's time in the engine, which ends the moment its client leaves."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from starlette.types import Receive

from jumar.frontend.generation import Generation
from jumar.frontend.inputs import CheckedRequest
from jumar.server.served import ServedModel


@contextmanager
def submitted(
    served: ServedModel, requests: Sequence[CheckedRequest], arrived: float, receive: Receive
) -> Iterator[Generation]:
    """One `finally` covers every way in which a request can end. The body must have been read."""
    engine = served.engine
    served.check_room(sum(request.params.n for request in requests))
    generation = engine.submit(requests, arrived)

    async def abort_on_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        engine.abort(generation)

    watcher = asyncio.create_task(abort_on_disconnect())
    try:
        yield generation
    finally:
        watcher.cancel()
        engine.abort(generation)

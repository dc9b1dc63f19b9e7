"""Runs a request through the web application with no socket, as `jumar run-batch` does."""

import asyncio

from starlette.types import ASGIApp, Message

from jumar.logs import log


async def post(app: ASGIApp, path: str, body: bytes) -> tuple[int, bytes]:
    """The status and the body of the response, errors included. Cancelling this aborts the request."""
    arriving: asyncio.Queue[Message] = asyncio.Queue()
    arriving.put_nowait({"type": "http.request", "body": body})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    headers = [(b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}
    try:
        await app(scope, arriving.get, send)
    except Exception:  # The application has answered with a 500, and leaves the logging to its server.
        log.exception("a request to %a failed", path)
    return sent[0]["status"], b"".join(message["body"] for message in sent[1:])

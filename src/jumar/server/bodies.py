"""Reads requests' JSON, which must be bounded and finite, and writes responses' JSON and server-sent events."""

import asyncio
import json
import math
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json

from jumar.server.errors import ApiError, as_api_error

Json = dict[str, Any]

MAX_NESTING = 64
# A smaller body is checked in less time than it takes to hand it to a thread.
_LARGE_BYTES = 2**14
_LONGEST_NAME = 64

_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), check_circular=False)
# JSON leaves these as they are, but clients that read events with `splitlines` would break the line there.
_LINE_BREAKS = {ord(character): f"\\u{ord(character):04x}" for character in "\x85\u2028\u2029"}


class StrictRoute(APIRoute):
    """Has FastAPI read bodies through `_StrictRequest`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_strictly(request: Request) -> Response:
            return await handle(_StrictRequest(request.scope, request.receive))

        return handle_strictly


class _StrictRequest(Request):
    _content: bytes | None = None

    async def body(self) -> bytes:
        if self._content is None:
            self._check_size(int(self.headers.get("content-length", 0)))
            content = bytearray()
            async for chunk in self.stream():
                content += chunk
                self._check_size(len(content))
            self._content = bytes(content)
        return self._content

    async def json(self) -> Any:
        content = await self.body()
        return _parse(content) if len(content) < _LARGE_BYTES else await asyncio.to_thread(_parse, content)

    def _check_size(self, size: int) -> None:
        limit = self.app.state.served.options.max_body_bytes
        if size > limit:
            raise ApiError(413, f"The body is larger than {limit} bytes (--max-body-bytes).")


def _parse(content: bytes) -> Any:
    try:
        # Infinities get through here, as 1e999 would anyway, so that the error can name their field.
        body = from_json(content.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=True, cache_strings="keys")
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if isinstance(body, dict):
        for name, value in body.items():
            _check_value(value, name[:_LONGEST_NAME])
    return body


def _check_value(value: Any, field: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        below = []
        for item in level:
            if isinstance(item, list):
                below += item
            elif isinstance(item, dict):
                below += item.values()
            elif isinstance(item, float) and not math.isfinite(item):
                raise ApiError(400, f"{field} holds {item}, but JSON has only finite numbers", field)
        if not (level := below):
            return
    raise ApiError(400, f"{field} is nested more than {MAX_NESTING} levels deep", field)


def encode(content: Any) -> bytes:
    return _utf8(_ENCODER.encode(content))


def event(content: Json) -> bytes:
    text = _ENCODER.encode(content)
    return b"data: %b\n\n" % _utf8(text if text.isascii() else text.translate(_LINE_BREAKS))


def _utf8(text: str) -> bytes:
    # Python's escape for a lone surrogate is also JSON's.
    return text.encode(errors="backslashreplace")


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return encode(content)


def error_response(error: Exception) -> Response:
    failure = as_api_error(error)
    return JsonResponse(failure.body(), failure.status_code, failure.headers)
